// Generated from spec/hw_spec/schema by `npm run generate`. Do not edit.

export type Reason =
  | "host_not_ready"
  | "unknown_operation"
  | "handler_missing"
  | "invalid_args"
  | "unknown_runtime"
  | "network_not_allowed"
  | "proxy_only_unavailable"
  | "limit_above_ceiling"
  | "allowlist_widened"
  | "executable_not_allowed"
  | "run_store_lost"
  | "specialist_mismatch"
  | "exit_nonzero"
  | "signaled"
  | "executable_not_found"
  | "exec_failed"
  | "cwd_not_found"
  | "artifact_not_found"
  | "artifact_too_large"
  | "artifact_failed"
  | "browser_step_failed"
  | "timeout"
  | "cancelled"
  | "stdio_flood"
  | "memory_limit"
  | "pids_limit"
  | "workspace_limit"
  | "workspace_output_limit"
  | "workspace_logs_limit"
  | "workspace_too_many_files"
  | "workspace_too_deep"
  | "run_store_full"
  | "launch_failed"
  | "seccomp_failed"
  | "landlock_failed"
  | "sandbox_died"
  | "proxy_died"
  | "host_disk_full"
  | "cleanup_failed"
  | "internal_error"
  | "interrupted"
  | "result_expired"
  | "run_store_damaged"
  | "input_damaged"
  | "host_out_of_memory"
  | "env_not_allowed"
  | "tree_changed"
  | "folder_full"
  | "folder_file_too_large"
  | "folder_too_deep"
  | "folder_unreadable"
  | "archive_refused"
  | "folder_in_session"
  | "image_changed"
  | "credential_not_allowed"
  | "session_idle"
  | "python_error"
  | "state_lost"
  | "stdin_closed"
  | "session_ended";

/**
 * The result gives the size and the hash; the same dispatch then gets the content from the download route.
 */
export interface ArtifactDownload {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
}
/**
 * The files whose paths begin with `prefix` and sort after `after`, by their UTF-8 bytes.
 */
export interface ArtifactList {
  prefix?: string;
  after?: string | null;
  limit?: number;
}
export interface ArtifactRead {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  offset?: number;
  length?: number | null;
}
/**
 * The content is the body of a request to the upload route.
 */
export interface ArtifactUpload {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  sizeBytes: number;
  sha256: string;
}
export interface ArtifactWrite {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  contentBase64: string;
}
export interface BrowserAction {
  /**
   * @minItems 1
   * @maxItems 200
   */
  steps: (
    | Goto
    | Click
    | Fill
    | Press
    | WaitFor
    | ReadText
    | Evaluate
    | Screenshot
    | Pdf
    | Hover
    | Select
    | Upload
    | Outline
    | Console
  )[];
  keepCookies?: boolean;
  viewport?: Viewport;
}
export interface Goto {
  type: "goto";
  timeoutMs?: number;
  url: string;
  waitUntil?: "domcontentloaded" | "load" | "networkidle";
}
export interface Click {
  type: "click";
  timeoutMs?: number;
  frame?: string | string[] | null;
  selector: string;
}
export interface Fill {
  type: "fill";
  timeoutMs?: number;
  frame?: string | string[] | null;
  selector: string;
  value: string;
}
export interface Press {
  type: "press";
  timeoutMs?: number;
  frame?: string | string[] | null;
  key: string;
  selector?: string | null;
}
export interface WaitFor {
  type: "wait_for";
  timeoutMs?: number;
  frame?: string | string[] | null;
  selector: string;
  state?: "attached" | "detached" | "visible" | "hidden";
}
export interface ReadText {
  type: "read_text";
  timeoutMs?: number;
  frame?: string | string[] | null;
  selector?: string;
}
export interface Evaluate {
  type: "evaluate";
  timeoutMs?: number;
  frame?: string | string[] | null;
  expression: string;
}
export interface Screenshot {
  type: "screenshot";
  timeoutMs?: number;
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  fullPage?: boolean;
}
export interface Pdf {
  type: "pdf";
  timeoutMs?: number;
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
}
export interface Hover {
  type: "hover";
  timeoutMs?: number;
  frame?: string | string[] | null;
  selector: string;
}
export interface Select {
  type: "select";
  timeoutMs?: number;
  frame?: string | string[] | null;
  selector: string;
  value: string | string[];
}
export interface Upload {
  type: "upload";
  timeoutMs?: number;
  frame?: string | string[] | null;
  selector: string;
  /**
   * @maxItems 100
   */
  paths: string[];
}
/**
 * The page as a screen reader would have it: a line for each heading, link, control and text.
 */
