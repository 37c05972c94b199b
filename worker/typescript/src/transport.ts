// One HTTP request to one URL. It uses node:http, because fetch cannot be given a CA, gives up on an answer that is
// quiet for five minutes, and decompresses. No proxy variable, redirect or cookie is used.

import { X509Certificate } from "node:crypto";
import http from "node:http";
import https from "node:https";
import type { TLSSocket } from "node:tls";
import { refuse, tooLong } from "./errors.js";
import type { Source } from "./files.js";
import { readSettingsFile } from "./settings.js";

/** A timer that is set for longer fires at once. */
const TIMER_MAX_MS = 2 ** 31 - 1;
const IDLE_MS = 30_000;

export class ConnectionFailed extends Error {
  /** A stale connection was idle, and the worker had closed it. A permanent failure would only happen again. */
  constructor(
    message: string,
    readonly kind: "broken" | "stale" | "permanent" = "broken",
  ) {
    super(message);
  }
}

export interface Request {
  method: "GET" | "POST";
  route: string;
  headers: Record<string, string>;
  body?: Buffer | Pick<Source, "size" | "blockAt">;
  /** By `performance.now`. It covers everything up to the answer's last byte. */
  deadline: number;
  signal?: AbortSignal;
  /** From then on, the worker may have the request. */
  onConnected(): void;
}

export interface Response {
  status: number;
  headers: http.IncomingHttpHeaders;
  body: AsyncIterable<Buffer>;
}

export async function readAll({ body }: Response, maxBytes: number): Promise<Buffer> {
  // One buffer that doubles, since a list of parts would cost far more than its bytes if they came one by one.
  let [data, size] = [Buffer.alloc(0), 0];
  for await (const part of body) {
    if (size + part.length > maxBytes) throw tooLong(maxBytes);
    if (size + part.length > data.length) data = Buffer.concat([data], Math.min(2 * size + part.length, maxBytes));
    size += part.copy(data, size);
  }
  return data.subarray(0, size);
}

function checkedUrl(text: string): URL {
  // The URL is shown in messages and kept in the ledger, so it may hold no secret.
  if (/^https?:\/\/[!-~]+$/i.test(text) && !/[@?#\\]/.test(text) && URL.canParse(text) && new URL(text).port !== "0") {
    return new URL(text);
  }
  throw refuse("SANDBOX_WORKER_URL", "must look like http://127.0.0.1:8787, with no user, password or query");
}

function certificates(data: Buffer): string[] {
  const found = data.toString().match(/-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g);
  if (!found) throw new Error("holds no certificate; name a file of CA certificates in PEM form");
  return found.map((each) => new X509Certificate(each.replace(/\s*\n\s*/g, "\n")).toString());
}

export class Transport {
  readonly #base: string;
  readonly #isTls: boolean;
  readonly #agent: http.Agent;

  constructor(url: string, caFile?: string) {
    const { href, protocol } = checkedUrl(url);
    [this.#base, this.#isTls] = [href.replace(/\/+$/, ""), protocol === "https:"];
    if (caFile && !this.#isTls) {
      throw refuse("SANDBOX_WORKER_CA_FILE", "is for TLS; begin SANDBOX_WORKER_URL with https://, or unset this");
    }
    const pool = { keepAlive: true, timeout: IDLE_MS };
    const ca = caFile ? readSettingsFile(caFile, certificates) : undefined;
    // Naming rejectUnauthorized keeps NODE_TLS_REJECT_UNAUTHORIZED from turning it off.
    this.#agent = this.#isTls ? new https.Agent({ ...pool, ca, rejectUnauthorized: true }) : new http.Agent(pool);
  }

  /** Gives `read` the response as soon as its head has come, which may be before the whole body has gone. */
  async request<T>(request: Request, read: (response: Response) => Promise<T>): Promise<T> {
    const { method, route, headers, body, deadline, signal } = request;
    signal?.throwIfAborted();
    const outgoing = (this.#isTls ? https : http).request(this.#base + route, { method, headers, agent: this.#agent });
    let incoming: http.IncomingMessage | undefined;
    let stopped: { reason: unknown } | undefined;
    const stop = (reason: unknown) => {
      stopped ??= { reason };
      outgoing.destroy();
    };
    const explain = (error: NodeJS.ErrnoException): unknown => {
      if (stopped) return stopped.reason;
      const isStale = outgoing.reusedSocket && !incoming && ["ECONNRESET", "EPIPE"].includes(error.code ?? "");
      const isUntrusted = (outgoing.socket as TLSSocket | null)?.authorizationError;
      return new ConnectionFailed(error.message || String(error.code), isUntrusted ? "permanent" : isStale ? "stale" : "broken");
    };
    async function* parts(message: http.IncomingMessage): AsyncGenerator<Buffer> {
      try {
        yield* message.iterator({ destroyOnReturn: false });
      } catch (error) {
        throw explain(error as Error);
      }
      if (stopped) throw stopped.reason;
    }

    const abort = () => stop(signal?.reason);
    const left = Math.min(deadline - performance.now(), TIMER_MAX_MS);
    const timer = setTimeout(() => stop(new ConnectionFailed("it took too long")), Math.max(left, 0));
    signal?.addEventListener("abort", abort);
    outgoing.once("socket", (socket) => {
      if (outgoing.reusedSocket) request.onConnected();
      else socket.once(this.#isTls ? "secureConnect" : "connect", request.onConnected);
    });
    const head = new Promise<http.IncomingMessage>((resolve, reject) => {
      outgoing.on("response", (message) => resolve((incoming = message.on("error", () => {}))));
      outgoing.on("error", (error) => reject(explain(error)));
      outgoing.on("close", () => reject(explain(new Error("it hung up"))));
    });
    // An early answer to an upload is taken, and the rest of the file is not sent.
    const writing = write(outgoing, body, () => Boolean(incoming)).catch(stop);
    try {
      const message = await head;
      return await read({ status: message.statusCode ?? 0, headers: message.headers, body: parts(message) });
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", abort);
      if (incoming?.complete && outgoing.writableFinished) incoming.resume();
      else outgoing.destroy();
      await writing;
    }
  }

  /** Closes the idle connections. A later request opens new ones. */
  close(): void {
    for (const sockets of Object.values(this.#agent.freeSockets)) for (const socket of [...(sockets ?? [])]) socket.destroy();
  }
}

async function write(outgoing: http.ClientRequest, body: Request["body"], isAnswered: () => boolean): Promise<void> {
  if (!body || Buffer.isBuffer(body)) return void outgoing.end(body);
  for (let offset = 0; offset < body.size; ) {
    const block = await body.blockAt(offset);
    if (isAnswered() || outgoing.destroyed) return;
    offset += block.length;
    await new Promise<void>((resolve) => {
      outgoing.once("close", resolve).write(block, () => {
        outgoing.off("close", resolve);
        resolve();
      });
    });
  }
  outgoing.end();
}
