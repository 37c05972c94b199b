// The verifier. Its codes and fields are those of docs/evidence.md.

import { asSigned, canonical, open } from "./receipt.js";
import { rules } from "./rules.js";
import { policySchema } from "./schemas.js";
import { isObject, type Json, shapeFaults, type Violation } from "./shape.js";
import { quoted } from "./text.js";
import type { Dispatch, Policy, Result } from "./types.js";
import { NEW_FIELDS, schemaOf } from "./versions.js";

const UNREADABLE = Symbol("a field that has been reported already");
const LISTED = 100;
const SCHEMAS = { 1: schemaOf(1), 2: schemaOf(2) };

// A hostile worker chooses the names of unknown fields, so they are quoted.
const describe = (found: Violation[]) => found.map(({ code, field }) => `${code} ${quoted(field, 200)}`).join(", ");

const ADVICE = new Map([
  ["receipt_untrusted", "Add the line that `hw-supervisor key` prints on the sandbox host to trustedKeys."],
  ["file_replaced", "The file has another hash than was expected. If others write to this run, pass shared: true."],
  ["live_output_mismatch", "Discard the output that was shown."],
]);

/** The result must be treated as unsandboxed. It is not attached, so that its output cannot be used by mistake. */
export class EvidenceRejected extends Error {
  override name = "EvidenceRejected";

  constructor(readonly violations: Violation[]) {
    const advice = [...new Set(violations.flatMap(({ code }) => ADVICE.get(code) ?? []))];
    super([`the evidence was rejected: ${describe(violations.slice(0, 20))}`, ...advice].join(". "));
  }
}

/** A misspelt key must not turn a check off. */
export function checkPolicy(policy: Json): Policy {
  const faults = [...shapeFaults(policy, policySchema)];
  if (faults.length) throw new Error(`the policy is not valid: ${describe(faults)}`);
  return policy;
}

/** The result, if its evidence holds. That does not make it a success: look at its `status`. */
export function verify(result: Json, dispatch: Dispatch, policy: Policy): Result {
  const found = violations(result, dispatch, policy);
  if (found.length) throw new EvidenceRejected(found);
  return result;
}

/** Holds the sound fields of a result, or those that `applies` chooses, to the rules. */
export function brokenRules(
  result: Json,
  faulty: Set<string>,
  dispatch: Dispatch,
  policy: Policy,
  applies = (_field: string) => true,
): Violation[] {
  function read(field: string): Json {
    const steps = field.split(".");
    if (steps.some((_, n) => faulty.has(steps.slice(0, n + 1).join(".")))) throw UNREADABLE;
    // A field that the result's version lacks reads as null.
    if (NEW_FIELDS.includes(steps[0]) && !Object.hasOwn(result, steps[0])) return null;
    return steps.reduce((value, step) => (value === null ? null : value[step]), result);
  }
  const found: Violation[] = [];
  for (const [code, field, holds] of rules(result, read, dispatch, policy)) {
    try {
      if (applies(field) && !holds(read(field))) found.push({ code, field });
    } catch (error) {
      if (error !== UNREADABLE) throw error;
    }
  }
  return found;
}

export function violations(result: Json, dispatch: Dispatch, policy: Policy): Violation[] {
  // The dispatch decides the version, so that a result cannot choose the rules that it is held to.
  const schema = SCHEMAS[dispatch.schemaVersion === 2 ? 2 : 1];
  const found: Violation[] = [];
  for (const fault of shapeFaults(result, schema)) if (found.push(fault) === LISTED) return found;
  if (!isObject(result)) return found;
  const faulty = new Set(found.map(({ field }) => field));
  found.push(...brokenRules(result, faulty, dispatch, checkPolicy(policy)));

  const unsound = new Set([...faulty].map((field) => field.split(".")[0]));
  if (unsound.has("receipt")) return found;
  const payload = open(result.receipt, policy.trustedKeys ?? []);
  if (typeof payload === "string") return [...found, { code: payload, field: "receipt" }];
  const sound: string[] = schema.required.filter((name: string) => name !== "receipt" && !unsound.has(name));
  const ours = Object.fromEntries(sound.map((name) => [name, asSigned(name, result[name], dispatch.nonce ?? "")]));
  if (payload.equals(Buffer.from(canonical(ours)))) return found;
  const theirs = JSON.parse(payload.toString());
  const changed = sound.filter((name) => canonical(ours[name]) !== canonical(theirs[name]));
  const fields = changed.length || faulty.size ? changed : ["receipt"];
  return [...found, ...fields.map((field) => ({ code: "receipt_mismatch", field }))];
}
