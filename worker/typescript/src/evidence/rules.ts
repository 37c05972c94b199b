// What the fields of a result must say. Each rule is a code, a field, and a test that its value must pass.

import { canonical, digest, fromBase64 } from "./receipt.js";
import type { Json } from "./shape.js";
import type { Dispatch, Policy } from "./types.js";

type Rule = [code: string, field: string, holds: (value: Json) => boolean];

const BACKENDS = {
  development: "linux-bwrap-supervisor-dev",
  qualification: "linux-bwrap-supervisor-qualification",
  production: "linux-bwrap-supervisor",
};
const DENIALS = [
  "host_not_ready", "unknown_operation", "handler_missing", "invalid_args", "unknown_runtime", "network_not_allowed",
  "proxy_only_unavailable", "limit_above_ceiling", "allowlist_widened", "executable_not_allowed", "run_store_lost",
  "specialist_mismatch", "run_store_damaged", "env_not_allowed", "tree_changed", "folder_in_session",
  "credential_not_allowed",
];
const BEFORE_LAUNCH = [
  ...DENIALS, "cancelled", "host_disk_full", "internal_error", "interrupted", "landlock_failed", "launch_failed",
  "result_expired", "run_store_full", "sandbox_died", "seccomp_failed", "host_out_of_memory",
  "folder_file_too_large", "folder_full", "folder_too_deep", "folder_unreadable", "image_changed",
];
const NO_RUNTIME = [
  "artifact_download", "artifact_list", "artifact_read", "artifact_upload", "artifact_write", "folder_move",
  "folder_remove", "run_close",
];
const SEEN_AT_THE_GATE = ["sandboxProfileHash", "seccompProfileHash", "effectiveNetwork", "hostUid", "limits"];
const OBSERVED = [...SEEN_AT_THE_GATE, "bwrapVersion", "bwrapPath", "bwrapHash", "supervisorVersion"];
const RELEASED = ["processTreeReaped", "cgroupRemoved", "workspaceTornDown", "quotaReleased"];
const OF_A_FOLDER = ["treeHashBefore", "treeHashAfter", "changes", "changesOmitted", "folderLimits"];
const SILENCE = {
  exitCode: null, signal: null, stdout: "", stderr: "", stdoutBase64: null, stderrBase64: null, payload: null,
  outputs: [], skippedOutputs: [],
};

export function statusOf(reason: string | null): string {
  if (reason === null) return "ok";
  if (reason === "session_idle") return "timeout";
  return DENIALS.includes(reason) ? "denied" : ["timeout", "cancelled"].includes(reason) ? reason : "error";
}

function weight(limit: number | string): number {
  return typeof limit === "number" ? limit : limit.split(" ").map(Number).reduce((quota, period) => quota / period);
}

