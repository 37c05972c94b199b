// The path of one dispatch from the gate on: record it, send it, verify its result, record that.

import { IdsTaken, MayHaveRunTwice, InputError, LedgerError, messageOf, refuse, rejected, WorkerError } from "./errors.js";
import { canonical, digest } from "./evidence/receipt.js";
import { cancelAnswerSchema, cancelSchema, healthSchema } from "./evidence/schemas.js";
import { hasShape, type Json } from "./evidence/shape.js";
import { inert } from "./evidence/text.js";
import type { Dispatch, Health, OperationIds, Policy, Result } from "./evidence/types.js";
import { EvidenceRejected, verify } from "./evidence/verify.js";
import { Delivery, type Exchange, PATIENCE_MS } from "./exchanges.js";
import { faultsOf } from "./faults.js";
import { jsonOrUndefined } from "./json.js";
import { type LedgerRow, type OnLedgerRow, pendingRow, refusalRow, withFailure, withResult } from "./ledger.js";
import { loadManifest, type Manifest } from "./manifest.js";
import { type Call, Sender, SMALL_ANSWER_BYTES } from "./sender.js";
import { loadPolicy, type Settings } from "./settings.js";
import { readAll } from "./transport.js";
import { explainRefusal, isVersionRefusal, NEWEST, prepare, type Prepared, STEP_DOWN_MS } from "./versions.js";

export interface Abortable {
  /** Aborting cancels the work on the worker too. The promise then rejects with the signal's reason. */
  signal?: AbortSignal;
}

export interface Watched extends Abortable {
  /** Is given the dispatch before it is sent, and again if the client changes its version. It is awaited. */
  onDispatch?: (dispatch: Dispatch) => unknown;
}

/** These change nothing but their own worker's files. Any other may run a program, since a manifest can add names. */
const FILE_OPERATIONS = [
  ...["artifact_download", "artifact_list", "artifact_read", "artifact_upload", "artifact_write"],
  ...["folder_export", "folder_import", "folder_move", "folder_remove", "run_close"],
];
const HEALTH_MS = 60_000;
const ABANDON_MS = 5000;
/** About what a small JSON value costs once it is parsed. */
const BYTES_PER_VALUE = 64;

export class Dispatcher {
  readonly sender: Sender;
  readonly manifest?: Manifest;
  readonly retryMs: number;
  readonly answerMaxBytes: number;
  policy: Policy;
  /** True to take the worker's word for its mode and its key. */
  trustsWorker = false;
  readonly #onLedgerRow?: OnLedgerRow | null;
  #versionRefusedAt = -Infinity;

  constructor(settings: Settings) {
    this.sender = new Sender(settings.url, settings.token, settings.caFile);
    this.policy = loadPolicy(settings.policy ?? { policyVersion: 1 });
    this.manifest = settings.manifest ? loadManifest(settings.manifest) : undefined;
    this.retryMs = settings.retrySeconds * 1000;
    this.answerMaxBytes = settings.answerMaxBytes;
    this.#onLedgerRow = settings.onLedgerRow;
  }

  prepare(request: Json): Promise<Prepared> {
    return this.gated(request, () => prepare(request, this.policy, this.manifest));
  }

  /** Records what `check` refuses. The refusal reaches the caller whatever becomes of its row. */
  async gated<T>(request: Json, check: () => T): Promise<T> {
    try {
      return check();
    } catch (error) {
      if (error instanceof InputError) await this.recordBeside(error, refusalRow(request, error, this.sender.url));
      throw error;
    }
  }

  /** Hands the API a copy of a row. `ran` is what a LedgerError then carries. */
  async record(row: LedgerRow, ran?: ConstructorParameters<typeof LedgerError>[1]): Promise<void> {
    try {
      await this.#onLedgerRow?.(structuredClone(row));
    } catch (cause) {
      throw new LedgerError(cause, ran);
    }
  }

  /** Records the row that goes with an error. A failure of the hook never hides that error. */
  async recordBeside(error: unknown, row: LedgerRow): Promise<void> {
    await this.record(row).catch(({ cause }: LedgerError) => {
      if ([InputError, WorkerError, EvidenceRejected].some((kind) => error instanceof kind)) {
        (error as Error).message += ` (onLedgerRow did not take its row: ${inert(messageOf(cause))})`;
      }
    });
  }

  /** Sends a dispatch in the newest version that it may have, and steps down if the worker refuses that. */
  async dispatch({ dispatch, isVersionOpen }: Prepared, exchange: Exchange, options: Watched): Promise<Result> {
    await this.requireKeys(options.signal);
    const isRefused = performance.now() - this.#versionRefusedAt < STEP_DOWN_MS;
    if (isVersionOpen && !isRefused && dispatch.schemaVersion < NEWEST) {
      const delivery = new Delivery(this, { ...dispatch, schemaVersion: NEWEST }, options.signal);
      try {
        return await this.#perform(delivery, exchange, options);
      } catch (error) {
        if (!(error instanceof WorkerError)) throw error;
        if (!delivery.attempts.sent) {
          // The caller may send this later, and it is not known which version the worker speaks.
          await options.onDispatch?.(structuredClone(dispatch));
          error.dispatch = dispatch;
        }
        if (error.mayHaveRun || !isVersionRefusal(error)) throw error;
      }
    }
    return this.#perform(new Delivery(this, dispatch, options.signal), exchange, options);
  }

