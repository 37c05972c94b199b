// The verifier. Its codes and fields are those of docs/evidence.md.

import policySchema from "./policy.schema.json";
import { asSigned, canonical, open } from "./receipt";
import { rules } from "./rules";
import { isObject, type Json, shapeFaults, type Violation } from "./shape";
import { quoted } from "./text";
import type { Dispatch, Policy, Result } from "./types";
import { NEW_FIELDS, schemaOf } from "./versions";

const UNREADABLE = Symbol("a field that has been reported already");
const LISTED = 100;
const SCHEMAS = { 1: schemaOf(1), 2: schemaOf(2) };

// A hostile worker chooses the names of unknown fields, so they are quoted.
const describe = (found: Violation[]) => found.map(({ code, field }) => `${code} ${quoted(field, 200)}`).join(", ");

export class EvidenceRejected extends Error {
  constructor(readonly violations: Violation[]) {
    super(`the evidence was rejected: ${describe(violations.slice(0, 20))}`);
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

export function violations(result: Json, dispatch: Dispatch, policy: Policy): Violation[] {
  // The dispatch decides the version, so that a result cannot choose the rules that it is held to.
  const schema = SCHEMAS[dispatch.schemaVersion === 2 ? 2 : 1];
  const found: Violation[] = [];
  for (const fault of shapeFaults(result, schema)) if (found.push(fault) === LISTED) return found;
  if (!isObject(result)) return found;
  const faulty = new Set(found.map(({ field }) => field));

  function read(field: string): Json {
    const steps = field.split(".");
    if (steps.some((_, n) => faulty.has(steps.slice(0, n + 1).join(".")))) throw UNREADABLE;
    // A field that the result's version lacks reads as null.
    if (NEW_FIELDS.includes(steps[0]) && !Object.hasOwn(result, steps[0])) return null;
    return steps.reduce((value, step) => (value === null ? null : value[step]), result);
  }
  for (const [code, field, holds] of rules(result, read, dispatch, checkPolicy(policy))) {
    try {
      if (!holds(read(field))) found.push({ code, field });
    } catch (error) {
      if (error !== UNREADABLE) throw error;
    }
  }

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
