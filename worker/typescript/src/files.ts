// The local ends of uploads and downloads.

import { createHash } from "node:crypto";
import { type FileHandle, open, rename, rm, stat } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { Readable, type Writable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { InputError, messageOf, refuse } from "./errors.js";
import { digest } from "./evidence/receipt.js";
import { randomHex } from "./gate.js";
import { unlessAborted } from "./waiting.js";

/** The path of a local file, its bytes, or a stream of them, of Node or of the web. */
export type Content = string | Uint8Array | AsyncIterable<Uint8Array>;
/** The path of a local file, or a stream. */
export type Destination = string | Writable;
/** Is given the bytes of a transfer that have been moved, and their total, or 0 while that is not known. */
export type OnProgress = (done: number, total: number) => unknown;

/** Content that has been measured, and that can be read again for each attempt. */
export interface Source {
  size: number;
  sha256: string;
  /** Undefined for content that is not a file of its own, and so has no mode. */
  executable?: boolean;
  blockAt(offset: number): Promise<Buffer>;
}

export interface Sink {
  /** Forgets what has been written, for another attempt. */
  reset(): Promise<void>;
  write(data: Buffer): Promise<void>;
}

export interface SizeLimit {
  maxBytes: number;
  name: string;
}

const BLOCK_BYTES = 1 << 20;

export function bytesOf(content: string | Uint8Array, field: string): Buffer {
  if (content instanceof Uint8Array) return Buffer.from(content.buffer, content.byteOffset, content.byteLength);
  // Buffer.from would put another character in the place of half a surrogate pair.
  if (typeof content === "string" && !/\p{Surrogate}/u.test(content)) return Buffer.from(content);
  throw refuse(field, "must be a Uint8Array, or a string of valid Unicode");
}

/** Lends a file that has no name, so that nothing is left of it however the process ends. */
export async function withTemporaryFile<T>(use: (file: FileHandle) => Promise<T>): Promise<T> {
  const path = join(tmpdir(), `hw-${randomHex(16)}`);
  const file = await open(path, "wx+", 0o600);
  try {
    await rm(path);
    return await use(file);
  } finally {
    await file.close();
  }
}

async function blockOf(file: FileHandle, position: number | null, size = BLOCK_BYTES): Promise<Buffer> {
  const { buffer, bytesRead } = await file.read(Buffer.allocUnsafe(size), 0, size, position);
  return buffer.subarray(0, bytesRead);
}

/** Reads from the start, or with a null position from a pipe, and leaves the file open. */
export async function* blocksOf(file: FileHandle, position: number | null = 0): AsyncGenerator<Buffer> {
  for (let block; (block = await blockOf(file, position)).length; ) {
    if (position !== null) position += block.length;
    yield block;
  }
}

/** Reads the content once for its size and hash, which are sent ahead of it. A stream is copied to a temporary file. */
export async function withSource<T>(
  content: Content,
  limit: SizeLimit,
  signal: AbortSignal | undefined,
  use: (source: Source) => Promise<T>,
): Promise<T> {
  const name = typeof content === "string" ? content : "the content";
  const unreadable = (error: unknown): never => {
    signal?.throwIfAborted();
    throw error instanceof InputError ? error : refuse("", `cannot be read: ${messageOf(error)}`, name);
  };
  function requireFit(size: number): void {
    if (size > limit.maxBytes) throw refuse("", `is larger than the limit of ${limit.maxBytes} bytes (${limit.name})`, name);
  }
  async function measure(parts: AsyncIterable<Uint8Array>, file: FileHandle, isCopy: boolean): Promise<Source> {
    const [hash, iterator] = [createHash("sha256"), parts[Symbol.asyncIterator]()];
    let size = 0;
    try {
      for (let next; !(next = await unlessAborted(iterator.next(), signal)).done; ) {
        if (!(next.value instanceof Uint8Array)) throw refuse("", "must be a stream of bytes; give it no encoding", name);
        requireFit((size += next.value.length));
        hash.update(next.value);
        if (isCopy) await file.appendFile(next.value);
      }
    } finally {
      // It is not awaited, because a stream that has stalled would not answer.
      iterator.return?.().catch(() => {});
    }
    async function blockAt(offset: number): Promise<Buffer> {
      const block = await blockOf(file, offset, Math.min(BLOCK_BYTES, size - offset));
      if (offset < size && !block.length) throw refuse("", "shrank while it was being sent; send it when nothing writes to it", name);
      return block;
    }
    return { size, sha256: `sha256:${hash.digest("hex")}`, blockAt };
  }
  const spooled = (parts: AsyncIterable<Uint8Array>) =>
    withTemporaryFile(async (copy) => use(await measure(parts, copy, true).catch(unreadable)));

  if (content instanceof Uint8Array) {
    const data = bytesOf(content, "content");
    requireFit(data.length);
    return use({ size: data.length, sha256: digest(data), blockAt: async (at) => data.subarray(at, at + BLOCK_BYTES) });
  }
  if (typeof content !== "string") {
    if (!content?.[Symbol.asyncIterator]) throw refuse("content", "must be a file's path, a Uint8Array or a stream");
    // An error that comes before the first read would otherwise end the process. That read throws it.
    if (content instanceof Readable) content.on("error", () => {});
    return spooled(content).finally(() => content instanceof Readable && content.destroy());
  }
  const file = await open(content, "r").catch(unreadable);
  try {
    const status = await file.stat();
    if (!status.isFile()) return await spooled(blocksOf(file, null));
    requireFit(status.size);
    const source = await measure(blocksOf(file), file, false).catch(unreadable);
    return await use({ ...source, executable: Boolean(status.mode & 0o100) });
  } finally {
    await file.close();
  }
}

export function fileSink(file: FileHandle): Sink {
  let position = 0;
  return {
    reset: () => file.truncate((position = 0)),
    async write(data) {
      for (let at = 0; at < data.length; ) at += (await file.write(data, at, data.length - at, position + at)).bytesWritten;
      position += data.length;
    },
  };
}

/** Returns what `fill` has written. */
export async function collected(fill: (sink: Sink) => Promise<unknown>): Promise<Buffer> {
  let parts: Buffer[] = [];
  await fill({ reset: async () => void (parts = []), write: async (data) => void parts.push(data) });
  return Buffer.concat(parts);
}

/** The destination gets nothing until `fill` has ended well, and so until all of the content has been verified. */
export function saving<T>(destination: Destination, signal: AbortSignal | undefined, fill: (sink: Sink) => Promise<T>) {
  return typeof destination === "string" ? replacing(destination, fill) : piping(destination, signal, fill);
}

/** The new file keeps the old one's permissions. */
async function replacing<T>(path: string, fill: (sink: Sink) => Promise<T>): Promise<T> {
  const old = await stat(path).catch(() => undefined);
  if (old && !old.isFile()) throw refuse("", "is not a regular file, so it is not replaced; name a file", path);
  const draft = join(dirname(path), `.hw-${randomHex(8)}`);
  const file = await open(draft, "wx", (old?.mode ?? 0o666) & 0o666).catch(({ code }) => {
    throw refuse("", `cannot be written (${code}); name a file in a folder that you may write to`, path);
  });
  try {
    const outcome = await fill(fileSink(file)).finally(() => file.close());
    await rename(draft, path);
    return outcome;
  } finally {
    await rm(draft, { force: true });
  }
}

/** The stream is ended on success, and destroyed on failure, so that its reader cannot take a part for the whole. */
async function piping<T>(stream: Writable, signal: AbortSignal | undefined, fill: (sink: Sink) => Promise<T>): Promise<T> {
  if (typeof stream?.on !== "function") throw refuse("destination", "must be a file's path or a Writable of node:stream");
  stream.on("error", () => {});
  try {
    return await withTemporaryFile(async (file) => {
      const outcome = await fill(fileSink(file));
      await pipeline(blocksOf(file), stream, { signal });
      return outcome;
    });
  } catch (error) {
    stream.destroy(error as Error);
    signal?.throwIfAborted();
    throw error;
  }
}
