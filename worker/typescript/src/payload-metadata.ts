// The shape of a request or of its answer: sizes, counts and switches, under names from this file alone. Pure.

import type { Fault } from "./errors.js";
import { dispatchSchema } from "./evidence/schemas.js";
import { isObject, type Json } from "./evidence/shape.js";
import type { CallAnswer, Result } from "./evidence/types.js";
import { REFUSED_NAMES } from "./gate.js";

export type Metadata = Record<string, boolean | number | string[]>;

const COUNTED = ["argv", "env", "steps", "files"];
const ENCODED = new Map([["stdinBase64", "stdinBytes"], ["contentBase64", "contentBytes"]]);
/** These are kept as they are, if they are numbers or switches. */
const KEPT = [
  "sizeBytes", "offset", "length", "limit", "fileCount", "idleMs", "process", "signal",
  "eof", "more", "replace", "executable", "keepCookies", "close",
];
const REFUSED = REFUSED_NAMES.flatMap(([names]) => names);
const ARGS = [...COUNTED, "code", ...ENCODED.keys(), ...KEPT, ...REFUSED, "cwd", "path", "to", "sha256"];
/** The fields that a refusal may name. Any other name is the sender's own text. */
const FIELDS = new Set([...Object.keys(dispatchSchema.properties), ...REFUSED, ...ARGS.map((name) => `args.${name}`)]);

const decodedSize = (text: string) => Buffer.byteLength(text, "base64");

/** `fields` can be anything, since it may not have passed the gate. */
export function measure(fields: Json): Metadata {
  const found: Metadata = {};
  for (const [name, value] of Object.entries<Json>(isObject(fields) ? fields : {})) {
    const [isText, isCount] = [typeof value === "string", Number.isSafeInteger(value) && value >= 0];
    if (COUNTED.includes(name) && typeof value === "object" && value) found[`${name}Count`] = Object.keys(value).length;
    else if (name === "code" && isText) found.codeBytes = Buffer.byteLength(value);
    else if (ENCODED.has(name) && isText) found[ENCODED.get(name)!] = decodedSize(value);
    else if (KEPT.includes(name) && (isCount || typeof value === "boolean")) found[name] = value;
  }
  return found;
}

export function ofResult({ payload, stdoutTruncated, stderrTruncated, outputs, skippedOutputCount }: Result): Metadata {
  const outputBytes = outputs.reduce((sum, { sizeBytes }) => sum + sizeBytes, 0);
  return { ...measure(payload), stdoutTruncated, stderrTruncated, outputBytes, skippedOutputCount };
}

export function ofCallResult({ stdoutTruncated, stderrTruncated, output }: CallAnswer): Metadata {
  return { stdoutTruncated, stderrTruncated, answerBytes: decodedSize(output.answerBase64) };
}

export function ofRefusal(args: Json, faults: Fault[]): Metadata {
  const known = faults.flatMap(({ field }) => {
    const steps = field.split(".");
    return [steps.slice(0, 2).join("."), steps[0]].find((name) => FIELDS.has(name)) ?? [];
  });
  return { ...measure(args), refusedFields: [...new Set(known)].sort() };
}
