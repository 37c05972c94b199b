// Moves a file's content into or out of a session, a block a call.

import { createHash } from "node:crypto";
import { type CallResult, outputBytes } from "./call-result.js";
import { rejected, WorkerError } from "./errors.js";
import { requireDigest } from "./file-hashes.js";
import type { Sink, Source } from "./files.js";
import { folderLimits, largestArchive } from "./folders.js";
import type { CallOptions, Pinned, Transfer } from "./options.js";
import { type SessionCore, succeeded } from "./session-core.js";

/** Nothing gets its name in the folder before the last block has come. */
export function feed(core: SessionCore, name: string, args: object, source: Source, given: CallOptions & Transfer) {
  const { onProgress, ...options } = given;
  let sent = 0;
  async function nextBlock(): Promise<string> {
    options.signal?.throwIfAborted();
    const block = await source.blockAt(sent);
    sent += block.length;
    await onProgress?.(sent, source.size);
    return block.toString("base64");
  }
  return core.turns.take(async (): Promise<CallResult> => {
    let call = await core.callInTurn(name, { ...args, stdinBase64: await nextBlock(), more: sent < source.size }, options);
    const process = call.callNumber;
    while (call.running && call.status === "ok" && sent < source.size) {
      const stdinBase64 = await nextBlock().catch(async (error) => {
        // At this early end it gives up, and removes what it has begun.
        await core.callInTurn("input", { process, close: true }, {}).catch(() => {});
        throw error;
      });
      call = await core.callInTurn("input", { process, stdinBase64, close: sent === source.size }, options);
    }
    // If it has stopped reading, it has refused the content, or has found an archive's end.
    const isUnfinished = call.running && (call.reason === null || call.reason === "stdin_closed");
    return succeeded(isUnfinished ? await core.callInTurn("wait", { process }, options) : call);
  }, options.signal);
}

export async function fetch(core: SessionCore, name: string, args: object, sink: Sink, given: CallOptions & Transfer & Pinned) {
  const { onProgress, sha256, ...options } = given;
  requireDigest(sha256);
  const { maxBytes } = largestArchive(folderLimits(core.run.dispatcher.manifest));
  return core.turns.take(async (): Promise<CallResult> => {
    const hash = createHash("sha256");
    let call = succeeded(await core.callInTurn(name, args, options));
    const process = call.callNumber;
    for (let size = 0; ; call = succeeded(await core.callInTurn("wait", { process }, options))) {
      const piece = outputBytes(call).stdout;
      if (call.stdoutTruncated || (size += piece.length) > maxBytes) {
        throw new WorkerError(`The content is longer than a folder may be, at ${maxBytes} bytes.`);
      }
      hash.update(piece);
      await sink.write(piece);
      await onProgress?.(size, call.running ? 0 : size);
      if (!call.running) break;
    }
    if (sha256 && sha256 !== `sha256:${hash.digest("hex")}`) throw rejected("file_replaced", "output");
    return call;
  }, options.signal);
}
