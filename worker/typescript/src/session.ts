// A session: one sandbox that takes many calls, and keeps its interpreter, programs and browser between them.

import { constants } from "node:os";
import { byPath, type CallResult } from "./call-result.js";
import type { Abortable } from "./dispatcher.js";
import { refuse } from "./errors.js";
import type { Dispatch, Opening, OpenSession, Output, Result } from "./evidence/types.js";
import { bytesOf, collected, type Content, type Destination, saving, withSource } from "./files.js";
import { at, folderLimits, largestArchive, largestFile, trimmed, unpacking } from "./folders.js";
import { type BrowseOptions, type BrowserStep, type CallOptions, type Fields, type Live } from "./options.js";
import { type Pinned, programArgs, type ProgramOptions, type Transfer } from "./options.js";
import { pack } from "./pack.js";
import type { RunCore } from "./run-core.js";
import { SessionCore, succeeded } from "./session-core.js";
import { feed, fetch } from "./session-transfers.js";

/** `limits.timeoutMs` is the session's longest life. `signal` covers only its opening. */
export interface SessionOptions extends OpenSession, Fields, Abortable {}

/** Its calls go one at a time, in the order in which they were made. Aborting a call interrupts only that call. */
export class Session {
  readonly #core: SessionCore;

  private constructor(
    core: SessionCore,
    /** How its sandbox is confined. */
    readonly opening: Opening,
  ) {
    this.#core = core;
  }

  /** Use `run.session()`. */
  static async open(run: RunCore, options: SessionOptions): Promise<Session> {
    const { idleMs, python, listChanges = true, signal, ...fields } = options;
    await run.dispatcher.requireKeys(signal);
    const { allowSessions, ceilings } = run.dispatcher.policy;
    if (!allowSessions) {
      throw refuse("policy", "it accepts no session; add allowSessions = true, once you have read docs/sessions.md");
    }
    const timeoutMs = fields.limits?.timeoutMs ?? ceilings?.timeoutMs;
    const limits = timeoutMs == null ? fields.limits : { ...fields.limits, timeoutMs };
    return run.inTurn(async () => {
      const named = { ...fields, schemaVersion: fields.schemaVersion ?? 2, limits };
      const prepared = await run.prepare("session", { idleMs, python, listChanges }, named);
      signal?.throwIfAborted();
      const core = new SessionCore(run, prepared);
      const session = new Session(core, await core.open(signal));
      const forget = () => run.sessions.delete(session);
      run.storeId = session.opening.storeId ?? run.storeId;
      run.sessions.add(session);
      core.ended.then(forget, forget);
      return session;
    }, signal);
  }

  /** The dispatch that has opened it. */
  get dispatch(): Dispatch {
    return this.#core.dispatch;
  }

  /** The operation's verified result, once the session has ended. It is `ok` only if it was closed. */
  get result(): Result | null {
    return this.#core.result ?? null;
  }

  /** Runs code as a notebook runs a cell, and returns the answer whatever its status. */
  async python(code: string, options: CallOptions & Live = {}): Promise<CallResult> {
    return this.#core.call("python", { code }, options);
  }

  /** Runs a program to its end, and returns the answer whatever its status. */
  async exec(argv: readonly string[], options: ProgramOptions & CallOptions & Live = {}): Promise<CallResult> {
    const { stdin, cwd, env, ...rest } = options;
    return this.#core.call("exec", programArgs(argv, { stdin, cwd, env }), rest);
  }

