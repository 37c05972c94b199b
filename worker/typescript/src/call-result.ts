// A call's verified answer, with what came out of the sandbox decoded. The sandbox's own code can write the answer
// and the changes, so malformed ones read as none.

import { hasShape, isObject } from "./evidence/shape.js";
import type { CallAnswer, Change, Result } from "./evidence/types.js";
import { jsonOrUndefined } from "./json.js";

/** The exception that a `python` call raised. */
export interface CellError {
  name: string;
  value: string;
  traceback: string;
}

const TEXT = { type: "string" };
const record = (properties: object) => ({ type: "object", properties, required: Object.keys(properties) });
const CELL = record({
  results: { type: "array", items: { type: "object" } },
  resultsOmitted: { type: "integer" },
  error: { anyOf: [record({ name: TEXT, value: TEXT, traceback: TEXT }), { type: "null" }] },
});
const KINDS: Record<string, Change["kind"]> = { a: "added", m: "modified", d: "deleted" };

export const byPath = (a: { path: string }, b: { path: string }) => Buffer.compare(Buffer.from(a.path), Buffer.from(b.path));

export interface CallResult extends CallAnswer {}

/** It is not an operation's result: the sandbox is still there. JSON.stringify gives the answer as it was signed. */
export class CallResult {
  constructor(answer: CallAnswer) {
    Object.assign(this, answer);
  }

  get stdout(): string {
    return outputBytes(this).stdout.toString();
  }

  get stderr(): string {
    return outputBytes(this).stderr.toString();
  }

  /** The answer of the interpreter or the browser. That of `browse` has `steps`, `console` and `pageErrors`. */
  get payload(): Record<string, unknown> | null {
    const value = jsonOrUndefined(Buffer.from(this.output.answerBase64, "base64"));
    return isObject(value) ? value : null;
  }

  /** What a `python` call shows, as Jupyter MIME bundles. */
  get results(): Record<string, unknown>[] {
    return this.#cell()?.results ?? [];
  }

  get error(): CellError | null {
    return this.#cell()?.error ?? null;
  }

  /** Advice, and not evidence: the first files that have changed since the last call. Null if they are not known. */
  get changes(): Change[] | null {
    return this.#changes()?.listed ?? null;
  }

  get changesOmitted(): number | null {
    return this.#changes()?.omitted ?? null;
  }

  #cell(): { results: Record<string, unknown>[]; error: CellError | null } | undefined {
    const { payload } = this;
    return hasShape(payload, CELL) ? (payload as never) : undefined;
  }

  /** Records that each end in a NUL: a kind's letter and a path, and last `+` and how many more there are. */
  #changes(): { listed: Change[]; omitted: number } | undefined {
    const records = Buffer.from(this.output.changesBase64, "base64").toString().split("\0").slice(0, -1);
    const count = records.pop() ?? "";
    const listed = records.map((each) => ({ path: each.slice(1), kind: KINDS[each[0]] }));
    if (!/^\+\d+$/.test(count) || listed.some(({ kind }) => !kind)) return undefined;
    return { listed: listed.sort(byPath), omitted: Number(count) };
  }
}

/** The exact bytes that a program printed, also where they are not UTF-8. */
export function outputBytes(result: Result | CallAnswer): { stdout: Buffer; stderr: Buffer } {
  const of = (stream: "stdout" | "stderr") => {
    if ("output" in result) return Buffer.from(result.output[`${stream}Base64`], "base64");
    const exact = result[`${stream}Base64`];
    return exact === null ? Buffer.from(result[stream]) : Buffer.from(exact, "base64");
  };
  return { stdout: of("stdout"), stderr: of("stderr") };
}
