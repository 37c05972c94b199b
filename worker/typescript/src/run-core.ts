// What all the operations of a run share: its ids, what it knows of its files, and the way a dispatch is sent.

import type { Dispatcher, Watched } from "./dispatcher.js";
import { requireKnown } from "./errors.js";
import type { Result } from "./evidence/types.js";
import type { Delivery, Exchange } from "./exchanges.js";
import { FileHashes } from "./file-hashes.js";
import { randomHex } from "./gate.js";
import type { Fields, OperationOptions } from "./options.js";
import type { Session } from "./session.js";
import { EMPTY_TREE, TreeTracker } from "./tree-tracker.js";
import type { Prepared } from "./versions.js";

export interface RunOptions {
  /** To open a run again. By default it is new, with a random id. */
  runId?: string;
  specialistId?: string;
  /** Others write to this run too, so that its own results do not tell what a file holds. */
  shared?: boolean;
  /** Gives the run a working folder that lasts from one operation to the next. */
  persistent?: boolean;
}

export class RunCore {
  readonly runId: string;
  readonly hashes: FileHashes;
  readonly tree?: TreeTracker;
  /** The sessions that are open. */
  readonly sessions = new Set<Session>();
  /** Echoed in every dispatch, so that lost files are an error and never an empty folder. */
  storeId: string | null = null;
  /** The operations without a result, which may have left files. */
  readonly #unanswered = new Set<string>();

  constructor(
    readonly dispatcher: Dispatcher,
    readonly orgId: string,
    readonly options: RunOptions,
  ) {
    requireKnown(options, "runId", "specialistId", "shared", "persistent");
    const { runId, shared = false, persistent = false } = options;
    this.runId = runId ?? `run-${randomHex(8)}`;
    // A tree's hash covers all its files.
    this.hashes = new FileHashes(shared || persistent, dispatcher.retryMs);
    if (persistent) this.tree = new TreeTracker(runId ? null : EMPTY_TREE, shared);
  }

  get mayExist(): boolean {
    return Boolean(this.storeId || this.options.runId || this.#unanswered.size);
  }

  /** The session that holds the lasting folder, if one does. */
  get folderSession(): Session | undefined {
    return this.tree && [...this.sessions][0];
  }

  inTurn<T>(task: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.tree ? this.tree.turns.take(task, signal) : task();
  }

  async prepare(op: string, args: object, fields: Fields): Promise<Prepared> {
    const { orgId, runId, storeId, tree } = this;
    const named = Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined));
    const expects = tree && op !== "run_close" && !("expectTreeHash" in named);
    const prepared = await this.dispatcher.prepare({
      ...{ orgId, runId, opId: `op-${randomHex(8)}`, specialistId: this.options.specialistId, storeId },
      ...(tree && { persistent: true }),
      ...(expects && { expectTreeHash: tree.expected(this.folderSession?.dispatch.opId) }),
      ...{ op, args, ...named },
    });
    if (named.nonce == null || named.opId == null) this.hashes.recordNew(prepared.dispatch);
    return prepared;
  }

  operate(op: string, args: object, { signal, onDispatch, ...fields }: OperationOptions, exchange: Exchange): Promise<Result> {
    return this.inTurn(async () => this.perform(await this.prepare(op, args, fields), exchange, { signal, onDispatch }), signal);
  }

  async perform(prepared: Prepared, exchange: Exchange, options: Watched): Promise<Result> {
    const [{ dispatch }, { tree, hashes }] = [prepared, this];
    const deliveries: Delivery[] = [];
    // What a verified result says is noted, whatever fails afterwards.
    const recording: Exchange = {
      vet: exchange.vet,
      send(delivery) {
        deliveries.push(delivery);
        return exchange.send(delivery);
      },
      conclude: async (delivery, result) => {
        (tree ?? hashes).recordResult(dispatch, result);
        this.storeId = result.storeId ?? this.storeId;
        await exchange.conclude?.(delivery, result);
      },
    };
    this.#unanswered.add(dispatch.opId);
    const wasSentBefore = tree?.recordSending(dispatch);
    try {
      const result = await hashes.sending(dispatch, () => this.dispatcher.dispatch(prepared, recording, options));
      this.#unanswered.delete(dispatch.opId);
      return result;
    } finally {
      if (!wasSentBefore && !deliveries.some(({ attempts }) => attempts.notRefused)) tree?.recordNotRun(dispatch);
    }
  }
}
