// The verifier as the package offers it. It also checks what was sent, and gives the policy its defaults.

import { Chain } from "./evidence/chain.js";
import { isObject, type Json, type Violation } from "./evidence/shape.js";
import type { Dispatch, Policy, Result } from "./evidence/types.js";
import { EvidenceRejected, violations as violationsOfResult } from "./evidence/verify.js";
import { callFaults, dispatchFaults } from "./gate.js";
import { loadPolicy } from "./settings.js";

/** What `verify` would reject the result for. The dispatch is exactly the one that was sent. */
export function violations(result: unknown, dispatch: Dispatch, policy: Policy): Violation[] {
  const checked = loadPolicy(policy);
  if (dispatchFaults(dispatch).length) return [{ code: "dispatch_invalid", field: "" }];
  return violationsOfResult(result, dispatch, checked);
}

/** The result, if its evidence holds. That does not make it a success: look at its `status`. */
export function verify(result: unknown, dispatch: Dispatch, policy: Policy): Result {
  const found = violations(result, dispatch, policy);
  if (found.length) throw new EvidenceRejected(found);
  return result as Result;
}

/** What a whole session would be rejected for. Each of `calls` is `{ call: what was sent, result: its answer }`. */
export function sessionViolations(result: unknown, dispatch: Dispatch, calls: unknown[], policy: Policy): Violation[] {
  const found = violations(result, dispatch, policy);
  if (found.length) return found;
  const chain = new Chain(dispatch, loadPolicy(policy));
  let place = "";
  try {
    for (const [index, each] of (calls as Json[]).entries()) {
      place = `calls.${index}`;
      if (!isObject(each)) return [{ code: "field_invalid", field: place }];
      if (callFaults(each.call).length) return [{ code: "call_invalid", field: place }];
      chain.append(each.result, each.call);
    }
    place = "";
    chain.requireEnd(result as Result);
    return [];
  } catch (error) {
    if (!(error instanceof EvidenceRejected)) throw error;
    return error.violations.map(({ code, field }) => ({ code, field: [place, field].filter(Boolean).join(".") }));
  }
}
