// The dispatch gate: only typed operations leave the API. Pure.

import { randomBytes } from "node:crypto";
import { type Fault, InputError, refuse } from "./errors.js";
import { callSchema, dispatchSchema } from "./evidence/schemas.js";
import { isObject, type Json } from "./evidence/shape.js";
import { quoted } from "./evidence/text.js";
import type { CallRequest, Dispatch } from "./evidence/types.js";
import { faultsOf } from "./faults.js";
import { allowlistFor, isShell, type Manifest } from "./manifest.js";

const EXAMPLE = '["python3", "-c", "print(42)"]';
const COMMAND_KEYS = ["argv", "cmd", "command", "script", "shell"];
const NO_ENVIRONMENT =
  "no environment is passed through; send values in argv, on stdin or as files, or have the operator add them to " +
  "the runtime's env. From schemaVersion 2, args.env takes the names in the runtime's dispatchEnv";
/** The names that people try and that are refused on purpose, each with its row's reason and what to do instead. */
export const REFUSED_NAMES: [names: string[], reason: string, message: string][] = [
  [COMMAND_KEYS.slice(1), "gate_raw_shell", `there is no raw shell; send args.argv, such as ${EXAMPLE}`],
  [["env", "environment", "envPassthrough"], "gate_environment", NO_ENVIRONMENT],
  [["timeout"], "gate_invalid", "put it in limits, in milliseconds, as in limits: { timeoutMs: 60000 }"],
];
const SHELL_SYNTAX = /[|&;<>()$`*?~\n\\]|^\s*\w+=/;
const QUOTED = /'[^']*'|"[^"$`\\]*"/g;
const WORD = /(?:'[^']*'|"[^"]*"|\S)+/g;
const LINE_SHOWN_MAX = 1000;
// The kernel's limit for one argument is 128 KiB with its NUL.
const [ARGUMENT_MAX_BYTES, ARGV_MAX_BYTES] = [128 * 1024 - 1, 1 << 20];
const [PATH_MAX_BYTES, NAME_MAX_BYTES] = [1024, 255];

/** A request that the gate has refused. `reason` is that of its row in the ledger. */
export class Refusal extends InputError {
  constructor(
    faults: Fault[],
    readonly reason: string,
  ) {
    super(faults);
  }
}

export const randomHex = (bytes: number): string => randomBytes(bytes).toString("hex");

/** Returns the dispatch to send: a copy with a nonce and, given the manifest, the allowlist that it derives. */
export function checkDispatch(request: Json, manifest?: Manifest): Dispatch {
  const dispatch = asJson(request);
  refuseCommandLines(dispatch);
  for (const holder of [dispatch, dispatch.limits, dispatch.folderLimits].filter(isObject)) {
    for (const name of Object.keys(holder)) if (holder[name] === null) delete holder[name];
  }
  dispatch.nonce ??= randomHex(16);
  requireNone(dispatchFaults(dispatch));
  try {
    const executableAllowlist = manifest && allowlistFor(dispatch, manifest);
    return executableAllowlist ? { ...dispatch, executableAllowlist } : dispatch;
  } catch (error) {
    throw error instanceof InputError ? new Refusal(error.faults, "gate_not_in_manifest") : error;
  }
}

/** The same for a session's call. */
export function checkCall(request: Json): CallRequest {
  const call = asJson(request);
  refuseCommandLines({ args: call.args });
  call.nonce = randomHex(16);
  requireNone(callFaults(call));
  return call;
}

/** How a dispatch differs from what the wire takes. */
export function dispatchFaults(dispatch: Json): Fault[] {
  const found = faultsOf(dispatch, dispatchSchema);
  if (found.length) return found;
  const isVersion1 = dispatch.schemaVersion === 1;
  const misplaced = (names: string[], message: string) =>
    names.filter((name) => dispatch[name] != null).map((field) => ({ field, message }));
  if (isVersion1) {
    found.push(...misplaced(["persistent", "credentials"], "needs schemaVersion 2; send that, or leave it to the client"));
  }
  if (!dispatch.persistent) {
    found.push(...misplaced(["expectTreeHash", "folderLimits"], "is for a run with a lasting folder; add persistent"));
  }
  // In version 1, `session` is a name that the operator may have given to anything.
  if (isVersion1 && dispatch.op === "session") return found;
  const choices = dispatchSchema[dispatch.persistent ? "then" : "else"].oneOf;
  return [...found, ...argsFaults(dispatch.args, dispatchSchema, choices, dispatch.op)];
}

export function callFaults(call: Json): Fault[] {
  const found = faultsOf(call, callSchema);
  if (found.length) return found;
  if ((call.call === "open") !== (call.callNumber === 1)) {
    return [{ field: "call", message: "the first call of a session is 'open', and no other is" }];
  }
  return argsFaults(call.args, callSchema, callSchema.oneOf, call.call);
}

