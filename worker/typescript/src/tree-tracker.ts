// Remembers the tree that a run's own results last showed, and keeps the run's operations in line.
//
// Each dispatch names that tree, and the supervisor runs it on no other. So a worker that changes the folder with a
// dispatch of its own is noticed at the next operation.

import { TreeUnconfirmed } from "./errors.js";
import { digest } from "./evidence/receipt.js";
import type { Dispatch, Result } from "./evidence/types.js";
import { isOutcomeLost, keyOf, WRITE_NOTHING } from "./file-hashes.js";
import { Turns } from "./waiting.js";

export const EMPTY_TREE = digest("");
const CHANGE_NOTHING = [...WRITE_NOTHING, "folder_export"];

export class TreeTracker {
  /** A dispatch names the tree that the one before it has left, so they go one at a time. */
  readonly turns = new Turns();
  /** The dispatches that may have changed the folder, and whose results have not come. */
  readonly #unconfirmed = new Map<string, Dispatch>();
  /** Those whose changes have been seen. The tree may have come back to where one of them began. */
  readonly #applied = new Set<string>();

  /** `hash` is null until a result has shown it, for a run that may have been there before. */
  constructor(
    public hash: string | null,
    readonly isShared: boolean,
  ) {}

  /** The `expectTreeHash` of a new dispatch. `openSession` is the opId of a session that holds the folder. */
  expected(openSession?: string): string | null {
    const dispatch = [...this.#unconfirmed.values()].find(({ opId }) => opId !== openSession);
    if (!dispatch) return this.isShared ? null : this.hash;
    const error = new TreeUnconfirmed(
      `No result says what ${dispatch.opId} left in this run's folder, so nothing was sent. Fetch that result with ` +
        "run.send(error.dispatch), or take the folder as it is with run.acceptTree().",
    );
    throw Object.assign(error, { dispatch });
  }

  /** Returns whether it had been sent before, with no result. */
  recordSending(dispatch: Dispatch): boolean {
    const wasUnconfirmed = this.#unconfirmed.has(keyOf(dispatch));
    if (!this.isShared && !CHANGE_NOTHING.includes(dispatch.op)) this.#unconfirmed.set(keyOf(dispatch), dispatch);
    return wasUnconfirmed;
  }

  recordNotRun(dispatch: Dispatch): void {
    this.#unconfirmed.delete(keyOf(dispatch));
  }

  /** An old result that is fetched again, and a denial's view of another tree, move nothing. */
  recordResult(dispatch: Dispatch, result: Result): void {
    const [key, before, after] = [keyOf(dispatch), result.treeHashBefore, result.treeHashAfter];
    if (isOutcomeLost(result) || (before && !after)) return;
    this.#unconfirmed.delete(key);
    if (result.reason === "tree_changed" || this.#applied.has(key)) return;
    if (after && (this.isShared || this.hash === null || this.hash === before)) this.hash = after;
    if (after !== before) this.#applied.add(key);
  }

  accept(hash: string): void {
    this.hash = hash;
    this.#unconfirmed.clear();
  }
}