export interface Outline {
  type: "outline";
  timeoutMs?: number;
  frame?: string | string[] | null;
}
/**
 * The console's messages and the page's uncaught errors, since they were last asked for.
 */
export interface Console {
  type: "console";
  timeoutMs?: number;
}
export interface Viewport {
  width?: number;
  height?: number;
}
export interface ExecArgv {
  /**
   * The first names a program. At most 131,071 bytes each, and 1 MiB together.
   *
   * @minItems 1
   * @maxItems 4096
   */
  argv: string[];
  stdinBase64?: string;
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  cwd?: string;
  env?: {
    /**
     * This interface was referenced by `undefined`'s JSON-Schema definition
     * via the `patternProperty` "^[A-Za-z_][A-Za-z0-9_]*$".
     */
    [k: string]: string;
  } | null;
}
/**
 * `cwd` may be relative to /workspace/run. An argv[0] with a slash may be relative to `cwd`.
 */
export interface FolderExecArgv {
  /**
   * The first names a program. At most 131,071 bytes each, and 1 MiB together.
   *
   * @minItems 1
   * @maxItems 4096
   */
  argv: string[];
  stdinBase64?: string;
  /**
   * A folder in /workspace/run. A relative one starts there.
   */
  cwd?: string;
  env?: {
    /**
     * This interface was referenced by `undefined`'s JSON-Schema definition
     * via the `patternProperty` "^[A-Za-z_][A-Za-z0-9_]*$".
     */
    [k: string]: string;
  } | null;
}
/**
 * Makes a tar of what is in `path`, or in the whole folder. It is fetched like an `artifact_download`.
 */
export interface FolderExport {
  path?: string | null;
}
/**
 * Unpacks a tar, which is the body of a request to the upload route, into `path` or at the top.
 */
export interface FolderImport {
  path?: string | null;
  sizeBytes: number;
  sha256: string;
  replace?: boolean;
}
/**
 * What a dispatch lets its lasting folder hold, where that is less than the manifest does.
 */
export interface FolderLimitOverrides {
  maxBytes?: number | null;
  maxEntries?: number | null;
}
/**
 * Gives `path` the name `to`. A file or an empty folder of that name is replaced.
 */
export interface FolderMove {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  to: string;
}
/**
 * Removes a file, a link, or a folder with all that is in it. The path `.` empties the lasting folder.
 */
export interface FolderRemove {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
}
/**
 * Without `executable`, a file that is replaced keeps its mode.
 */
export interface FolderUpload {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  sizeBytes: number;
  sha256: string;
  executable?: boolean | null;
}
/**
 * Without `executable`, a file that is replaced keeps its mode.
 */
export interface FolderWrite {
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  contentBase64: string;
  executable?: boolean | null;
}
/**
 * Read and write rates on the disk that holds the workspace.
 */
export interface IoRates {
  rbps: number;
  wbps: number;
  riops: number;
  wiops: number;
}
/**
 * The limits that a dispatch or a runtime sets. The rest keep their defaults.
 */
export interface LimitOverrides {
  timeoutMs?: number | null;
  stdioMaxBytes?: number | null;
  pidsMax?: number | null;
  memoryMaxBytes?: number | null;
  cpuMax?: string | null;
  ioMax?: IoRates | null;
  workspaceMaxBytes?: number | null;
  workspaceOutputMaxBytes?: number | null;
  workspaceLogsMaxBytes?: number | null;
}
/**
 * Opens a sandbox that takes calls until it is closed. `limits.timeoutMs` is its longest life.
 */
export interface OpenSession {
  idleMs?: number | null;
  python?: string;
  listChanges?: boolean;
}
/**
 * Deletes the run's files and kept results.
 */
