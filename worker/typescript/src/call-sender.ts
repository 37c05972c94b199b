// The path of one call of a session: record it, send it, verify it as the next of its chain, record that.

import { CallResult, outputBytes } from "./call-result.js";
import type { Abortable, Dispatcher } from "./dispatcher.js";
import { refuse, WorkerError } from "./errors.js";
import type { Chain } from "./evidence/chain.js";
import { canonical, digest } from "./evidence/receipt.js";
import type { CallRequest, Result } from "./evidence/types.js";
import { EvidenceRejected } from "./evidence/verify.js";
import { DEFAULT_TIMEOUT_MS, PATIENCE_MS } from "./exchanges.js";
import { checkCall } from "./gate.js";
import { type CallRow, pendingCallRow, withAnswer, withFailure } from "./ledger.js";
import { EVENT_STREAM, EventReader } from "./live.js";
import type { CallOptions, Live } from "./options.js";
import { readAll } from "./transport.js";

const CALLS_ROUTE = "/v1/sandbox/calls";
/** Long enough for the supervisor to give up on a call that does not heed an interrupt. */
const CANCEL_MS = 40_000;

interface SentCall {
  request: CallRequest;
  row: CallRow;
}

/** It takes one call at a time. */
export class CallSender {
  /** A call that may have been taken, and whose answer has not been verified. */
  #unanswered?: SentCall;
  /** An answer that the ledger has not taken yet. No call follows until it has, or the rows would have a gap. */
  #unrecorded?: { row: CallRow; call: CallResult };

  constructor(
    readonly dispatcher: Dispatcher,
    readonly chain: Chain,
  ) {}

  requireEnd(result: Result): void {
    this.chain.requireEnd(result, this.#unanswered?.row.callHash);
  }

  /** An earlier call without an answer is settled first: cancelled, unless it is over. */
  async call(name: string, args: object, { timeoutMs, ...options }: CallOptions & Live): Promise<CallResult> {
    options.signal?.throwIfAborted();
    await this.#recordAnswer();
    if (this.#unanswered) await this.#cancel(this.#unanswered);
    const fields = { ...this.chain.nextFields(), call: name, args, timeoutMs };
    const request = await this.dispatcher.gated({ ...fields, op: `session.${name}` }, () => checkCall(fields));
    const row = pendingCallRow(request, digest(canonical(request)), this.chain.dispatchHash);
    await this.dispatcher.record(row);
    this.#unanswered = { request, row };
    return this.resend(options);
  }

  /** Sends the unanswered call. If the caller aborts meanwhile, the call is interrupted. */
  async resend(options: Abortable & Live): Promise<CallResult> {
    const sent = this.#unanswered;
    if (!sent) throw refuse("resend", "every call of this session has its answer, so there is none to send again");
    try {
      return await this.#send(sent, CALLS_ROUTE, (sent.request.timeoutMs ?? DEFAULT_TIMEOUT_MS) + PATIENCE_MS, options);
    } catch (error) {
      const isTheWorkers = error instanceof WorkerError || error instanceof EvidenceRejected;
      if (!isTheWorkers && this.#unanswered) await this.#cancel(sent).catch(() => {});
      throw error;
    }
  }

  #cancel(sent: SentCall): Promise<CallResult> {
    return this.#send(sent, `${CALLS_ROUTE}/cancel`, CANCEL_MS, {});
  }

  async #send({ request, row }: SentCall, route: string, ms: number, { onOutput, signal }: Abortable & Live) {
    const { sender, retryMs, answerMaxBytes } = this.dispatcher;
    const events = onOutput && new EventReader(onOutput, answerMaxBytes);
    const [body, headers] = [Buffer.from(JSON.stringify(request)), events && { Accept: EVENT_STREAM }];
    let call: CallResult;
    try {
      const data = await sender.call({ route, ms, retryMs, ids: request, body, headers, signal }, (response) =>
        events ? events.read(response) : readAll(response, answerMaxBytes));
      call = new CallResult(this.chain.append(this.dispatcher.parseAnswer(data), request));
    } catch (error) {
      if (!(error instanceof WorkerError || error instanceof EvidenceRejected)) throw error;
      await this.dispatcher.recordBeside(error, withFailure(row, error));
      // It was not taken, and cancelling it would be refused too.
      if (error instanceof WorkerError && [400, 413].includes(error.problem?.status ?? 0)) this.#unanswered = undefined;
      throw error;
    }
    [this.#unanswered, this.#unrecorded] = [undefined, { row: withAnswer(row, call), call }];
    await this.#recordAnswer();
    await events?.finish(outputBytes(call));
    return call;
  }

  async #recordAnswer(): Promise<void> {
    if (this.#unrecorded) await this.dispatcher.record(this.#unrecorded.row, { call: this.#unrecorded.call });
    this.#unrecorded = undefined;
  }
}
