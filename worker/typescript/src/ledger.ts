// The redacted rows that the API is handed, with the columns of docs/ledger.md. Pure.

import { outputBytes } from "./call-result.js";
import { type InputError, WorkerError } from "./errors.js";
import { cancelSchema, resultSchema } from "./evidence/schemas.js";
import { hasShape, type Json, type Violation } from "./evidence/shape.js";
import type { CallAnswer, CallRequest, Dispatch, OperationIds, Result } from "./evidence/types.js";
import { EvidenceRejected } from "./evidence/verify.js";
import { randomHex, Refusal } from "./gate.js";
import * as metadata from "./payload-metadata.js";

export type Outcome = "pending" | "succeeded" | "blocked" | "failed" | "cancelled" | "unsandboxed";

const OUTCOMES = { ok: "succeeded", denied: "blocked", error: "failed", timeout: "failed", cancelled: "cancelled" } as const;
/** The columns that copy the field of the same name, which the receipt signs in the clear. */
const OF_A_CALL = ["status", "mode", "exitCode", "signal", "durationMs", "receipt"] as const;
const OF_A_RESULT = [
  ...OF_A_CALL, "sandboxBackend", "supervisorVersion", "operationManifestHash", "sandboxProfileHash",
  "seccompProfileHash", "requestedNetwork", "effectiveNetwork", "limits", "cleanup", "denials", "finishedAt", "sequence",
] as const;
const VIOLATIONS_KEPT = 100;

type Copied<T, K extends keyof T> = { [Name in K]-?: Exclude<T[Name], undefined> | null };

interface Row extends OperationIds {
  /** For a call, that of its session. For a request that the gate refused, `refused:` and a random number. */
  dispatchHash: string;
  outcome: Outcome;
  reason: string | null;
  settledAt: string | null;
  violations: Violation[] | null;
  stdoutBytes: number | null;
  stderrBytes: number | null;
  payloadMetadata: { request: metadata.Metadata; result: metadata.Metadata | null };
}

export interface OperationRow extends Row, Copied<Result, (typeof OF_A_RESULT)[number]> {
  kind: "operation";
  op: string;
  runtime: string | null;
  specialistId: string | null;
  worker: string;
  dispatchedAt: string;
  /** It was sent again after an attempt that was not plainly refused. */
  mayHaveRunBefore: boolean;
  outputCount: number | null;
  cleanupState: "complete" | "retrying" | null;
  cleanupRetrySeconds: number | null;
}

export interface CallRow extends Row, Copied<CallAnswer, (typeof OF_A_CALL)[number]> {
  kind: "call";
  callNumber: number;
  call: string;
  callHash: string;
  sentAt: string;
}

export type LedgerRow = OperationRow | CallRow;

/** Is given a `pending` row before anything is sent, and the row again with its outcome. What it returns is awaited. */
export type OnLedgerRow = (row: LedgerRow) => unknown;

const now = () => new Date().toISOString();
const copied = (names: readonly string[], from: Json = {}): Json =>
  Object.fromEntries(names.map((name) => [name, from[name] ?? null]));

function pendingColumns(args: Json) {
  const blank = copied(["reason", "settledAt", "violations", "stdoutBytes", "stderrBytes"]);
  return { ...blank, outcome: "pending", payloadMetadata: { request: metadata.measure(args), result: null } };
}

export function pendingRow(dispatch: Dispatch, dispatchHash: string, worker: string): OperationRow {
  return {
    kind: "operation",
    ...copied(["orgId", "runId", "opId", "op", "runtime", "specialistId"], dispatch),
    ...{ dispatchHash, worker, dispatchedAt: now(), mayHaveRunBefore: false },
    ...pendingColumns(dispatch.args),
    ...copied([...OF_A_RESULT, "outputCount", "cleanupState", "cleanupRetrySeconds"]),
  };
}

export function pendingCallRow(call: CallRequest, callHash: string, dispatchHash: string): CallRow {
  return {
    kind: "call",
    ...copied(["orgId", "runId", "opId", "callNumber", "call"], call),
    ...{ dispatchHash, callHash, sentAt: now() },
    ...pendingColumns(call.args),
    ...copied(OF_A_CALL),
  };
}

/** Of a refused request's text, the row keeps only well-formed ids. */
export function refusalRow(request: Json, error: InputError, worker: string): OperationRow {
  const id = (name: string) => (hasShape(request?.[name], cancelSchema.properties.orgId) ? request[name] : null);
  const ids = Object.fromEntries(["orgId", "runId", "opId", "op"].map((name) => [name, id(name) ?? ""]));
  const named: Json = { ...ids, runtime: id("runtime"), specialistId: id("specialistId") };
  return {
    ...pendingRow(named, `refused:${randomHex(16)}`, worker),
    outcome: "blocked",
    reason: error instanceof Refusal ? error.reason : "gate_invalid",
    settledAt: now(),
    payloadMetadata: { request: metadata.ofRefusal(request?.args, error.faults), result: null },
  };
}

function answeredColumns(row: Row, answer: Result | CallAnswer, result: metadata.Metadata) {
  const { stdout, stderr } = outputBytes(answer);
  return {
    ...{ outcome: OUTCOMES[answer.status], reason: answer.reason, settledAt: now() },
    ...{ stdoutBytes: stdout.length, stderrBytes: stderr.length },
    payloadMetadata: { ...row.payloadMetadata, result },
  };
}

export function withResult(row: OperationRow, result: Result): OperationRow {
  return {
    ...row,
    ...answeredColumns(row, result, metadata.ofResult(result)),
    ...copied(OF_A_RESULT, result),
    outputCount: result.outputs.length,
    // The verifier accepts an incomplete cleanup only while it is being retried.
    cleanupState: result.cleanupRetry ? "retrying" : "complete",
    cleanupRetrySeconds: result.cleanupRetry?.ttlSeconds ?? null,
  };
}

export function withAnswer(row: CallRow, answer: CallAnswer): CallRow {
  return { ...row, ...answeredColumns(row, answer, metadata.ofCallResult(answer)), ...copied(OF_A_CALL, answer) };
}

/** The row of a dispatch or a call that has no result to believe. */
export function withFailure<R extends LedgerRow>(row: R, error: unknown): R {
  const settled = { ...row, settledAt: now() };
  if (error instanceof EvidenceRejected) return { ...settled, outcome: "unsandboxed", violations: redacted(error) };
  if (!(error instanceof WorkerError)) return { ...settled, outcome: "cancelled", reason: "abandoned" };
  if (!error.problem) return { ...settled, outcome: "failed", reason: "no_answer" };
  const outcome = error.mayHaveRun || row.kind === "call" ? "failed" : "blocked";
  return { ...settled, outcome, reason: `http_${error.problem.status}` };
}

/** The codes and the known field names. All else in a rejected result is an attacker's text. */
function redacted({ violations }: EvidenceRejected): Violation[] {
  const lines = violations.map(({ code, field }) => {
    const [name] = field.split(".");
    return `${code} ${Object.hasOwn(resultSchema.properties, name) ? name : ""}`;
  });
  const kept = [...new Set(lines)].sort().slice(0, VIOLATIONS_KEPT);
  return kept.map((line) => line.split(" ")).map(([code, field]) => ({ code, field }));
}