export interface RunClose {}
export interface Dispatch {
  orgId: string;
  runId: string;
  opId: string;
  schemaVersion: number;
  op: string;
  persistent?: boolean | null;
  args: {
    [k: string]: unknown;
  };
  runtime?: string | null;
  network?: ("off" | "proxy-only") | null;
  limits?: LimitOverrides | null;
  specialistId?: string | null;
  executableAllowlist?: string[] | null;
  nonce?: string | null;
  storeId?: string | null;
  expectTreeHash?: string | null;
  folderLimits?: FolderLimitOverrides | null;
  credentials?: string[] | null;
}
/**
 * The limits that were in force. Those that the kernel holds are read back from it.
 */
export interface AppliedLimits {
  timeoutMs: number;
  stdioMaxBytes: number;
  pidsMax: number;
  memoryMaxBytes: number;
  /**
   * QUOTA PERIOD in microseconds. The quota is from 0.01 to 1024 times the period.
   */
  cpuMax: string;
  workspaceMaxBytes: number;
  workspaceOutputMaxBytes: number;
  workspaceLogsMaxBytes: number;
  ioMax: DeviceIoRates[];
}
export interface DeviceIoRates {
  rbps: number;
  wbps: number;
  riops: number;
  wiops: number;
  major: number;
  minor: number;
}
export interface Change {
  path: string;
  kind: "added" | "modified" | "deleted";
}
/**
 * Each flag comes from a check that the thing is gone. What was never held counts as released.
 */
export interface Cleanup {
  processTreeReaped: boolean;
  cgroupKilled: boolean;
  cgroupRemoved: boolean;
  workspaceTornDown: boolean;
  quotaReleased: boolean;
}
/**
 * A cleanup that failed, and that the supervisor goes on trying for `ttlSeconds`.
 */
export interface CleanupRetry {
  cause: string;
  ttlSeconds: number;
}
export interface CredentialUse {
  name: string;
  host: string;
  requests: number;
}
export interface Denial {
  syscall: string;
  count: number;
}
export interface EgressHost {
  host: string;
  port: number;
  reason:
    | (
        | "host_not_allowed"
        | "port_not_allowed"
        | "loopback_address"
        | "private_address"
        | "link_local_address"
        | "metadata_address"
        | "reserved_address"
        | "own_address"
        | "sni_mismatch"
        | "bad_client_hello"
        | "bad_host"
        | "bad_request"
        | "bad_response"
        | "header_too_large"
        | "too_many_connections"
        | "byte_limit"
        | "idle_timeout"
        | "name_not_found"
        | "connect_failed"
        | "unfinished"
        | "method_not_allowed"
        | "path_not_allowed"
        | "tls_required"
        | "host_mismatch"
        | "name_too_deep"
        | "bad_certificate"
        | "tls_failed"
        | "upstream_failed"
        | "upstream_refused"
        | "upstream_auth_failed"
      )
    | null;
  connections: number;
  bytesSent: number;
  bytesReceived: number;
}
export interface EgressReport {
  /**
   * @maxItems 100
   */
  allowed: EgressHost[];
  /**
   * @maxItems 100
   */
  refused: EgressHost[];
  unlistedConnections: number;
  bytesSent: number;
  bytesReceived: number;
}
export interface Envelope {
  payloadType: string;
  payload: string;
  /**
   * @minItems 1
   * @maxItems 1
   */
  signatures: Signature[];
}
export interface Signature {
  keyid: string;
  sig: string;
}
/**
 * What a lasting folder may hold. Each file, folder and link is an entry.
 */
export interface FolderLimits {
  maxBytes: number;
  maxEntries: number;
}
export interface Landlock {
  available: boolean;
  enabled: boolean;
  abi: number | null;
  rulesetApplied: boolean;
  reason: ("kernel_unsupported" | "apply_failed" | "not_launched") | null;
}
export interface Output {
  path: string;
  sizeBytes: number;
  sha256: string;
}
export interface ProxyEvidence {
  configHash: string;
  cidr: string;
  hostIp: string;
  sandboxIp: string;
  port: number;
}
/**
 * Where a session's chain of call receipts ends. Both hashes are null if it took no call.
 */
