// Writes a local folder as a tar, with modes and exact times, and no owners. No link is followed.

import { type BigIntStats, constants } from "node:fs";
import { lstat, open, readdir, readlink } from "node:fs/promises";
import tar from "tar-stream";
import { InputError, messageOf, refuse } from "./errors.js";
import { quoted } from "./evidence/text.js";
import type { FolderLimits } from "./evidence/types.js";
import { blocksOf } from "./files.js";

const NANOSECONDS = 1_000_000_000n;

function typeOf(name: string, status: BigIntStats): tar.Header["type"] {
  if (status.isFile()) return "file";
  if (status.isDirectory()) return "directory";
  if (status.isSymbolicLink()) return "symlink";
  if (status.isFIFO()) return "fifo";
  throw new Error(`${quoted(name, 200)} is a device, which no folder of a run can hold. Move it out.`);
}

function textOf(bytes: Buffer): string {
  const text = bytes.toString();
  if (!bytes.equals(Buffer.from(text))) throw new Error(`${quoted(text, 200)} is not UTF-8. Rename it, or restore() a tar.`);
  return text;
}

/** Sockets are left out. */
async function* walk(top: string, prefix = ""): AsyncGenerator<[string, BigIntStats]> {
  for (const bytes of (await readdir(`${top}/${prefix}`, "buffer")).sort(Buffer.compare)) {
    const name = prefix + textOf(bytes);
    const status = await lstat(`${top}/${name}`, { bigint: true });
    if (!status.isSocket()) yield [name, status];
    if (status.isDirectory()) yield* walk(top, `${name}/`);
  }
}

/** `make` compares fractions of a second too. */
function exactTime({ mtimeNs }: BigIntStats): string {
  const size = mtimeNs < 0 ? -mtimeNs : mtimeNs;
  return `${mtimeNs < 0 ? "-" : ""}${size / NANOSECONDS}.${String(size % NANOSECONDS).padStart(9, "0")}`;
}

async function addFile(archive: tar.Pack, header: Partial<tar.Header> & { name: string }, path: string): Promise<void> {
  const file = await open(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
  try {
    const entry = archive.entry(header).on("error", () => {});
    const closed = new Promise((resolve) => entry.once("close", () => resolve(undefined)));
    let left = header.size ?? 0;
    for await (const block of blocksOf(file)) {
      if ((left -= block.length) < 0 || archive.destroying) break;
      if (!entry.write(block)) await Promise.race([closed, new Promise<void>((resolve) => entry.once("drain", resolve))]);
    }
    if (left) throw new Error(`${quoted(header.name, 200)} changed while it was being read. Try when nothing writes to it.`);
    entry.end(undefined);
    await closed;
  } finally {
    await file.close();
  }
}

async function fill(archive: tar.Pack, top: string, limits: FolderLimits): Promise<void> {
  let [bytes, entries] = [0, 0];
  for await (const [name, status] of walk(top)) {
    const [type, size] = [typeOf(name, status), status.isFile() ? Number(status.size) : 0];
    if ((bytes += size) > limits.maxBytes || ++entries > limits.maxEntries) {
      throw new Error(`holds more than a run's folder may: ${limits.maxBytes} bytes in ${limits.maxEntries} entries`);
    }
    // tar-stream takes a mode of 0 for none, and drops the bits of the type.
    const mode = constants.S_IFREG | (Number(status.mode) & 0o777);
    const linkname = type === "symlink" ? textOf(await readlink(`${top}/${name}`, "buffer")) : undefined;
    const header = { name, type, size, mode, linkname, mtime: new Date(0), pax: { mtime: exactTime(status) } };
    if (type === "file") await addFile(archive, header, `${top}/${name}`);
    else await new Promise((resolve, reject) => {
      archive.entry(header, (error) => (error ? reject(error) : resolve(undefined))).on("error", reject);
    });
  }
  archive.finalize();
}

/** A folder that is too large is refused before the file that makes it so is read. */
export async function* pack(top: string, limits: FolderLimits): AsyncGenerator<Uint8Array> {
  // An empty name would stand for the root here.
  if (typeof top !== "string" || !top) throw refuse("source", "name a local folder");
  const archive = tar.pack();
  fill(archive, top, limits).catch((error) => archive.destroy(error));
  try {
    yield* archive as AsyncIterable<Uint8Array>;
  } catch (error) {
    throw error instanceof InputError ? error : refuse("", messageOf(error), top);
  }
}