  async cancel(ids: OperationIds, signal?: AbortSignal): Promise<boolean> {
    const call = { ...cancelCall(ids), ms: PATIENCE_MS, retryMs: this.retryMs, signal };
    return (await this.#ask(call, cancelAnswerSchema)).cancelled;
  }

  async health(signal?: AbortSignal): Promise<Health> {
    const health: Health = await this.#ask({ route: "/health", ms: HEALTH_MS, statuses: [200, 503], signal }, healthSchema);
    if (this.trustsWorker && health.mode && health.receiptKey) {
      this.policy = loadPolicy({ policyVersion: 1, mode: health.mode, trustedKeys: [health.receiptKey], allowSessions: true });
    }
    return health;
  }

  /** Refuses to send anything while the policy trusts no key, since every result would be rejected. */
  async requireKeys(signal?: AbortSignal): Promise<void> {
    if (this.trustsWorker && !this.policy.trustedKeys?.length) await this.health(signal);
    if (this.policy.trustedKeys?.length) return;
    if (this.trustsWorker) throw new WorkerError("The worker's supervisor is not available. Try again shortly.");
    throw refuse(
      "policy",
      "it trusts no key, so every result would be rejected; pass a policy or set SANDBOX_POLICY, with the line that " +
        "`hw-supervisor key` prints in trustedKeys. `hw-sandbox up` writes one for development",
    );
  }

  parseAnswer(data: Buffer): Json {
    const answer = jsonOrUndefined(data, this.answerMaxBytes / BYTES_PER_VALUE);
    if (answer === undefined) throw rejected("field_invalid", "");
    return answer;
  }

  async #perform(delivery: Delivery, exchange: Exchange, { onDispatch, signal }: Watched): Promise<Result> {
    const { dispatch, attempts } = delivery;
    signal?.throwIfAborted();
    await onDispatch?.(structuredClone(dispatch));
    const pending = pendingRow(dispatch, digest(canonical(dispatch)), this.sender.url);
    await this.record(pending);
    const answered = (result: Result) => ({ ...withResult(pending, result), mayHaveRunBefore: attempts.notRefused > 1 });
    let result: Result | undefined;
    try {
      result = await this.#verified(await exchange.send(delivery), dispatch);
      exchange.vet?.(result);
      await exchange.conclude?.(delivery, result);
    } catch (error) {
      const isRejected = error instanceof EvidenceRejected;
      if (error instanceof WorkerError) error.mayHaveRun ||= Boolean(result);
      else if (!result && !isRejected) await this.#abandon(dispatch);
      const explained = error instanceof WorkerError ? this.#explained(error, dispatch, result) : error;
      await this.recordBeside(explained, result && !isRejected ? answered(result) : withFailure(pending, error));
      throw explained;
    }
    await this.record(answered(result), { result });
    if (attempts.notRefused > 1 && this.#couldRunElsewhere(delivery)) process.emitWarning(new MayHaveRunTwice(result));
    return result;
  }

  /** One worker never runs a dispatch twice, and only the worker that has its storeId runs one that has that. */
  #couldRunElsewhere({ dispatch, attempts }: Delivery): boolean {
    const isFleet = (this.policy.trustedKeys?.length ?? 0) > 1 || attempts.metABalancer;
    return isFleet && !dispatch.storeId && !FILE_OPERATIONS.includes(dispatch.op);
  }

  /** Adds the dispatch to an error, and advice where the worker's own words would mislead. */
  #explained(error: WorkerError, dispatch: Dispatch, result?: Result): WorkerError {
    let explained = error;
    if (isVersionRefusal(error)) {
      this.#versionRefusedAt = performance.now();
      explained = new WorkerError(explainRefusal(error, dispatch, this.policy), error.problem);
    } else if (!result && error.problem?.status === 409) {
      const advice =
        "This dispatch did not run. Even the same request is another dispatch with a new nonce: to get a result " +
        "again after a crash, store what prepare() returns and send that. To run anew, choose another opId.";
      explained = new IdsTaken(`${error.message} ${advice}`, error.problem);
    }
    return Object.assign(explained, { dispatch, mayHaveRun: error.mayHaveRun });
  }

  async #verified(data: Buffer, dispatch: Dispatch): Promise<Result> {
    const answer = this.parseAnswer(data);
    try {
      return verify(answer, dispatch, this.policy);
    } catch (error) {
      if (!this.trustsWorker) throw error;
      // Its owner may have restarted the supervisor with another mode or root.
      await this.health().catch(() => {});
      return verify(answer, dispatch, this.policy);
    }
  }

  async #ask(call: Call, schema: Json): Promise<Json> {
    const answer = jsonOrUndefined(await this.sender.call(call, (response) => readAll(response, SMALL_ANSWER_BYTES)));
    if (hasShape(answer, schema)) return answer;
    throw new WorkerError(`${this.sender.url} answered, but not as a worker of this release does. Check SANDBOX_WORKER_URL.`);
  }

  /** Cancels an operation whose result nobody will take. Should this fail, the hang-up ends it a little later. */
  async #abandon(dispatch: Dispatch): Promise<void> {
    await this.#ask({ ...cancelCall(dispatch), ms: ABANDON_MS }, cancelAnswerSchema).catch(() => {});
  }
}

function cancelCall({ orgId, runId, opId }: OperationIds) {
  const ids = { orgId, runId, opId };
  const faults = faultsOf(ids, cancelSchema);
  if (faults.length) throw new InputError(faults);
  return { route: "/v1/sandbox/ops/cancel", ids, body: Buffer.from(JSON.stringify(ids)) };
}
