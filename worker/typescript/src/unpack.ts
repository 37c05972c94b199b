// Unpacks a tar that may be hostile into a local folder, all or nothing. No path is ever made through a link.
//
// The members go into a new folder of our own, each made exclusively below folders that we have made. Only when the
// whole archive has been accepted, and nothing stands in its way, are they moved to their places.

import { constants } from "node:fs";
import * as fs from "node:fs/promises";
import { Readable } from "node:stream";
import tar from "tar-stream";
import { messageOf, refuse } from "./errors.js";
import { quoted } from "./evidence/text.js";
import { blocksOf } from "./files.js";

const [MAX_DEPTH, MAX_PATH_BYTES] = [128, 4000];
const LATEST_SECONDS = 2 ** 33;
const END_OF_TAR = Buffer.alloc(1024);

type Pax = { mtime?: string; hdrcharset?: string } | null | undefined;

const shown = (path: string) => quoted(path, 200);
const parentOf = (path: string) => path.slice(0, Math.max(0, path.lastIndexOf("/")));

/** Relative, with no empty part, `.` or `..`. The top itself has the empty path. */
function normal(name: string): string {
  const parts = name.split("/").filter((part) => part !== "" && part !== ".");
  if (name.startsWith("/") || parts.includes("..")) throw new Error(`${shown(name)} is absolute or climbs with '..'.`);
  if (parts.length > MAX_DEPTH || Buffer.byteLength(name) >= MAX_PATH_BYTES) {
    throw new Error(`${shown(name)} has more than ${MAX_DEPTH} levels or ${MAX_PATH_BYTES} bytes.`);
  }
  return parts.join("/");
}

class Staging {
  /** Each folder that has been made, with its mode and its time if the archive has given them. */
  readonly #folders = new Map<string, [mode: number, seconds: number] | null>([["", null]]);

  constructor(
    readonly top: string,
    readonly stage: string,
  ) {}

  async add(header: tar.Header, content: AsyncIterable<Uint8Array>): Promise<void> {
    const [path, mode, pax] = [normal(header.name), header.mode & 0o777, header.pax as Pax];
    if (pax?.hdrcharset === "BINARY") throw new Error(`${shown(path)} is not UTF-8. Rename it, or use export().`);
    const seconds = Math.min(Math.max(0, Number(pax?.mtime ?? header.mtime.getTime() / 1000) || 0), LATEST_SECONDS);
    if (header.type === "directory") {
      await this.#makeFolder(path);
      return void this.#folders.set(path, [mode | 0o500, seconds]);
    }
    await this.#makeFolder(parentOf(path));
    const place = `${this.stage}/${path}`;
    if (header.type === "symlink") {
      await fs.symlink(header.linkname, place);
    } else if (header.type === "file") {
      await fs.writeFile(place, content, { flag: "wx", mode: 0o600 });
      await fs.chmod(place, mode);
    } else {
      throw new Error(`${shown(path)} is a ${header.type}, which this client cannot make. Remove it, or use export().`);
    }
    await fs.lutimes(place, seconds, seconds);
  }

  /** A file replaces a file or a link of its name, and a folder joins one. */
  async merge(): Promise<void> {
    const moves: string[] = [];
    await this.#findMoves("", moves);
    for (const path of moves) await fs.rename(`${this.stage}/${path}`, `${this.top}/${path}`);
    // A folder was made after those above it, and gets its mode before them.
    for (const [path, given] of [...this.#folders].reverse()) {
      if (!path || !given) continue;
      await fs.utimes(`${this.top}/${path}`, given[1], given[1]);
      await fs.chmod(`${this.top}/${path}`, given[0]);
    }
  }

  async #makeFolder(path: string): Promise<void> {
    if (this.#folders.has(path)) return;
    await this.#makeFolder(parentOf(path));
    await fs.mkdir(`${this.stage}/${path}`).catch((error) => {
      throw error.code === "EEXIST" ? new Error(`A path of the archive passes through ${shown(path)}, a link or a file.`) : error;
    });
    this.#folders.set(path, null);
  }

  /** `folder` is a real folder on both sides. */
  async #findMoves(folder: string, moves: string[]): Promise<void> {
    const isWritable = await fs.access(`${this.top}/${folder}`, constants.W_OK | constants.X_OK).then(() => true, () => false);
    for (const entry of await fs.readdir(`${this.stage}/${folder}`, { withFileTypes: true })) {
      const path = folder ? `${folder}/${entry.name}` : entry.name;
      const there = await fs.lstat(`${this.top}/${path}`).catch((error) => {
        if (error.code !== "ENOENT") throw error;
      });
      if (there && there.isDirectory() !== entry.isDirectory()) {
        const clash = entry.isDirectory() ? "a link or a file where the archive has a folder" : "a folder already";
        throw new Error(`${shown(path)} is ${clash}. Remove it first.`);
      }
      if (there && entry.isDirectory()) await this.#findMoves(path, moves);
      else if (isWritable) moves.push(path);
      else throw new Error(`The folder ${shown(folder)} may not be written to. Change its mode, or remove it first.`);
    }
  }
}

/** tar-stream takes an archive that is cut between two members for a whole one. */
async function requireEnd(archive: fs.FileHandle): Promise<void> {
  const position = Math.max(0, (await archive.stat()).size - END_OF_TAR.length);
  const { buffer, bytesRead } = await archive.read(Buffer.alloc(END_OF_TAR.length), 0, END_OF_TAR.length, position);
  if (!buffer.subarray(0, bytesRead).equals(END_OF_TAR)) throw new Error("The archive is damaged, or its end is missing.");
}

/** Adds the archive's files to `top`, which is made if it is missing. */
export async function unpack(archive: fs.FileHandle, top: string, signal?: AbortSignal): Promise<void> {
  let stage: string | undefined;
  const [input, members] = [Readable.from(blocksOf(archive), { objectMode: false }), tar.extract()];
  try {
    await requireEnd(archive);
    await fs.mkdir(top, { recursive: true });
    const staging = new Staging(top, (stage = await fs.mkdtemp(`${top}/.hw-unpack-`)));
    input.on("error", (error) => members.destroy(error)).pipe(members as unknown as NodeJS.WritableStream);
    for await (const member of members) {
      signal?.throwIfAborted();
      await staging.add(member.on("error", () => {}).header, member as AsyncIterable<Uint8Array>);
      member.resume();
    }
    await staging.merge();
  } catch (error) {
    signal?.throwIfAborted();
    throw refuse("", messageOf(error), top);
  } finally {
    input.destroy();
    if (stage) await fs.rm(stage, { recursive: true, force: true });
  }
}
