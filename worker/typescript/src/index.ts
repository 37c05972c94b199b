// Everything that the package offers. docs/typescript.md is its manual.

/// <reference types="node" preserve="true" />

export { type CallResult, type CellError, outputBytes } from "./call-result.js";
export { Client } from "./client.js";
export type { Abortable } from "./dispatcher.js";
export { CallFailed, type Fault, FileUnconfirmed, IdsTaken, InputError, LedgerError } from "./errors.js";
export { MayHaveRunTwice, OperationFailed, SessionEnded, TreeUnconfirmed, WorkerError } from "./errors.js";
export type { Violation } from "./evidence/shape.js";
export type { Change, Dispatch, Health, Opening, Output, Policy, Problem, Result } from "./evidence/types.js";
export type * as wire from "./evidence/types.js";
export { EvidenceRejected } from "./evidence/verify.js";
export type { Content, Destination, OnProgress } from "./files.js";
export type { CallRow, LedgerRow, OnLedgerRow, OperationRow, Outcome } from "./ledger.js";
export type { OnOutput, UnverifiedOutput } from "./live.js";
export type { BrowserStep, CallOptions, Fields, OperationOptions, ProgramOptions, Request } from "./options.js";
export type { RunOptions } from "./run-core.js";
export type { Run } from "./run.js";
export type { Process, Session, SessionOptions } from "./session.js";
export { type ClientOptions, loadPolicy } from "./settings.js";
export { sessionViolations, verify, violations } from "./verification.js";
