// node dist/run.js POLICY.json PROGRAM [ARGUMENT...]: runs a program, and prints its verified outcome as JSON.

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { dispatch } from "./client";
import { inert } from "./text";

async function main([policyFile, ...argv]: string[]): Promise<number> {
  const { SANDBOX_WORKER_URL: url, SANDBOX_WORKER_TOKEN: token } = process.env;
  if (!url || !token || argv.length === 0) {
    throw new Error("set SANDBOX_WORKER_URL and SANDBOX_WORKER_TOKEN, and give a policy file and a program");
  }
  // TextDecoder drops a byte-order mark.
  const policy = JSON.parse(new TextDecoder().decode(readFileSync(policyFile)));
  const { status, reason, message, stdout, stderr } = await dispatch(url, token, policy, {
    schemaVersion: 2,
    orgId: "example",
    runId: randomUUID(),
    opId: "op-1",
    op: "exec_argv",
    args: { argv },
    network: "off",
    limits: { timeoutMs: 30_000 },
  });
  console.log(inert(JSON.stringify({ status, reason, message, stdout, stderr })));
  return status === "ok" ? 0 : 1;
}

main(process.argv.slice(2)).then(
  (status) => (process.exitCode = status),
  (error: Error) => {
    console.error(inert(error.cause ? `${error.message}: ${error.cause}` : error.message));
    process.exitCode = 2;
  },
);
