// Live output: reading the worker's events, and checking them against the signed result afterwards.

import { createHash } from "node:crypto";
import { rejected, tooLong } from "./errors.js";
import { fromBase64 } from "./evidence/receipt.js";
import { jsonOrUndefined } from "./json.js";
import { ErrorResponse } from "./sender.js";
import { ConnectionFailed, readAll, type Response } from "./transport.js";

export type Stream = "stdout" | "stderr";

/** A piece of a program's output. Show it if you like; act only on the result, which vouches for it. */
export interface UnverifiedOutput {
  stream: Stream;
  data: Buffer;
}

/** What it returns is awaited. If it throws, the operation is cancelled. */
export type OnOutput = (piece: UnverifiedOutput) => unknown;

export const EVENT_STREAM = "text/event-stream";
const STREAMS: Stream[] = ["stdout", "stderr"];
const STDIO_MAX_BYTES = 16 << 20;
/** More than the two streams' events take for one byte of output each. */
const EVENT_BYTES_PER_BYTE = 128;
const OUTPUT_MAX_VALUES = 16;

/** Yields the name and the data of each server-sent event, however their bytes are split. */
async function* events(body: AsyncIterable<Buffer>, maxBytes: number, left: number): AsyncGenerator<[string, Buffer]> {
  // Latin-1 keeps each byte as it is.
  let [line, name, data] = ["", "", ""];
  for await (const part of body) {
    if ((left -= part.length) < 0 || line.length + data.length + part.length > maxBytes) throw tooLong(maxBytes);
    const ends = part.toString("latin1").split("\n");
    const rest = ends.pop();
    for (const end of ends) {
      const whole = line + end;
      line = "";
      if (whole.startsWith("event:")) name = whole.slice("event:".length).trim();
      else if (whole.startsWith("data:")) data += `${whole.slice("data:".length)}\n`;
      else if (whole === "" || whole === "\r") {
        if (data) yield [name, Buffer.from(data, "latin1")];
        [name, data] = ["", ""];
      }
    }
    line += rest;
  }
}

/** How many bytes at the end are only the start of a UTF-8 character. */
function unfinished(data: Buffer): number {
  for (let back = 1; back <= Math.min(3, data.length); back++) {
    const byte = data[data.length - back];
    if (byte < 0x80 || byte > 0xf4) return 0;
    if (byte >= 0xc0) return back < (byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : 2) ? back : 0;
  }
  return 0;
}

/** What the caller has seen of one stream, so that each byte is shown once however often a dispatch is sent. */
class Transcript {
  /** The bytes of this attempt. Each attempt begins at the first byte again. */
  received = 0;
  #shown = 0;
  readonly #hash = createHash("sha256");
  /** Half a character waits for its other half: if stdioMaxBytes falls there, the result has neither. */
  #held: Buffer = Buffer.alloc(0);

  /** Returns what has not been shown yet. */
  add(data: Buffer): Buffer {
    const known = Buffer.concat([this.#held, data.subarray(this.#shown + this.#held.length - this.received)]);
    const fresh = known.subarray(0, known.length - unfinished(known));
    this.received += data.length;
    this.#held = known.subarray(fresh.length);
    this.#shown += fresh.length;
    this.#hash.update(fresh);
    return fresh;
  }

  /** The rest of the signed stream, or undefined if that does not begin with what was shown. */
  restOf(signed: Buffer): Buffer | undefined {
    const start = createHash("sha256").update(signed.subarray(0, this.#shown)).digest();
    return start.equals(this.#hash.copy().digest()) ? signed.subarray(this.#shown) : undefined;
  }
}

/** Reads an answer that comes as events, and passes its output to a callback meanwhile. */
export class EventReader {
  /** Is called when a session's dispatch begins to take calls. */
  onOpen = () => {};
  readonly #transcripts = { stdout: new Transcript(), stderr: new Transcript() };

  constructor(
    readonly onOutput: OnOutput,
    readonly answerMaxBytes: number,
    readonly stdioMaxBytes = STDIO_MAX_BYTES,
  ) {}

  async read(response: Response): Promise<Buffer> {
    const { answerMaxBytes: most } = this;
    if (!response.headers["content-type"]?.startsWith(EVENT_STREAM)) return readAll(response, most);
    for (const stream of STREAMS) this.#transcripts[stream].received = 0;
    for await (const [name, data] of events(response.body, most, most + this.stdioMaxBytes * EVENT_BYTES_PER_BYTE)) {
      if (name === "result") return data;
      if (name === "problem") throw new ErrorResponse(undefined, data);
      if (name === "open") this.onOpen();
      if (name === "stdout" || name === "stderr") await this.#show(name, this.#fresh(name, data));
    }
    throw new ConnectionFailed("its events ended without a result");
  }

  /** Checks what was shown against the signed streams, and shows the rest. */
  async finish(signed: Record<Stream, Buffer>): Promise<void> {
    const pieces = STREAMS.map((stream) => {
      const data = this.#transcripts[stream].restOf(signed[stream]);
      if (!data) throw rejected("live_output_mismatch", stream);
      return { stream, data };
    });
    for (const { stream, data } of pieces) await this.#show(stream, data);
  }

  #fresh(stream: Stream, event: Buffer): Buffer {
    const text = jsonOrUndefined(event, OUTPUT_MAX_VALUES)?.base64;
    const data = typeof text === "string" ? fromBase64(text) : undefined;
    const transcript = this.#transcripts[stream];
    if (!data || transcript.received + data.length > this.stdioMaxBytes) throw rejected("live_output_mismatch", stream);
    return transcript.add(data);
  }

  async #show(stream: Stream, data: Buffer): Promise<void> {
    if (data.length) await this.onOutput({ stream, data });
  }
}
