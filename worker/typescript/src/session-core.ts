// A session's life: the request that stays open for all of it, and the way each call is sent.

import type { CallResult } from "./call-result.js";
import { CallSender } from "./call-sender.js";
import type { Abortable } from "./dispatcher.js";
import { CallFailed, OperationFailed, requireKnown, SessionEnded, WorkerError } from "./errors.js";
import { Chain } from "./evidence/chain.js";
import type { Dispatch, Opening, Result } from "./evidence/types.js";
import { EvidenceRejected } from "./evidence/verify.js";
import { type Exchange, PATIENCE_MS } from "./exchanges.js";
import { EVENT_STREAM, EventReader } from "./live.js";
import type { CallOptions, Live } from "./options.js";
import type { RunCore } from "./run-core.js";
import type { Prepared } from "./versions.js";
import { Turns, unlessAborted } from "./waiting.js";

const LONGEST_LIFE_MS = 86_400_000;
const ABANDON_MS = 40_000;

export function succeeded(call: CallResult): CallResult {
  if (call.status !== "ok") throw new CallFailed(call);
  return call;
}

export class SessionCore {
  readonly dispatch: Dispatch;
  readonly turns = new Turns();
  /** The operation's verified result. It settles when the session has ended. */
  readonly ended: Promise<Result>;
  result?: Result;
  #isOver = false;
  readonly #calls: CallSender;
  readonly #takesCalls: Promise<void>;
  /** Drops the request that stays open. The supervisor takes that for a client that has vanished. */
  readonly #hangUp = new AbortController();

  /** Sends the dispatch. */
  constructor(
    readonly run: RunCore,
    prepared: Prepared,
  ) {
    const { dispatcher } = run;
    this.dispatch = prepared.dispatch;
    this.#calls = new CallSender(dispatcher, new Chain(this.dispatch, dispatcher.policy));
    const events = new EventReader(() => {}, dispatcher.answerMaxBytes);
    this.#takesCalls = new Promise((resolve) => (events.onOpen = resolve));
    const request = { ms: LONGEST_LIFE_MS + PATIENCE_MS, headers: { Accept: EVENT_STREAM } };
    const exchange: Exchange = {
      send: (delivery) => delivery.post(request, (response) => events.read(response)),
      vet: (result) => this.#calls.requireEnd(result),
    };
    this.ended = run
      .perform(prepared, exchange, { signal: this.#hangUp.signal })
      .then((result) => (this.result = result))
      .finally(() => (this.#isOver = true));
    // Its failure is thrown by the next call, and must not end the process before that.
    this.ended.catch(() => {});
  }

  /** Makes the first call. Throws OperationFailed if the session is denied. */
  async open(signal?: AbortSignal): Promise<Opening> {
    try {
      const result = await unlessAborted(Promise.race([this.#takesCalls, this.ended]), signal);
      if (result) throw new OperationFailed(result);
      return succeeded(await this.call("open", {}, { signal })).opening!;
    } catch (error) {
      await this.#abandon();
      throw error;
    }
  }

  call(name: string, args: object, options: CallOptions & Live): Promise<CallResult> {
    return this.turns.take(() => this.callInTurn(name, args, options), options.signal);
  }

  async callInTurn(name: string, args: object, options: CallOptions & Live): Promise<CallResult> {
    requireKnown(options, "timeoutMs", "signal", "onOutput");
    return this.#whileOpen(() => this.#calls.call(name, args, options));
  }

  resend(options: Abortable & Live): Promise<CallResult> {
    return this.turns.take(() => this.#whileOpen(() => this.#calls.resend(options)), options.signal);
  }

  async close(signal?: AbortSignal): Promise<Result> {
    try {
      succeeded(await this.call("close", {}, { signal }));
      return await unlessAborted(this.ended, signal);
    } catch (error) {
      if (error instanceof SessionEnded) return error.result;
      await this.#abandon();
      throw error;
    }
  }

  async cancel(signal?: AbortSignal): Promise<Result> {
    if (!this.#isOver) await this.run.dispatcher.cancel(this.dispatch, signal);
    return unlessAborted(this.ended, signal);
  }

  /** A session whose chain cannot go on is ended, so that its result says why. */
  async #whileOpen(send: () => Promise<CallResult>): Promise<CallResult> {
    if (!this.#isOver) {
      try {
        return await send();
      } catch (error) {
        if (error instanceof EvidenceRejected) await this.#abandon();
        if (!(error instanceof WorkerError && error.problem?.status === 409)) throw error;
      }
    }
    throw new SessionEnded(await this.cancel());
  }

  /** Ends the session. If the worker gives no result in time, the client hangs up. */
  async #abandon(): Promise<void> {
    await this.cancel(AbortSignal.timeout(ABANDON_MS)).catch(() => {
      this.#hangUp.abort(new WorkerError("The session was given up, and the worker sent no result for it."));
    });
  }
}
