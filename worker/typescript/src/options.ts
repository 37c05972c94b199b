// What a caller passes to a run or a session, and the arguments that are sent for it.

import type { Abortable, Watched } from "./dispatcher.js";
import { refuse } from "./errors.js";
import { isObject } from "./evidence/shape.js";
import type { BrowserAction, Dispatch } from "./evidence/types.js";
import { bytesOf, type OnProgress } from "./files.js";
import type { OnOutput } from "./live.js";

/** A dispatch whose version may be left to the client. */
export type Request = Omit<Dispatch, "schemaVersion"> & { schemaVersion?: number };
/** The fields of a dispatch that a run does not set itself, such as `runtime`, `network` and `limits`. */
export type Fields = Partial<Omit<Dispatch, "orgId" | "runId" | "op" | "args" | "persistent">>;
export type BrowserStep = BrowserAction["steps"][number];

export interface OperationOptions extends Fields, Watched {}

export interface CallOptions extends Abortable {
  /** By default, the manifest's `callTimeoutMs`. */
  timeoutMs?: number;
}

export interface ProgramOptions {
  stdin?: string | Uint8Array;
  cwd?: string;
  /** Values for the names in the runtime's `dispatchEnv`. */
  env?: Record<string, string>;
}

export interface Live {
  /** Is given the output as it comes, before it is verified. */
  onOutput?: OnOutput;
}

export interface Transfer {
  onProgress?: OnProgress;
}

export interface Pinned {
  /** The only hash that the file may have. */
  sha256?: string;
}

export type BrowseOptions = Omit<BrowserAction, "steps">;

export function programArgs(argv: readonly string[], { stdin = "", cwd, env }: ProgramOptions) {
  const hasEnv = !isObject(env) || Object.keys(env!).length > 0;
  return { argv, stdinBase64: bytesOf(stdin, "stdin").toString("base64"), cwd: cwd || undefined, env: hasEnv ? env : undefined };
}

/** What a file method's options mean for the call that takes its place in a session. Of the fields, only a timeout does. */
export function asCallOptions({ limits, ...rest }: OperationOptions & Transfer & Pinned): CallOptions & Transfer & Pinned {
  const { timeoutMs, ...otherLimits } = limits ?? {};
  const { signal, onProgress, sha256, ...others } = rest;
  const [name] = Object.entries({ ...others, ...otherLimits }).find(([, value]) => value !== undefined) ?? [];
  if (name) throw refuse(name, "cannot be set while a session holds the folder, since this is then a call; leave it out");
  return { timeoutMs: timeoutMs ?? undefined, signal, onProgress, sha256 };
}
