// The part of a worker's manifest that the client reads: which programs an operation may launch, and two limits.

import { posix } from "node:path";
import { InputError, refuse } from "./errors.js";
import type { Json } from "./evidence/shape.js";
import { quoted } from "./evidence/text.js";
import type { Dispatch, FolderLimits } from "./evidence/types.js";
import { faultsOf } from "./faults.js";
import { decodeText } from "./json.js";
import { fromToml, readSettingsFile } from "./settings.js";

export interface Manifest {
  defaultRuntime: string;
  limits: { workspaceOutputMaxBytes: number };
  folder?: FolderLimits;
  operations: Record<string, { handler: string; runtime?: string }>;
  runtimes: Record<string, { programs: string[]; path?: string[]; workspacePrograms?: boolean }>;
}

const [TEXT, INTEGER] = [{ type: "string" }, { type: "integer" }];
const TEXTS = { type: "array", items: TEXT };
const table = (required: object, optional = {}) => ({
  type: "object",
  properties: { ...required, ...optional },
  required: Object.keys(required),
  additionalProperties: true,
});
const named = (schema: object) => ({ type: "object", patternProperties: { "": schema } });
const SCHEMA = table(
  {
    manifestVersion: { type: "integer", minimum: 1, maximum: 1 },
    defaultRuntime: TEXT,
    limits: table({ workspaceOutputMaxBytes: INTEGER }),
    operations: named(table({ handler: TEXT }, { runtime: TEXT })),
    runtimes: named(table({ programs: TEXTS }, { path: TEXTS, workspacePrograms: { type: "boolean" } })),
  },
  { folder: table({ maxBytes: INTEGER, maxEntries: INTEGER }) },
);
const FOLDER = "/workspace/run";
const USUAL_PATH = ["/usr/local/bin", "/usr/bin", "/bin"];
const ALLOWLIST_MAX = 256;
const SHELLS = ["ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "pwsh", "rbash", "sh", "tcsh", "zsh"];

export const isShell = (program: string): boolean => SHELLS.includes(program.slice(program.lastIndexOf("/") + 1));

const isInFolder = (program: string) => program.startsWith(`${FOLDER}/`) && !isShell(program);

export function loadManifest(path: string): Manifest {
  const manifest = readSettingsFile(path, (data) => fromToml(decodeText(data)));
  const faults = faultsOf(manifest, SCHEMA);
  if (faults.length) throw new InputError(faults, path);
  return manifest;
}

function entryOf<T>(entries: Record<string, T>, name: string, field: string): T {
  if (Object.hasOwn(entries, name)) return entries[name];
  throw refuse(field, `the manifest has no ${quoted(name, 80)}; use one of: ${Object.keys(entries).join(", ")}`);
}

/** What the allowlist is asked about. In a lasting folder, a name with a slash may be relative to `cwd`. */
function programOf({ args, persistent }: Dispatch): string {
  const name = (args.argv as Json)?.[0];
  if (typeof name !== "string") throw refuse("args.argv", 'name a program, as in ["python3", "-c", "print(42)"]');
  const whole = posix.resolve(FOLDER, String(args.cwd ?? "."), name);
  return persistent && name.includes("/") && whole.startsWith(`${FOLDER}/`) ? whole : name;
}

/** The `executableAllowlist` to attach, or undefined for an operation that names no program. */
export function allowlistFor(dispatch: Dispatch, manifest: Manifest): string[] | undefined {
  const entry = entryOf(manifest.operations, dispatch.op, "op");
  const runtime = entryOf(manifest.runtimes, dispatch.runtime ?? entry.runtime ?? manifest.defaultRuntime, "runtime");
  if (entry.handler !== "exec_argv") return undefined;

  const places = (names: string[]) =>
    names.flatMap((name) => (name.includes("/") ? name : (runtime.path ?? USUAL_PATH).map((at) => `${at}/${name}`)));
  const narrowed = dispatch.executableAllowlist;
  const offersFolder = Boolean(dispatch.persistent && runtime.workspacePrograms);
  const offered = new Set([...places(runtime.programs), ...(offersFolder ? (narrowed ?? []).filter(isInFolder) : [])]);
  for (const name of narrowed ?? []) {
    if (places([name]).some((place) => offered.has(place))) continue;
    throw refuse("executableAllowlist", `it can only narrow the manifest's list, which lacks ${quoted(name, 80)}`);
  }

  const program = programOf(dispatch);
  const programs = [...(narrowed ?? runtime.programs)];
  const allowed = new Set(places(programs).filter((place) => offered.has(place)));
  if (offersFolder && !narrowed && isInFolder(program)) programs.push(program);
  else if (!places([program]).some((place) => allowed.has(place))) {
    const advice = programs.length ? `use one of: ${programs.join(", ")}` : "the list is empty";
    throw refuse("args.argv", `${quoted(program, 80)} is not on the executable allowlist; ${advice}`);
  }
  // A list too long for the wire is narrowed to the one name that this operation launches.
  return programs.length <= ALLOWLIST_MAX ? programs : [program];
}