export interface SessionEnd {
  callCount: number;
  lastCallHash: string | null;
  lastReceiptHash: string | null;
}
export interface SkippedOutput {
  path: string;
  reason: "symlink" | "special_file" | "bad_name" | "name_conflict" | "not_lasting";
}
/**
 * Null where the mode cannot measure it.
 */
export interface Usage {
  cpuTimeUs: number | null;
  cpuThrottledUs: number | null;
  memoryPeakBytes: number | null;
  pidsPeak: number | null;
  ioReadBytes: number | null;
  ioWriteBytes: number | null;
}
/**
 * Evidence about a sandbox is null when the operation ended before there was one to observe.
 */
export interface Result {
  orgId: string;
  runId: string;
  opId: string;
  schemaVersion: number;
  mode: "development" | "qualification" | "production";
  status: "ok" | "error" | "denied" | "timeout" | "cancelled";
  reason: Reason | null;
  message: string | null;
  durationMs: number;
  exitCode: number | null;
  signal: number | null;
  stdout: string;
  stderr: string;
  stdoutBase64: string | null;
  stderrBase64: string | null;
  stdoutTruncated: boolean;
  stderrTruncated: boolean;
  payload: {
    [k: string]: unknown;
  } | null;
  outputs: Output[];
  skippedOutputs: SkippedOutput[];
  skippedOutputCount: number;
  storeId: string | null;
  inputHash: string | null;
  usage: Usage;
  sandboxBackend: string;
  supervisorVersion: string;
  supervisorBuildId: string;
  bwrapVersion: string | null;
  bwrapPath: string | null;
  bwrapHash: string | null;
  capabilityShellHash: string;
  operationManifestHash: string;
  manifestOverlayHash: string | null;
  sandboxProfileHash: string | null;
  seccompProfileHash: string | null;
  dispatchHash: string;
  requestedNetwork: "off" | "proxy-only";
  effectiveNetwork: ("off" | "proxy-only") | null;
  proxy: ProxyEvidence | null;
  egress: EgressReport | null;
  hostUid: number | null;
  limits: AppliedLimits | null;
  unenforced: string[];
  landlock: Landlock;
  cleanup: Cleanup;
  cleanupRetry: CleanupRetry | null;
  adrHash: string | null;
  amendmentHash?: string | null;
  treeHashBefore?: string | null;
  treeHashAfter?: string | null;
  changes?: Change[] | null;
  changesOmitted?: number | null;
  folderLimits?: FolderLimits | null;
  session?: SessionEnd | null;
  runtimeHash?: string | null;
  credentials?: CredentialUse[] | null;
  denials?: Denial[] | null;
  finishedAt?: string | null;
  sequence?: number | null;
  receipt: Envelope;
}
export interface ImportCall {
  stdinBase64: string;
  more?: boolean;
  path?: string | null;
  replace?: boolean;
}
export interface InputCall {
  process: number;
  stdinBase64?: string;
  close?: boolean;
}
export interface ListCall {
  prefix?: string;
}
export interface NoArgs {}
export interface ProcessCall {
  process: number;
}
/**
 * `cwd` is read as it would be in an `exec_argv` of the same run.
 */
export interface ProgramCall {
  /**
   * The first names a program. At most 131,071 bytes each, and 1 MiB together.
   *
   * @minItems 1
   * @maxItems 4096
   */
  argv: string[];
  stdinBase64?: string;
  cwd?: string | null;
  env?: {
    /**
     * This interface was referenced by `undefined`'s JSON-Schema definition
     * via the `patternProperty` "^[A-Za-z_][A-Za-z0-9_]*$".
     */
    [k: string]: string;
  } | null;
}
export interface PythonCall {
  code: string;
}
export interface SignalCall {
  process: number;
  signal: number;
}
export interface WriteCall {
  stdinBase64: string;
  more?: boolean;
  /**
   * At most 1024 bytes of UTF-8, and 255 in each part.
   */
  path: string;
  sizeBytes: number;
  executable?: boolean | null;
}
/**
 * One call. Its ids are those of the dispatch that opened the session.
 */
