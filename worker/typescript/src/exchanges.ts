// The ways to send a dispatch: plain, with live output, and with a file's content. Each is bounded.

import { createHash } from "node:crypto";
import { outputBytes } from "./call-result.js";
import { rejected } from "./errors.js";
import type { Dispatch, Result } from "./evidence/types.js";
import type { OnProgress, Sink, Source } from "./files.js";
import { EVENT_STREAM, EventReader, type OnOutput } from "./live.js";
import { Attempts, type Call, type Sender } from "./sender.js";
import { readAll, type Response } from "./transport.js";

/** Beyond the operation's own timeout, for the queue, its launch and its export. */
export const PATIENCE_MS = 300_000;
export const DEFAULT_TIMEOUT_MS = 900_000;
const SLOWEST_BYTES_PER_MS = 65.536;
const OPS_ROUTE = "/v1/sandbox/ops";

/** One dispatch, with everything that is needed to send it. */
export class Delivery {
  /** The bytes that every attempt sends. */
  readonly body: Buffer;
  readonly attempts = new Attempts();

  constructor(
    readonly client: { sender: Sender; retryMs: number; answerMaxBytes: number },
    readonly dispatch: Dispatch,
    readonly signal?: AbortSignal,
  ) {
    this.body = Buffer.from(JSON.stringify(dispatch));
  }

  /** Posts the dispatch, with these changes to the request. */
  post<T>(changes: Partial<Call>, read: (response: Response) => Promise<T>): Promise<T> {
    const { client, dispatch: ids, body, attempts, signal } = this;
    const call = { route: OPS_ROUTE, ms: this.ms(), retryMs: client.retryMs, ids, body, attempts, signal };
    return client.sender.call({ ...call, ...changes }, read);
  }

  /** How long to wait for the whole answer. */
  ms(transferBytes = 0): number {
    return (this.dispatch.limits?.timeoutMs ?? DEFAULT_TIMEOUT_MS) + PATIENCE_MS + transferBytes / SLOWEST_BYTES_PER_MS;
  }

  readonly readResult = (response: Response) => readAll(response, this.client.answerMaxBytes);
}

export interface Exchange {
  /** Returns the result's bytes, not yet verified. */
  send(delivery: Delivery): Promise<Buffer>;
  /** Throws EvidenceRejected for a verified result from which the run must learn nothing. */
  vet?(result: Result): void;
  /** Checks whatever travels beside the result against what was signed. */
  conclude?(delivery: Delivery, result: Result): Promise<void>;
}

export const plainExchange: Exchange = { send: (delivery) => delivery.post({}, delivery.readResult) };

/** Passes the program's output to the callback, if there is one, while it runs. */
export function exchangeFor(onOutput?: OnOutput): Exchange {
  if (!onOutput) return plainExchange;
  let events: EventReader;
  return {
    send(delivery) {
      events = new EventReader(onOutput, delivery.client.answerMaxBytes, delivery.dispatch.limits?.stdioMaxBytes ?? undefined);
      return delivery.post({ headers: { Accept: EVENT_STREAM } }, (response) => events.read(response));
    },
    async conclude(_, result) {
      // After a restart, say, there is no signed output, and no success that relies on it.
      if (result.limits || result.status === "ok") await events.finish(outputBytes(result));
    },
  };
}

/** Sends a file's content as the request's body, and the dispatch in a header. */
export function uploadExchange({ size, blockAt }: Source, onProgress?: OnProgress): Exchange {
  async function reported(offset: number): Promise<Buffer> {
    const block = await blockAt(offset);
    await onProgress?.(offset + block.length, size);
    return block;
  }
  return {
    send(delivery) {
      const headers = { "X-Humanwork-Dispatch": delivery.body.toString("base64") };
      const call = { route: `${OPS_ROUTE}/upload`, ms: delivery.ms(size), headers, body: { size, blockAt: reported } };
      return delivery.post(call, delivery.readResult);
    },
  };
}

/** Fetches the content that the result describes with a second request. `accept` may refuse its hash first. */
export function downloadExchange(sink: Sink, onProgress?: OnProgress, accept?: (sha256: string) => Promise<void>): Exchange {
  async function conclude(delivery: Delivery, { status, payload }: Result): Promise<void> {
    if (status !== "ok") return;
    const { sizeBytes, sha256 } = payload as { sizeBytes: number; sha256: string };
    await accept?.(sha256);
    const call = { route: `${OPS_ROUTE}/download`, ms: delivery.ms(sizeBytes), attempts: new Attempts() };
    const isSigned = await delivery.post(call, async ({ body }) => {
      await sink.reset();
      const hash = createHash("sha256");
      let size = 0;
      for await (const part of body) {
        if (!((size += part.length) <= sizeBytes)) return false;
        hash.update(part);
        await sink.write(part);
        await onProgress?.(size, sizeBytes);
      }
      return size === sizeBytes && `sha256:${hash.digest("hex")}` === sha256;
    });
    if (!isSigned) throw rejected("download_mismatch", "payload");
  }
  return { ...plainExchange, conclude };
}
