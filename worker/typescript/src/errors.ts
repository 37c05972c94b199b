// What the client throws, beside EvidenceRejected for a refused result.

import type { CallResult } from "./call-result.js";
import { inert } from "./evidence/text.js";
import type { Dispatch, Problem, Result } from "./evidence/types.js";
import { EvidenceRejected } from "./evidence/verify.js";

export interface Fault {
  field: string;
  message: string;
}

/** The gate or a setting refused it, or a local file could not be used. */
export class InputError extends Error {
  override name = "InputError";

  /** `source` is the file that the faults are in. */
  constructor(
    readonly faults: Fault[],
    source = "",
  ) {
    const lines = faults.map(({ field, message }) => [source, field.slice(0, 200), message].filter(Boolean).join(": "));
    super(inert(lines.join("; ")));
  }
}

/** The worker could not be reached, or gave no result. `problem` is its answer, if it gave one. */
export class WorkerError extends Error {
  override name = "WorkerError";
  /** False if every request that went out was refused with a 4xx, which is only the worker's word. */
  mayHaveRun = true;
  #dispatch?: Dispatch;

  constructor(
    message: string,
    readonly problem?: Problem,
  ) {
    super(message);
  }

  /** What was sent. Sending it again is safe while its run's store lives. A logger that prints the error omits it. */
  get dispatch(): Dispatch | undefined {
    return this.#dispatch;
  }

  set dispatch(dispatch: Dispatch | undefined) {
    this.#dispatch = dispatch;
  }
}

/** The worker says that another dispatch has these ids, and so that this one did not run. */
export class IdsTaken extends WorkerError {
  override name = "IdsTaken";
}

/** A file has changed, perhaps by an operation of this run whose result is missing. Its content is withheld. */
export class FileUnconfirmed extends WorkerError {
  override name = "FileUnconfirmed";
}

/** An operation on a lasting folder has no result, so nobody knows what the folder holds. Nothing more is sent. */
export class TreeUnconfirmed extends WorkerError {
  override name = "TreeUnconfirmed";
  override mayHaveRun = false;
}

/** An operation whose answer was needed did not end `ok`. */
export class OperationFailed<R extends Result | CallResult = Result | CallResult> extends Error {
  override name = "OperationFailed";
  readonly #result: R;

  constructor(result: R, message = `${result.reason}: ${result.message}`) {
    super(inert(message));
    this.#result = result;
  }

  /** It is verified. A logger that prints the error omits it. */
  get result(): R {
    return this.#result;
  }
}

/** A call whose answer was needed did not end `ok`. */
export class CallFailed extends OperationFailed<CallResult> {
  override name = "CallFailed";
}

/** The session is over, so the call has no answer. `result` is the session's, and says why. */
export class SessionEnded extends OperationFailed<Result> {
  override name = "SessionEnded";

  constructor(result: Result) {
    super(result, `the session has ended (${result.reason ? `${result.reason}: ${result.message}` : "it was closed"})`);
  }
}

/** A process warning: a run's first dispatch was sent again, and another worker of the fleet may have run it too. */
export class MayHaveRunTwice extends Error {
  override name = "MayHaveRunTwice";
  declare readonly result: Result;

  constructor(result: Result) {
    super(
      `${result.orgId}/${result.runId}/${result.opId} may have run twice: it was sent again after an attempt with no result, ` +
        "and no storeId tied it to one worker. To rule that out, begin each run with a file operation, such as run.list().",
    );
    Object.defineProperty(this, "result", { value: result });
  }
}

/** `onLedgerRow` threw `cause`. Nothing was sent, unless this has the `result` or the `call` that it did not take. */
export class LedgerError extends Error {
  override name = "LedgerError";
  declare readonly result?: Result;
  declare readonly call?: CallResult;

  constructor(cause: unknown, ran: { result?: Result; call?: CallResult } = {}) {
    super(`onLedgerRow failed, ${ran.result || ran.call ? "and its row is still pending" : "so nothing was sent"}`, { cause });
    for (const [name, value] of Object.entries(ran)) Object.defineProperty(this, name, { value });
  }
}

export const refuse = (field: string, message: string, source?: string) => new InputError([{ field, message }], source);

export const rejected = (code: string, field: string) => new EvidenceRejected([{ code, field }]);

export const tooLong = (maxBytes: number) =>
  new WorkerError(`The worker's answer is longer than the limit of ${maxBytes} bytes.`);

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

/** A misspelt option must not turn a check or a limit off. */
export function requireKnown(options: object, ...names: string[]): void {
  for (const [name, value] of Object.entries(options)) {
    if (value !== undefined && !names.includes(name)) throw refuse(name, `unknown option; use one of: ${names.join(", ")}`);
  }
}
