// Sends one operation to a worker, and returns its result only if the evidence holds.

import { randomUUID } from "node:crypto";
import { quoted } from "./text";
import type { Dispatch, Policy, Result } from "./types";
import { checkPolicy, verify } from "./verify";

export interface Bounds {
  /** Raise it with stdioMaxBytes, or for a run with very many outputs. */
  answerMaxBytes?: number;
  /** For all of it, the answer's last byte included, so that a worker cannot hold the caller by dripping. */
  deadlineMs?: number;
}

const ANSWER_MAX_BYTES = 32 << 20;
const DEFAULT_TIMEOUT_MS = 900_000;
// Beyond the operation's own timeout, for the queue, its launch and its export.
const PATIENCE_MS = 300_000;
const PROBLEM_SHOWN = 2000;

/** Stops reading as soon as it has more than `maxBytes`. */
async function readPast(response: Response, maxBytes: number): Promise<Buffer> {
  const parts: Uint8Array[] = [];
  let size = 0;
  for await (const part of response.body ?? []) {
    parts.push(part);
    if ((size += part.length) > maxBytes) break;
  }
  return Buffer.concat(parts);
}

function parse(answer: Buffer): unknown {
  try {
    return JSON.parse(answer.toString());
  } catch {
    // The parser's own message quotes the text.
    throw new Error("the worker's answer is not JSON");
  }
}

export async function dispatch(
  url: string,
  token: string,
  policy: Policy,
  operation: Dispatch,
  bounds: Bounds = {},
): Promise<Result> {
  checkPolicy(policy);
  // fetch would refuse such a token too, but quote it.
  if (!/^[!-~]+$/.test(token)) throw new Error("the token must have no space or line break");
  const timeoutMs = Number(operation.limits?.timeoutMs ?? DEFAULT_TIMEOUT_MS);
  const { answerMaxBytes = ANSWER_MAX_BYTES, deadlineMs = timeoutMs + PATIENCE_MS } = bounds;
  // The nonce ties the receipt to this request, and salts the digests of the output.
  const body = JSON.stringify({ ...operation, nonce: operation.nonce ?? randomUUID() });
  const response = await fetch(`${url}/v1/sandbox/ops`, {
    method: "POST",
    headers: {
      Authorization: `Bearer ${token}`,
      "Content-Type": "application/json",
      "X-Humanwork-Run": `${operation.orgId}/${operation.runId}`,
    },
    body,
    redirect: "error",
    signal: AbortSignal.timeout(deadlineMs),
  });
  if (response.status !== 200) {
    const problem = await readPast(response, PROBLEM_SHOWN);
    throw new Error(`the worker answered ${response.status}: ${quoted(problem.toString(), PROBLEM_SHOWN)}`);
  }
  const answer = await readPast(response, answerMaxBytes);
  if (answer.length > answerMaxBytes) throw new Error(`the worker's answer is longer than ${answerMaxBytes} bytes`);
  return verify(parse(answer), JSON.parse(body), policy);
}