/** `read` gives a field by its dotted path, and throws if that field is missing or mistyped. */
export function rules(result: Json, read: (field: string) => Json, dispatch: Dispatch, policy: Policy): Rule[] {
  const mode = policy.mode ?? "production";
  const ok = result.status === "ok";
  const launched =
    ok || !BEFORE_LAUNCH.includes(result.reason) || SEEN_AT_THE_GATE.some((name) => result[name] != null);
  const proxied = () => read("effectiveNetwork") === "proxy-only";
  // The closing of a run looks at none of its files. It alone answers with a `fileCount`.
  const needsTree = () => ok && dispatch.persistent === true && !Object.hasOwn(read("payload") ?? {}, "fileCount");
  const inVersion2 = () => read("schemaVersion") === 2 && dispatch.schemaVersion === 2;
  const each = (code: string, fields: string[], holds: (value: Json, field: string) => boolean) =>
    fields.map((field): Rule => [code, field, (value) => holds(value, field)]);

  function sessionEnd(session: Json): boolean {
    if (session === null) return !(ok && dispatch.op === "session" && dispatch.schemaVersion > 1);
    const hashes = [read("session.lastCallHash"), read("session.lastReceiptHash")];
    const count = read("session.callCount");
    return launched && (count > 0 ? hashes.every(Boolean) : count === 0 && !hashes.some(Boolean) && !ok);
  }

  function exitCode(code: number | null): boolean {
    if (read("status") === "ok") {
      const answered = read("payload") !== null && !["exec_argv", "browser_action"].includes(dispatch.op);
      return code === 0 || (code === null && answered);
    }
    if (read("reason") === "exit_nonzero") return code !== null && code >= 1 && code <= 255;
    return read("status") !== "denied" || code === null;
  }

  function signal(number: number | null): boolean {
    if (number === null) return read("reason") !== "signaled";
    return !["ok", "denied"].includes(read("status")) && read("exitCode") === null;
  }

  function stream(text: string, name: string): boolean {
    const exact = read(`${name}Base64`);
    const bytes = exact === null ? Buffer.from(text) : fromBase64(exact);
    return bytes !== undefined && bytes.length <= (read("limits.stdioMaxBytes") ?? Infinity);
  }

  function within(code: string, bounds?: object | null): Rule[] {
    const disk = (n: number, rates: Json) => Object.keys(rates).every((r) => read(`limits.ioMax.${n}.${r}`) <= rates[r]);
    const holds = (applied: Json, bound: Json) =>
      Array.isArray(applied) ? applied.every((_, n) => disk(n, bound)) : weight(applied) <= weight(bound);
    const set = Object.entries(bounds ?? {}).filter(([, bound]) => bound != null);
    return set.map(([name, bound]) => [code, `limits.${name}`, (applied) => applied === null || holds(applied, bound)]);
  }

  function lease(): boolean {
    const [cidr, host, sandbox, port] = ["cidr", "hostIp", "sandboxIp", "port"].map((name) => read(`proxy.${name}`));
    const [, third, last] = (/^169\.254\.([1-9]\d\d)\.(0|[1-9]\d{0,2})\/30$/.exec(cidr) ?? []).map(Number);
    const inPool = third >= 128 && third <= 255 && last <= 252 && last % 4 === 0;
    const address = (offset: number) => `169.254.${third}.${last + offset}`;
    return inPool && host === address(1) && sandbox === address(2) && port >= 1 && port <= 65535;
  }

  function credentials(uses: Json): boolean {
    const asked = dispatch.credentials ?? [];
    if (asked.length === 0 || read("egress") === null) return uses === null;
    return uses !== null && uses.every((_: Json, n: number) => asked.includes(read(`credentials.${n}.name`)));
  }

  function landlock(): boolean {
    const names = ["available", "enabled", "rulesetApplied", "abi", "reason"];
    const [available, enabled, applied, abi, reason] = names.map((name) => read(`landlock.${name}`));
    if (!launched) return !enabled && !applied && reason !== null;
    const absent = !available && !enabled && !applied && abi === null && reason === "kernel_unsupported";
    return absent ? !policy.requireLandlock : available && enabled && applied && abi >= 1 && reason === null;
  }

  return [
    ["dispatch_mismatch", "dispatchHash", (hash) => hash === digest(canonical(dispatch))],
    ["version_too_old", "schemaVersion", (version) => version >= (policy.minSchemaVersion ?? 1)],
    ["mode_mismatch", "mode", (named) => named === mode],
    ["backend_mismatch", "sandboxBackend", (backend) => backend === BACKENDS[mode]],
    ["adr_mismatch", "adrHash", (hash) =>
      mode !== "production" ? hash === null : hash === null ? !launched : hash === policy.adrHash],
    ["amendment_mismatch", "amendmentHash", (hash) =>
      hash === null || (mode === "production" && hash === policy.amendmentHash)],
    ["not_enforced", "unenforced", (names) => mode === "development" || names.length === 0],
    ["manifest_overlay", "manifestOverlayHash", (hash) => mode !== "production" || hash === null],
    ...each("hash_not_pinned", Object.keys(policy.pins ?? {}), (hash, name) =>
      hash === null || ((policy.pins as Json)[name]?.includes(hash) ?? true)),
    ["hash_not_pinned", "runtimeHash", (image) =>
      image !== null || !policy.pins?.runtimeHash || !launched || NO_RUNTIME.includes(dispatch.op)],
    ...each("id_mismatch", ["orgId", "runId", "opId"], (id, name) => id === dispatch[name as keyof Dispatch]),
    ["id_mismatch", "storeId", (id) => !launched || !dispatch.storeId || id === null || id === dispatch.storeId],
    ["outcome_inconsistent", "status", (status) => status === statusOf(read("reason"))],
    ["outcome_inconsistent", "message", (message) => (read("status") === "ok" ? message === null : Boolean(message))],
    ["outcome_inconsistent", "exitCode", exitCode],
    ["outcome_inconsistent", "signal", signal],
    ...each("evidence_missing", OBSERVED, (value) => !launched || (value !== null && value !== "")),
    ["evidence_missing", "limits.ioMax", (disks) => disks?.length !== 0 || read("unenforced").includes("ioMax")],
    ...each("evidence_missing", ["finishedAt", "sequence"], (value) => value !== null || !inVersion2()),
    ["evidence_missing", "denials", (denials) => !ok || denials !== null || !inVersion2()],
    ["output_without_sandbox", "denials", (denials) => launched || !denials?.length],
    ...each("output_without_sandbox", Object.keys(SILENCE), (value, name) =>
      launched || canonical(value) === canonical(SILENCE[name as keyof typeof SILENCE])),
    ...each("output_invalid", ["stdout", "stderr"], stream),
    ["host_uid_root", "hostUid", (uid) => uid === null || uid >= 1],
    ...within("limit_looser", dispatch.limits),
    ...within("limit_above_policy", policy.ceilings),
    ...each("tree_inconsistent", OF_A_FOLDER, (value) => value === null || dispatch.persistent === true),
    ["tree_inconsistent", "skippedOutputs", (skipped) =>
      dispatch.persistent || skipped.every((_: Json, n: number) => read(`skippedOutputs.${n}.reason`) !== "not_lasting")],
    ["tree_mismatch", "treeHashBefore", (tree) =>
      tree === null ? !needsTree() : !launched || tree === (dispatch.expectTreeHash ?? tree)],
    ["tree_inconsistent", "treeHashAfter", (tree) => tree !== null || !needsTree()],
    ["tree_inconsistent", "changes", (changes) =>
      (read("treeHashBefore") === read("treeHashAfter")) === (changes?.length === 0) || changes === null],
    ...Object.entries(dispatch.folderLimits ?? {}).map(([name, bound]): Rule =>
      ["limit_looser", `folderLimits.${name}`, (applied) => applied === null || applied <= (bound ?? Infinity)]),
    ["session_not_allowed", "session", (session) => session === null || policy.allowSessions === true],
    ["session_inconsistent", "session", sessionEnd],
    ["network_mismatch", "requestedNetwork", (network) => network === (dispatch.network ?? network)],
    ["network_mismatch", "effectiveNetwork", (network) => network === null || network === read("requestedNetwork")],
    ["network_not_allowed", "effectiveNetwork", (name) => name === null || (policy.networks?.includes(name) ?? true)],
    ["proxy_inconsistent", "proxy", (proxy) => (proxied() ? proxy !== null && lease() : proxy === null)],
    ["proxy_inconsistent", "egress", (egress) => (proxied() ? !ok || egress !== null : egress === null)],
    ["proxy_inconsistent", "credentials", credentials],
    ["landlock_not_applied", "landlock", landlock],
    ...each("cleanup_incomplete", RELEASED.map((name) => `cleanup.${name}`), (released) =>
      released || (!ok && read("cleanupRetry") !== null)),
    ["cleanup_incomplete", "cleanupRetry", (retry) =>
      ok ? retry === null : retry !== null || read("reason") !== "cleanup_failed"],
  ];
}
