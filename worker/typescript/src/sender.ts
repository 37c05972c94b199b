// Calls the worker's routes: adds the token, turns failures into WorkerError, and sends again when that can help.

import { refuse, WorkerError } from "./errors.js";
import { problemSchema } from "./evidence/schemas.js";
import { hasShape } from "./evidence/shape.js";
import { inert } from "./evidence/text.js";
import type { OperationIds, Problem } from "./evidence/types.js";
import { jsonOrUndefined } from "./json.js";
import { parseRetryAfter, RETRIED_STATUSES, Retries } from "./retry.js";
import { ConnectionFailed, readAll, type Request, type Response, Transport } from "./transport.js";
import { sleep } from "./waiting.js";

export const SMALL_ANSWER_BYTES = 64 * 1024;
const DETAIL_SHOWN = 2000;

/** A request to one of the worker's routes, which may take several attempts. */
export interface Call {
  route: string;
  /** The time for all of it, up to the answer's last byte, so that a worker cannot hold the caller by dripping. */
  ms: number;
  retryMs?: number;
  /** A call that names an operation is a POST, and carries the token. */
  ids?: OperationIds;
  body?: Request["body"];
  headers?: Record<string, string>;
  /** The statuses whose body is the answer, and not a problem. */
  statuses?: number[];
  signal?: AbortSignal;
  attempts?: Attempts;
}

/** Counts the requests of one call, to tell whether its operation may have run. */
export class Attempts {
  /** The requests that got a connection. */
  sent = 0;
  /** Those of them that were answered with a 4xx. After any other end, the operation may have run. */
  refused = 0;
  /** Whether one was answered with a status that only a load balancer gives. */
  metABalancer = false;

  get notRefused(): number {
    return this.sent - this.refused;
  }
}

/** A response that is not the one asked for. It has no `problem` if something other than a worker gave it. */
export class ErrorResponse extends Error {
  readonly status: number;
  readonly problem?: Problem;

  /** `status` is undefined for a problem that came as an event. */
  constructor(
    status: number | undefined,
    data: Buffer,
    readonly retryAfterMs = 0,
  ) {
    super();
    const said = jsonOrUndefined(data.subarray(0, SMALL_ANSWER_BYTES));
    const isProblem = hasShape(said, problemSchema) && said.status >= 400 && said.status <= 599;
    if (isProblem && said.status === (status ?? said.status)) this.problem = said;
    this.status = this.problem?.status ?? status ?? 200;
  }
}

export class Sender {
  readonly #transport: Transport;
  readonly #token: string;

  constructor(
    readonly url: string,
    token: string,
    caFile?: string,
  ) {
    this.#transport = new Transport(url, caFile);
    if (typeof token !== "string" || !/^[!-~]+$/.test(token)) {
      throw refuse("SANDBOX_WORKER_TOKEN", "must be set to the worker's token, with no space or line break");
    }
    this.#token = token;
  }

  /** Returns what `read` makes of the response. It is called anew for each attempt. */
  async call<T>(call: Call, read: (response: Response) => Promise<T>): Promise<T> {
    const { retryMs = 0, attempts = new Attempts() } = call;
    const [retries, deadline] = [new Retries(retryMs), performance.now() + call.ms + retryMs];
    for (;;) {
      let began = performance.now();
      try {
        return await this.#attempt(call, read, deadline, attempts);
      } catch (failure) {
        let [isTemporary, retryAfterMs] = [false, 0];
        if (failure instanceof ConnectionFailed) {
          // That is no failure of the worker's, and the pool has one idle connection less.
          if (failure.kind === "stale") continue;
          isTemporary = failure.kind !== "permanent";
        } else if (failure instanceof ErrorResponse) {
          [isTemporary, retryAfterMs] = [RETRIED_STATUSES.includes(failure.status), failure.retryAfterMs];
          attempts.metABalancer ||= [502, 504].includes(failure.status);
          if (failure.status >= 400 && failure.status < 500) {
            attempts.refused += 1;
            began = performance.now(); // a long wait in a queue is no progress, and opens no new window
          }
        } else throw failure;
        const now = performance.now();
        const pause = isTemporary ? retries.pause(began, now, retryAfterMs) : undefined;
        if (pause === undefined || now + pause > deadline) {
          throw Object.assign(this.#explain(failure), { mayHaveRun: attempts.notRefused > 0 });
        }
        await sleep(pause, call.signal);
      }
    }
  }

  close(): void {
    this.#transport.close();
  }

  #attempt<T>(call: Call, read: (response: Response) => Promise<T>, deadline: number, attempts: Attempts): Promise<T> {
    const { route, ids, body, signal, statuses = [200] } = call;
    const headers = { ...call.headers };
    if (ids && body) {
      headers.Authorization = `Bearer ${this.#token}`;
      headers["X-Humanwork-Run"] = `${ids.orgId}/${ids.runId}`;
      headers["Content-Type"] = Buffer.isBuffer(body) ? "application/json" : "application/octet-stream";
      headers["Content-Length"] = String(Buffer.isBuffer(body) ? body.length : body.size);
    }
    const onConnected = () => (attempts.sent += 1);
    const request: Request = { method: ids ? "POST" : "GET", route, headers, body, deadline, signal, onConnected };
    return this.#transport.request(request, async (response) => {
      if (statuses.includes(response.status)) return read(response);
      const data = await readAll(response, SMALL_ANSWER_BYTES).catch(() => Buffer.alloc(0));
      signal?.throwIfAborted();
      throw new ErrorResponse(response.status, data, parseRetryAfter(response.headers["retry-after"]));
    });
  }

  #explain(failure: ConnectionFailed | ErrorResponse): WorkerError {
    if (failure instanceof ConnectionFailed) {
      const advice = "Check that it is running, and that SANDBOX_WORKER_URL is right.";
      return new WorkerError(`The worker at ${this.url} did not answer (${inert(failure.message)}). ${advice}`);
    }
    const { status, problem } = failure;
    if (problem) return new WorkerError(`The worker answered ${status}: ${inert(problem.detail.slice(0, DETAIL_SHOWN))}`, problem);
    const advice = "Check SANDBOX_WORKER_URL, and that any load balancer there has a worker that is ready.";
    return new WorkerError(`${this.url} answered ${status}, but not as a worker does. ${advice}`);
  }
}
