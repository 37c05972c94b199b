// What a client is told, and the environment variables and files that can tell it.

import { closeSync, openSync, readSync } from "node:fs";
import { parse as parseToml } from "smol-toml";
import { InputError, messageOf, refuse, requireKnown } from "./errors.js";
import { policySchema, shippedHashes } from "./evidence/schemas.js";
import type { Json } from "./evidence/shape.js";
import type { Policy } from "./evidence/types.js";
import { faultsOf } from "./faults.js";
import { decodeText, parseJson } from "./json.js";
import type { OnLedgerRow } from "./ledger.js";

export interface ClientOptions {
  /** A worker, or a load balancer in front of many. Without it, the SANDBOX_ variables supply whatever is not given. */
  url?: string;
  token?: string;
  /** A policy, or its file. The default trusts no key, so nothing is sent. */
  policy?: Policy | string;
  /** The file of a copy of the worker's manifest, from which the gate derives the executable allowlist. */
  manifest?: string;
  /** The certificates to trust for an https worker, in place of Node's. */
  caFile?: string;
  /** For how long to send a dispatch again after overload, a drain or a broken connection. */
  retrySeconds?: number;
  /** The most that a worker can make the client hold. */
  answerMaxBytes?: number;
  /** Is given each redacted row, and is awaited. Null says that no record is wanted. */
  onLedgerRow?: OnLedgerRow | null;
}

export type Settings = ClientOptions & Required<Pick<ClientOptions, "url" | "token" | "retrySeconds" | "answerMaxBytes">>;

const FILE_MAX_BYTES = 1 << 20;
const VARIABLES = {
  url: "SANDBOX_WORKER_URL",
  token: "SANDBOX_WORKER_TOKEN",
  policy: "SANDBOX_POLICY",
  manifest: "SANDBOX_MANIFEST",
  caFile: "SANDBOX_WORKER_CA_FILE",
} as const;
// A released build refuses a file that has `allowSessions`, and takes this spelling of it for a comment.
const HIDDEN_FROM_VERSION_1 = /^#v2 (?=allowSessions = )/gm;

export function settingsOf(options: ClientOptions): Settings {
  if (typeof options !== "object") throw refuse("options", "pass one object, as in new Client({ url, token, policy })");
  requireKnown(options, ...Object.keys(VARIABLES), "retrySeconds", "answerMaxBytes", "onLedgerRow");
  const given: Json = { ...options };
  if (options.url === undefined) {
    for (const [name, variable] of Object.entries(VARIABLES)) given[name] ??= process.env[variable] || undefined;
  }
  const { url, token = "", retrySeconds = 60, answerMaxBytes = 256 << 20 } = given;
  if (!url) throw refuse(VARIABLES.url, "is not set; `hw-sandbox up` starts a worker and prints what to export");
  if (!(Number.isFinite(retrySeconds) && retrySeconds >= 0)) throw refuse("retrySeconds", "must be a number, at least 0");
  if (!(Number.isSafeInteger(answerMaxBytes) && answerMaxBytes > 0)) throw refuse("answerMaxBytes", "must be at least 1");
  if (process.env.SANDBOX_LEDGER && options.onLedgerRow === undefined) {
    const advice = "pass onLedgerRow to store the rows yourself, or onLedgerRow: null to keep none";
    throw refuse("SANDBOX_LEDGER", `is set, but this client writes to no database; ${advice}`);
  }
  return { ...given, url, token, retrySeconds, answerMaxBytes };
}

/** Gives the bytes of a small file to `parse`. Any failure is an InputError that names the file. */
export function readSettingsFile<T>(path: string, parse: (data: Buffer) => T): T {
  const data = Buffer.alloc(FILE_MAX_BYTES + 1);
  let size = 0;
  try {
    const fd = openSync(path, "r");
    try {
      for (let got; (got = readSync(fd, data, size, data.length - size, null)); ) size += got;
    } finally {
      closeSync(fd);
    }
  } catch (error) {
    throw refuse("", `cannot be read: ${messageOf(error)}`, path);
  }
  if (size > FILE_MAX_BYTES) throw refuse("", `is larger than the limit of ${FILE_MAX_BYTES} bytes`, path);
  try {
    return parse(data.subarray(0, size));
  } catch (error) {
    throw refuse("", messageOf(error), path);
  }
}

export function fromToml(text: string): Json {
  try {
    return parseToml(text);
  } catch (error) {
    throw new Error(`line ${(error as { line?: number }).line}: ${messageOf(error).split("\n")[0]}`);
  }
}

/** Checks a policy, or reads its JSON or TOML file. The ADR's and the amendment's hashes default to this release's. */
export function loadPolicy(given: Policy | string): Policy {
  const path = typeof given === "string" ? given : undefined;
  const policy = path === undefined ? JSON.parse(JSON.stringify(given)) : readSettingsFile(path, (data) => {
    const text = decodeText(data);
    const isJson = path.endsWith(".json") || text.trimStart().startsWith("{");
    return isJson ? parseJson(data) : fromToml(text.replace(HIDDEN_FROM_VERSION_1, ""));
  });
  const faults = faultsOf(policy, policySchema);
  if (faults.length) throw new InputError(faults, path ?? "policy");
  return { ...shippedHashes, ...policy };
}