function argsFaults(args: Json, root: Json, choices: Json[], name: string): Fault[] {
  // The arguments of an operation that an operator named are checked on admission.
  const schema = choices.find(({ title }) => title === name)?.properties.args;
  if (!schema) return [];
  const found = faultsOf(args, root, schema, ["args"]);
  return found.length ? found : [...sizeFaults(args)];
}

/** The limits in bytes, which a schema cannot state. */
function* sizeFaults(args: Json): Generator<Fault> {
  const sizes: number[] = (args.argv ?? []).map((word: string) => Buffer.byteLength(word));
  if (sizes[0] === 0) yield { field: "args.argv", message: "the first item must name a program" };
  if (Math.max(...sizes) > ARGUMENT_MAX_BYTES || sizes.reduce((sum, size) => sum + size, 0) > ARGV_MAX_BYTES) {
    const limits = `an argument may have ${ARGUMENT_MAX_BYTES} bytes, and all together ${ARGV_MAX_BYTES}`;
    yield { field: "args.argv", message: `${limits}; send larger data on stdin or as a file` };
  }
  for (const name of ["path", "to"]) {
    const path: string = args[name] ?? "";
    if (Buffer.byteLength(path) > PATH_MAX_BYTES || path.split("/").some((part) => Buffer.byteLength(part) > NAME_MAX_BYTES)) {
      yield { field: `args.${name}`, message: `a path may have ${PATH_MAX_BYTES} bytes, and each part ${NAME_MAX_BYTES}` };
    }
  }
}

function requireNone(faults: Fault[]): void {
  if (faults.length) throw new InputError(faults);
}

/** A copy that holds only JSON. JSON.stringify alone would turn a NaN into a null, which lifts a limit. */
function asJson(request: Json): Json {
  if (!isObject(request)) throw refuse("", "a request is an object of named fields");
  const isUnicode = (text: string) => !/\p{Surrogate}/u.test(text);
  const isPlain = (value: Json) => Object.prototype.toString.call(value) === "[object Object]";
  function strictly(key: string, value: Json): Json {
    const isSafe = typeof value === "number" && Math.abs(value) <= Number.MAX_SAFE_INTEGER;
    const isText = typeof value === "string" && isUnicode(value);
    const isOther = value == null || typeof value === "boolean" || Array.isArray(value) || isPlain(value);
    if (isUnicode(key) && (isSafe || isText || isOther)) return value;
    throw refuse(key, "has no RFC 8785 form; send JSON values, valid Unicode and numbers below 2^53");
  }
  try {
    return JSON.parse(JSON.stringify(request, strictly));
  } catch (error) {
    throw error instanceof InputError ? error : refuse("args", "is circular or nested too deeply; send shallow JSON values");
  }
}

function refuseCommandLines(fields: Json): void {
  const args = isObject(fields.args) ? fields.args : {};
  const rawShell = (field: string, message: string) => new Refusal([{ field, message }], "gate_raw_shell");
  for (const [prefix, holder] of [["", fields], ["args.", args]]) {
    const key = COMMAND_KEYS.find((name) => typeof holder[name] === "string");
    if (key) throw rawShell(prefix + key, `there is no raw shell; ${argvForm(holder[key])}`);
    for (const [names, reason, message] of REFUSED_NAMES) {
      const isOffered = (name: string) => prefix && name === "env" && fields.schemaVersion !== 1;
      const name = names.find((each) => Object.hasOwn(holder, each) && !isOffered(each));
      if (name) throw new Refusal([{ field: prefix + name, message }], reason);
    }
  }
  const { argv } = args;
  if (!Array.isArray(argv) || typeof argv[0] !== "string") return;
  if (isShell(argv[0])) {
    const line = argv.find((_, n) => n > 0 && /^-[a-z]*c$/.test(argv[n - 1])) ?? "";
    throw rawShell("args.argv", `${quoted(argv[0], 80)} is a shell, and there is no raw shell; ${argvForm(String(line))}`);
  }
  if (argv[0].includes(" ") && !argv[0].startsWith("/")) {
    throw rawShell("args.argv", `there is no raw shell to split ${quoted(argv[0], 80)}; ${argvForm(argv[0], argv.slice(1))}`);
  }
}

/** Advice on what to send in place of a command line. */
function argvForm(line: string, rest: string[] = []): string {
  const shown = line.length + rest.join().length <= LINE_SHOWN_MAX ? line : "";
  if (SHELL_SYNTAX.test(shown.replace(QUOTED, ""))) {
    const advice = `send each program as an operation of its own, or a script, as in ${EXAMPLE}`;
    return `pipes, redirections, variables and wildcards need one, so ${advice}`;
  }
  const words = (shown.match(WORD) ?? []).map((word) => word.replace(QUOTED, (part) => part.slice(1, -1)));
  if (words.length && !isShell(words[0])) return `send args.argv as ${JSON.stringify([...words, ...rest])}`;
  return `name the program itself in args.argv, as in ${EXAMPLE}`;
}
