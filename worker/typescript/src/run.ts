// A run: operations that share their files.

import type { CallResult } from "./call-result.js";
import type { Abortable, Watched } from "./dispatcher.js";
import { OperationFailed, refuse, requireKnown } from "./errors.js";
import { digest } from "./evidence/receipt.js";
import type { Dispatch, Output, Result } from "./evidence/types.js";
import { downloadExchange, type Exchange, exchangeFor, plainExchange, uploadExchange } from "./exchanges.js";
import { bytesOf, collected, type Content, type Destination, saving, type Sink, withSource } from "./files.js";
import { at, folderLimits, largestArchive, largestFile, trimmed, unpacking } from "./folders.js";
import { asCallOptions, type BrowseOptions, type BrowserStep, type Fields, type Live } from "./options.js";
import { type OperationOptions, type Pinned, programArgs, type ProgramOptions, type Transfer } from "./options.js";
import { pack } from "./pack.js";
import type { RunCore } from "./run-core.js";
import { Session, type SessionOptions } from "./session.js";
import type { TreeTracker } from "./tree-tracker.js";

/** Up to this size a file travels inside the dispatch or the result, which saves a round trip. */
const INLINE_MAX_BYTES = 1 << 20;
/** The limit on one file in the shipped manifest. */
const USUAL_OUTPUT_MAX_BYTES = 256 << 20;
const PAGE_FILES = 5000;

type TransferOptions = OperationOptions & Transfer;
/** While a session holds the lasting folder, a file method is a call of that session. */
type FileResult = Promise<Result | CallResult>;

/** Operations that share their files. The file methods throw OperationFailed unless they end `ok`. */
export class Run {
  readonly #core: RunCore;

  /** Use `client.run()`. */
  constructor(core: RunCore) {
    this.#core = core;
  }

  get orgId(): string {
    return this.#core.orgId;
  }

  get runId(): string {
    return this.#core.runId;
  }

  get storeId(): string | null {
    return this.#core.storeId;
  }