  /** Leaves a program running. Throws CallFailed if it cannot be started. */
  async start(argv: readonly string[], options: Omit<ProgramOptions, "stdin"> & CallOptions = {}): Promise<Process> {
    const { cwd, env, ...rest } = options;
    return new Process(this.#core, succeeded(await this.#core.call("start", programArgs(argv, { cwd, env }), rest)));
  }

  /** Drives the session's page. `payload` has each step's outcome, and what the console has shown since. */
  async browse(steps: BrowserStep[], options: BrowseOptions & CallOptions = {}): Promise<CallResult> {
    const { keepCookies = false, viewport, ...rest } = options;
    return this.#core.call("browse", { steps, keepCookies, viewport }, rest);
  }

  /** This and the other file methods work as a run's do, and throw CallFailed. Each returns the last of its calls. */
  async write(path: string, content: string | Uint8Array, options: CallOptions = {}): Promise<CallResult> {
    return this.upload(path, bytesOf(content, "content"), options);
  }

  async upload(path: string, content: Content, options: CallOptions & Transfer = {}): Promise<CallResult> {
    return withSource(content, largestFile(this.#limits), options.signal, (source) =>
      feed(this.#core, "write", { path, sizeBytes: source.size, executable: source.executable }, source, options));
  }

  /** A program that is running may be changing the file meanwhile. */
  async read(path: string, options: CallOptions & Pinned = {}): Promise<Buffer> {
    return collected((sink) => fetch(this.#core, "read", { path }, sink, options));
  }

  async download(path: string, destination: Destination, options: CallOptions & Transfer & Pinned = {}): Promise<CallResult> {
    return saving(destination, options.signal, (sink) => fetch(this.#core, "read", { path }, sink, options));
  }

  /** A name that is not UTF-8 is left out. */
  async list(prefix = "", options: CallOptions = {}): Promise<Output[]> {
    const records = await collected((sink) => fetch(this.#core, "list", { prefix }, sink, options));
    const found = records.toString("latin1").split("\0").flatMap((record) => {
      const [, size, hash, name] = /^(\d+) ([0-9a-f]{64}) (.+)$/s.exec(record) ?? [];
      const path = Buffer.from(name ?? "", "latin1").toString();
      return Buffer.from(path).toString("latin1") === name ? { path, sizeBytes: Number(size), sha256: `sha256:${hash}` } : [];
    });
    return found.sort(byPath);
  }

  async remove(path: string, options: CallOptions = {}): Promise<CallResult> {
    return succeeded(await this.#core.call("remove", { path: trimmed(path) }, options));
  }

  async move(path: string, to: string, options: CallOptions = {}): Promise<CallResult> {
    return succeeded(await this.#core.call("move", { path: trimmed(path), to: trimmed(to) }, options));
  }

  async uploadFolder(path: string, source: string, options: CallOptions & Transfer = {}): Promise<CallResult> {
    return this.#import(pack(source, this.#limits), at(path), options);
  }

  async downloadFolder(path: string, destination: string, options: CallOptions & Transfer = {}): Promise<CallResult> {
    return unpacking(destination, options.signal, (sink) => fetch(this.#core, "export", at(path), sink, options));
  }

  async export(destination: Destination, options: CallOptions & Transfer = {}): Promise<CallResult> {
    return saving(destination, options.signal, (sink) => fetch(this.#core, "export", {}, sink, options));
  }

  async restore(archive: Content, options: CallOptions & Transfer = {}): Promise<CallResult> {
    return this.#import(archive, { replace: true }, options);
  }

  /** After a WorkerError: sends that call again. It runs at most once, and its answer is the same. */
  resend(options: Abortable & Live = {}): Promise<CallResult> {
    return this.#core.resend(options);
  }

  /** Ends the session, and returns its verified result whatever its status. Safe to repeat. */
  close({ signal }: Abortable = {}): Promise<Result> {
    return this.#core.close(signal);
  }

  /** Ends the session at once, also during a call. Its files are kept, and its result is `cancelled`. */
  cancel({ signal }: Abortable = {}): Promise<Result> {
    return this.#core.cancel(signal);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }

  get #limits() {
    return folderLimits(this.#core.run.dispatcher.manifest);
  }

  #import(archive: Content, args: object, options: CallOptions & Transfer): Promise<CallResult> {
    return withSource(archive, largestArchive(this.#limits), options.signal, (source) =>
      feed(this.#core, "import", args, source, options));
  }
}

/** A program that a session has left running. A call about it is `ok` while it runs, and if it has exited 0. */
export class Process {
  readonly #call: (name: string, args: object, options: CallOptions & Live) => Promise<CallResult>;

  /** Use `session.start()`. */
  constructor(
    core: SessionCore,
    /** The call that started it. */
    readonly started: CallResult,
  ) {
    this.#call = (name, args, options) => core.call(name, { process: started.callNumber, ...args }, options);
  }

  /** Returns at once, with what it has printed since it was last asked, and whether it is still `running`. */
  output(options: CallOptions = {}): Promise<CallResult> {
    return this.#call("output", {}, options);
  }

  /** Writes to its stdin, and with `close` then closes that. Throws CallFailed unless it has taken all. */
  async write(data: string | Uint8Array = "", { close = false, ...options }: CallOptions & { close?: boolean } = {}) {
    return succeeded(await this.#call("input", { stdinBase64: bytesOf(data, "data").toString("base64"), close }, options));
  }

  /** Signals it, and what it has started. The number is Linux's. */
  signal(signal: number = constants.signals.SIGTERM, options: CallOptions = {}): Promise<CallResult> {
    return this.#call("signal", { signal }, options);
  }

  /** Waits for its end, and returns the rest of its output. After a `timeout` it is still running. */
  wait(options: CallOptions & Live = {}): Promise<CallResult> {
    return this.#call("wait", {}, options);
  }
}
