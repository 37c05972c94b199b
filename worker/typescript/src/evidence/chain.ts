// Decides whether a session's calls may be believed: each receipt, their order, and the result that ends them.

import { canonical, digest, open, seal } from "./receipt.js";
import { statusOf } from "./rules.js";
import { callResultSchema } from "./schemas.js";
import { hasShape, type Json, type Violation } from "./shape.js";
import type { CallAnswer, CallRequest, Dispatch, Policy, Result } from "./types.js";
import { brokenRules, EvidenceRejected } from "./verify.js";

// It differs from a result's, so neither signature can stand for the other.
const CALL_PAYLOAD_TYPE = "application/vnd.humanwork.sandbox-call-receipt.v1+json";
const IDS = ["orgId", "runId", "opId"] as const;
const SAME_AS_IN_THE_CALL = [...IDS, "callNumber", "previous", "call"] as const;

type Check = [code: string, field: string, holds: boolean];

/** What the receipt of an answer signs. Its digest is the next call's `previous`. */
function statement({ receipt: _, ...answer }: CallAnswer, nonce: string): Buffer {
  const sealed = (fields: Json, ...names: string[]) => ({
    ...fields,
    ...Object.fromEntries(names.map((name) => [name, seal(name, fields[name], nonce)])),
  });
  const opening = answer.opening && sealed(answer.opening, "inputHash", "treeHashBefore");
  return Buffer.from(canonical({ ...sealed(answer, "message", "output"), opening }));
}

/** The calls of one session that have been verified so far. */
export class Chain {
  readonly dispatchHash: string;
  /** The `previous` of the next call. */
  #head: string;
  #length = 0;

  constructor(
    readonly dispatch: Dispatch,
    readonly policy: Policy,
  ) {
    this.#head = this.dispatchHash = digest(canonical(dispatch));
  }

  /** The fields that make a call the next of this session. */
  nextFields() {
    const { orgId, runId, opId, specialistId } = this.dispatch;
    return { schemaVersion: 2, orgId, runId, opId, specialistId, callNumber: this.#length + 1, previous: this.#head };
  }

  /** Adds the answer, if it is what a trusted host signed for `call` as the next of this chain. */
  append(answer: Json, call: CallRequest): CallAnswer {
    if (!hasShape(answer, callResultSchema)) throw new EvidenceRejected([{ code: "field_invalid", field: "" }]);
    const signed = open(answer.receipt, this.policy.trustedKeys ?? [], CALL_PAYLOAD_TYPE);
    if (typeof signed === "string") throw new EvidenceRejected([{ code: signed, field: "receipt" }]);
    const failed = this.#checks(answer, call, signed).filter(([, , holds]) => !holds);
    const found = [...failed.map(([code, field]) => ({ code, field })), ...this.#openingViolations(answer)];
    if (found.length) throw new EvidenceRejected(found);
    this.#head = digest(signed);
    this.#length += 1;
    return answer;
  }

  /** A verified result must name the end of this chain. `unanswered` is the hash of a call whose answer has not come. */
  requireEnd({ session: end, status }: Result, unanswered?: string): void {
    let isNamed: boolean;
    // A result such as `interrupted` knows of no sandbox. The verifier lets no success be like that.
    if (!end) isNamed = status !== "ok";
    else if (end.callCount === this.#length + 1) isNamed = end.lastCallHash === unanswered;
    else isNamed = end.callCount === this.#length && (end.lastReceiptHash ?? this.dispatchHash) === this.#head;
    if (!isNamed) throw new EvidenceRejected([{ code: "chain_broken", field: "session" }]);
  }

  #checks(answer: CallAnswer, call: CallRequest, signed: Buffer): Check[] {
    const ok = answer.status === "ok";
    const idleMs = answer.opening?.idleMs ?? 0;
    return [
      ["call_mismatch", "callHash",
        answer.callHash === digest(canonical(call)) && SAME_AS_IN_THE_CALL.every((name) => answer[name] === call[name])],
      ["session_mismatch", "dispatchHash",
        answer.dispatchHash === this.dispatchHash && IDS.every((name) => answer[name] === this.dispatch[name])],
      ["chain_broken", "callNumber", answer.callNumber === this.#length + 1],
      ["chain_broken", "previous", answer.previous === this.#head],
      ["outcome_inconsistent", "status", answer.status === statusOf(answer.reason) && ok !== Boolean(answer.message)],
      ["outcome_inconsistent", "status", !ok || !(answer.exitCode || answer.signal || answer.stateLost)],
      ["limit_looser", "timeoutMs", answer.timeoutMs <= (call.timeoutMs ?? Infinity)],
      ["session_not_allowed", "", this.policy.allowSessions === true],
      ["mode_mismatch", "mode", answer.mode === (this.policy.mode ?? "production")],
      ["evidence_missing", "opening", (answer.opening !== null) === (answer.callNumber === 1)],
      ["limit_looser", "opening.idleMs", idleMs <= Number(this.dispatch.args.idleMs ?? Infinity)],
      ["receipt_mismatch", "receipt", signed.equals(statement(answer, call.nonce ?? ""))],
    ];
  }

  /** An opening is held to every rule that a result's fields of the same names are. */
  #openingViolations({ opening, callNumber }: CallAnswer): Violation[] {
    if (!opening || callNumber !== 1) return [];
    const applies = (field: string) => Object.hasOwn(opening, field.split(".")[0]);
    const found = brokenRules({ ...opening, status: "ok", payload: null }, new Set(), this.dispatch, this.policy, applies);
    return found.map(({ code, field }) => ({ code, field: `opening.${field}` }));
  }
}