  get persistent(): boolean {
    return Boolean(this.#core.tree);
  }

  /** The lasting folder as this run's last result showed it. */
  get treeHash(): string | null {
    return this.#core.tree?.hash ?? null;
  }

  /** Runs a program, and returns the result whatever its status. */
  async exec(argv: readonly string[], options: ProgramOptions & OperationOptions & Live = {}): Promise<Result> {
    const { stdin, cwd, env, ...rest } = options;
    return this.dispatch("exec_argv", programArgs(argv, { stdin, cwd, env }), rest);
  }

  /** Drives the browser, and returns the result whatever its status. `payload.steps` has each outcome. */
  async browse(steps: BrowserStep[], options: BrowseOptions & OperationOptions = {}): Promise<Result> {
    const { keepCookies = false, viewport, ...rest } = options;
    return this.dispatch("browser_action", { steps, keepCookies, viewport }, rest);
  }

  /** Opens one sandbox for many calls. Throws OperationFailed if that is denied. */
  session(options: SessionOptions = {}): Promise<Session> {
    return Session.open(this.#core, options);
  }

  /** Runs any operation of the manifest, and returns the result whatever its status. */
  async dispatch(op: string, args: object, { onOutput, ...options }: OperationOptions & Live = {}): Promise<Result> {
    return this.#core.operate(op, args, options, exchangeFor(onOutput));
  }

  /** Returns the dispatch exactly as `send` will send it. Whoever stores it can send it again after a crash. */
  async prepare(op: string, args: object, fields: Fields = {}): Promise<Dispatch> {
    return (await this.#core.prepare(op, args, fields)).dispatch;
  }

  /** Sends what `prepare` returned, or an error's `dispatch`. Returns the result whatever its status. */
  async send(dispatch: Dispatch, options: Watched & Live = {}): Promise<Result> {
    requireKnown(options, "signal", "onOutput", "onDispatch");
    const core = this.#core;
    const send = async () => core.perform(await core.dispatcher.prepare(dispatch), exchangeFor(options.onOutput), options);
    return core.inTurn(send, options.signal);
  }

  /** Puts a file in the run. Text is written as UTF-8. */
  async write(path: string, content: string | Uint8Array, options: OperationOptions = {}): FileResult {
    const data = bytesOf(content, "content");
    if (this.#core.folderSession || data.length > INLINE_MAX_BYTES) return this.upload(path, data, options);
    return this.#succeeded("artifact_write", { path, contentBase64: data.toString("base64") }, options);
  }

  /** Returns a whole file. It must have `sha256`, or else the hash that this run's own results gave it. */
  async read(path: string, options: Pinned & Abortable = {}): Promise<Buffer> {
    requireKnown(options, "sha256", "signal");
    const { folderSession, hashes } = this.#core;
    if (folderSession) return folderSession.read(path, options);
    let content: Buffer | undefined;
    await hashes.reading(path, options, (accept) =>
      this.#succeeded("artifact_read", { path, length: INLINE_MAX_BYTES }, { signal: options.signal }, {
        ...plainExchange,
        async conclude(_, { status, payload }) {
          if (status !== "ok" || !payload?.eof) return;
          content = Buffer.from(payload.contentBase64 as string, "base64");
          await accept(digest(content));
        },
      }));
    return content ?? collected((sink) => this.#downloadInto(sink, path, options));
  }

  /** Puts a local file or a stream in the run, in constant memory. In a lasting folder a file keeps its execute bit. */
  async upload(path: string, content: Content, options: TransferOptions = {}): FileResult {
    const { folderSession, tree, dispatcher: { manifest } } = this.#core;
    if (folderSession) return folderSession.upload(path, content, asCallOptions(options));
    const { onProgress, ...rest } = options;
    const maxBytes = rest.limits?.workspaceOutputMaxBytes ?? manifest?.limits.workspaceOutputMaxBytes ?? USUAL_OUTPUT_MAX_BYTES;
    const limit = tree ? largestFile(folderLimits(manifest)) : { maxBytes, name: "workspaceOutputMaxBytes" };
    return withSource(content, limit, rest.signal, (source) => {
      const args = { path, sizeBytes: source.size, sha256: source.sha256, executable: tree && source.executable };
      return this.#succeeded("artifact_upload", args, rest, uploadExchange(source, onProgress));
    });
  }

  /** Saves a file of the run, in constant memory. The destination gets nothing until it has passed `read`'s checks. */
  async download(path: string, destination: Destination, options: TransferOptions & Pinned = {}): FileResult {
    const session = this.#core.folderSession;
    if (session) return session.download(path, destination, asCallOptions(options));
    return saving(destination, options.signal, (sink) => this.#downloadInto(sink, path, options));
  }

  /** Returns the run's files whose paths begin with `prefix`, sorted. */
  async list(prefix = "", options: Abortable = {}): Promise<Output[]> {
    const session = this.#core.folderSession;
    if (session) return session.list(prefix, options);
    const found: Output[] = [];
    for (;;) {
      const args = { prefix, limit: PAGE_FILES, after: found.at(-1)?.path };
      const page = (await this.#succeeded("artifact_list", args, options)).payload as { files: Output[]; more: boolean };
      found.push(...page.files);
      if (!page.more) return found;
    }
  }

  /** Removes a file, a link, or a folder with all that is in it. "." empties the whole folder. */
  async remove(path: string, options: OperationOptions = {}): FileResult {
    const session = this.#sessionFor("remove");
    if (session) return session.remove(path, asCallOptions(options));
    return this.#succeeded("folder_remove", { path: trimmed(path) }, options);
  }

  /** Gives a file or a folder another name. A file of that name is replaced. */
  async move(path: string, to: string, options: OperationOptions = {}): FileResult {
    const session = this.#sessionFor("move");
    if (session) return session.move(path, to, asCallOptions(options));
    return this.#succeeded("folder_move", { path: trimmed(path), to: trimmed(to) }, options);
  }

  /** Adds a local folder's content to `path`, with its modes, times and links. "." is the top. */
  async uploadFolder(path: string, source: string, options: TransferOptions = {}): FileResult {
    const session = this.#sessionFor("uploadFolder");
    if (session) return session.uploadFolder(path, source, asCallOptions(options));
    return this.#import(pack(source, folderLimits(this.#core.dispatcher.manifest)), at(path), options);
  }

  /** Adds the content of `path` to a local folder, once all of it has been verified. "." is the top. */
  async downloadFolder(path: string, destination: string, options: TransferOptions = {}): FileResult {
    const session = this.#sessionFor("downloadFolder");
    if (session) return session.downloadFolder(path, destination, asCallOptions(options));
    return unpacking(destination, options.signal, (sink) => this.#exportInto(sink, at(path), options));
  }

  /** Saves the whole folder as a tar. The destination gets nothing until it has been verified. */
  async export(destination: Destination, options: TransferOptions = {}): FileResult {
    const session = this.#sessionFor("export");
    if (session) return session.export(destination, asCallOptions(options));
    return saving(destination, options.signal, (sink) => this.#exportInto(sink, {}, options));
  }

  /** Makes the folder hold what a plain tar holds, and nothing else. One that is refused changes nothing. */
  async restore(archive: Content, options: TransferOptions = {}): FileResult {
    const session = this.#sessionFor("restore");
    if (session) return session.restore(archive, asCallOptions(options));
    return this.#import(archive, { replace: true }, options);
  }

  /** Takes the folder as it is now, whoever has changed it, and returns its hash. */
  async acceptTree({ signal }: Abortable = {}): Promise<string> {
    const [core, tree] = [this.#core, this.#requireFolder("acceptTree")];
    return core.inTurn(async () => {
      const prepared = await core.prepare("artifact_list", { limit: 1 }, { expectTreeHash: null });
      const result = await core.perform(prepared, plainExchange, { signal });
      if (!result.treeHashAfter) throw new OperationFailed(result);
      tree.accept(result.treeHashAfter);
      return result.treeHashAfter;
    }, signal);
  }

  /** Closes the run's sessions, and deletes its files and kept results. Safe to repeat. */
  async close({ signal }: Abortable = {}): Promise<void> {
    for (const session of [...this.#core.sessions]) await session.close({ signal });
    if (!this.#core.mayExist) return;
    const result = await this.dispatch("run_close", {}, { signal });
    if (result.status !== "ok" && result.reason !== "run_store_lost") throw new OperationFailed(result);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #succeeded(op: string, args: object, options: OperationOptions, exchange: Exchange = plainExchange): Promise<Result> {
    const result = await this.#core.operate(op, args, options, exchange);
    if (result.status !== "ok") throw new OperationFailed(result);
    return result;
  }

  #downloadInto(sink: Sink, path: string, { sha256, onProgress, ...rest }: TransferOptions & Pinned): Promise<Result> {
    return this.#core.hashes.reading(path, { sha256, signal: rest.signal }, (accept) =>
      this.#succeeded("artifact_download", { path }, rest, downloadExchange(sink, onProgress, accept)));
  }

  #exportInto(sink: Sink, args: object, { onProgress, ...rest }: TransferOptions): Promise<Result> {
    return this.#succeeded("folder_export", args, rest, downloadExchange(sink, onProgress));
  }

  #import(archive: Content, args: object, { onProgress, ...rest }: TransferOptions): Promise<Result> {
    return withSource(archive, largestArchive(folderLimits(this.#core.dispatcher.manifest)), rest.signal, (source) => {
      const described = { ...args, sizeBytes: source.size, sha256: source.sha256 };
      return this.#succeeded("folder_import", described, rest, uploadExchange(source, onProgress));
    });
  }

  #requireFolder(method: string): TreeTracker {
    if (this.#core.tree) return this.#core.tree;
    throw refuse("persistent", `${method}() needs a lasting folder; open the run with persistent: true`);
  }

  #sessionFor(method: string): Session | undefined {
    this.#requireFolder(method);
    return this.#core.folderSession;
  }
}
