// The fields that this example uses. The published schemas have the rest.

export type Mode = "development" | "qualification" | "production";
export type Network = "off" | "proxy-only";

export interface Limits {
  timeoutMs?: number;
  stdioMaxBytes?: number;
  pidsMax?: number;
  memoryMaxBytes?: number;
  cpuMax?: string;
  ioMax?: { rbps: number; wbps: number; riops: number; wiops: number };
  workspaceMaxBytes?: number;
  workspaceOutputMaxBytes?: number;
  workspaceLogsMaxBytes?: number;
}

export interface Dispatch {
  /** The result has the same. A worker of the first release takes only 1. */
  schemaVersion: 1 | 2;
  orgId: string;
  runId: string;
  opId: string;
  op: string;
  args: Record<string, unknown>;
  runtime?: string;
  network?: Network;
  limits?: Limits;
  nonce?: string;
  storeId?: string;
  /** These three only in version 2. */
  persistent?: boolean;
  credentials?: string[];
  expectTreeHash?: string;
  folderLimits?: { maxBytes?: number; maxEntries?: number };
}

export interface Policy {
  policyVersion: 1;
  mode?: Mode;
  trustedKeys?: string[];
  /** There is no default here: without it, no production operation is accepted. */
  adrHash?: string;
  /** Nor here: without it, no result that names an amendment is accepted. */
  amendmentHash?: string;
  minSchemaVersion?: 1 | 2;
  pins?: Record<string, string[]>;
  ceilings?: Limits;
  networks?: Network[];
  requireLandlock?: boolean;
  /** This example verifies a session's result, and none of its calls. */
  allowSessions?: boolean;
}

export interface Result {
  schemaVersion: 1 | 2;
  status: "ok" | "error" | "denied" | "timeout" | "cancelled";
  reason: string | null;
  message: string | null;
  exitCode: number | null;
  stdout: string;
  stderr: string;
  payload: Record<string, unknown> | null;
  outputs: { path: string; sizeBytes: number; sha256: string }[];
  storeId: string | null;
  /** The rest only in version 2. */
  amendmentHash?: string | null;
  runtimeHash?: string | null;
  treeHashBefore?: string | null;
  treeHashAfter?: string | null;
  changes?: { path: string; kind: "added" | "modified" | "deleted" }[] | null;
}
