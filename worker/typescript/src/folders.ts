// What a run and a session both need to move a folder, which travels as a tar.

import type { FolderLimits } from "./evidence/types.js";
import { fileSink, type Sink, type SizeLimit, withTemporaryFile } from "./files.js";
import type { Manifest } from "./manifest.js";
import { unpack } from "./unpack.js";

/** Those of the shipped manifest. */
const USUAL_LIMITS = { maxBytes: 4 * 2 ** 30, maxEntries: 300_000 };
/** The most that a tar needs for one entry beside its content. */
const ENTRY_BYTES = 10 * 1024;

export const folderLimits = (manifest?: Manifest): FolderLimits => manifest?.folder ?? USUAL_LIMITS;

export const largestFile = ({ maxBytes }: FolderLimits): SizeLimit => ({ maxBytes, name: "folder.maxBytes" });

export const largestArchive = ({ maxBytes, maxEntries }: FolderLimits): SizeLimit =>
  largestFile({ maxBytes: maxBytes + maxEntries * ENTRY_BYTES, maxEntries });

/** A result's `changes` end a folder's path with a slash. */
export const trimmed = (path: string): string => (typeof path === "string" ? path.replace(/\/$/, "") : path);

/** The argument that names a folder. "" and "." name the top, which needs none. */
export const at = (path: string): { path?: string } => (["", "."].includes(trimmed(path)) ? {} : { path: trimmed(path) });

/** Adds the tar that `fill` writes to a local folder, once all of it has been verified. */
export function unpacking<T>(folder: string, signal: AbortSignal | undefined, fill: (sink: Sink) => Promise<T>): Promise<T> {
  return withTemporaryFile(async (archive) => {
    const outcome = await fill(fileSink(archive));
    await unpack(archive, folder, signal);
    return outcome;
  });
}