export interface CallRequest {
  orgId: string;
  runId: string;
  opId: string;
  schemaVersion: number;
  specialistId?: string | null;
  callNumber: number;
  previous: string;
  call:
    | "open"
    | "close"
    | "python"
    | "browse"
    | "exec"
    | "start"
    | "input"
    | "signal"
    | "output"
    | "wait"
    | "read"
    | "write"
    | "list"
    | "remove"
    | "move"
    | "export"
    | "import";
  args: {
    [k: string]: unknown;
  };
  timeoutMs?: number | null;
  nonce?: string | null;
}
/**
 * The bytes that came out of the sandbox during one call. The supervisor has not looked into them.
 */
export interface CallOutput {
  stdoutBase64: string;
  stderrBase64: string;
  answerBase64: string;
  changesBase64: string;
}
/**
 * How a session's sandbox is confined, as it was read at the gate. The fields mean what they do in a result.
 */
export interface Opening {
  instance: string;
  idleMs: number;
  storeId: string | null;
  inputHash: string | null;
  treeHashBefore: string | null;
  folderLimits: FolderLimits | null;
  sandboxBackend: string;
  supervisorVersion: string;
  supervisorBuildId: string;
  bwrapVersion: string;
  bwrapPath: string;
  bwrapHash: string;
  capabilityShellHash: string;
  operationManifestHash: string;
  manifestOverlayHash: string | null;
  sandboxProfileHash: string;
  seccompProfileHash: string;
  requestedNetwork: "off" | "proxy-only";
  effectiveNetwork: "off" | "proxy-only";
  proxy: ProxyEvidence | null;
  hostUid: number;
  limits: AppliedLimits;
  unenforced: string[];
  landlock: Landlock;
  adrHash: string | null;
  amendmentHash: string | null;
  runtimeHash: string | null;
}
/**
 * It is not an operation's result: the sandbox is still there, and nothing has been cleaned up.
 */
export interface CallAnswer {
  orgId: string;
  runId: string;
  opId: string;
  schemaVersion: number;
  mode: "development" | "qualification" | "production";
  dispatchHash: string;
  callNumber: number;
  previous: string;
  call: string;
  callHash: string;
  status: "ok" | "error" | "denied" | "timeout" | "cancelled";
  reason: Reason | null;
  message: string | null;
  durationMs: number;
  timeoutMs: number;
  exitCode: number | null;
  signal: number | null;
  running: boolean;
  stateLost: boolean;
  stdinBytes: number;
  stdoutTruncated: boolean;
  stderrTruncated: boolean;
  output: CallOutput;
  opening: Opening | null;
  receipt: Envelope;
}
/**
 * The values that each of these fields of a result may have. A field that is left out may have any.
 */
export interface Pins {
  supervisorBuildId?: string[] | null;
  bwrapHash?: string[] | null;
  capabilityShellHash?: string[] | null;
  operationManifestHash?: string[] | null;
  sandboxProfileHash?: string[] | null;
  seccompProfileHash?: string[] | null;
  runtimeHash?: string[] | null;
}
/**
 * Results of one mode, signed by one of these keys. With no key it accepts nothing.
 */
export interface Policy {
  policyVersion: number;
  mode?: "development" | "qualification" | "production";
  /**
   * @maxItems 4096
   */
  trustedKeys?: string[];
  adrHash?: string;
  amendmentHash?: string;
  minSchemaVersion?: number;
  pins?: Pins;
  ceilings?: LimitOverrides;
  networks?: ("off" | "proxy-only")[] | null;
  requireLandlock?: boolean;
  allowSessions?: boolean;
}
/**
 * `cutover` is GO only with every production primitive and the ADR-022 cosign.
 */
export interface Health {
  ready: boolean;
  mode: ("development" | "qualification" | "production") | null;
  cutover: "GO" | "NO_GO";
  blockers: string[];
  cleanupsPending: number;
  receiptKey: string | null;
}
export interface FieldProblem {
  field: string;
  message: string;
}
/**
 * An RFC 9457 problem.
 */
export interface Problem {
  type: string;
  title: string;
  status: number;
  detail: string;
  errors: FieldProblem[];
}
/**
 * Names one operation. It is also the body of a cancel request.
 */
export interface OperationIds {
  orgId: string;
  runId: string;
  opId: string;
}
/**
 * `cancelled` is false when no such operation was running.
 */
export interface CancelAnswer {
  cancelled: boolean;
  barred: boolean;
}
