// Remembers the hashes that a run's own results gave its files.
//
// A worker has the token, so it can overwrite a file with a dispatch of its own. Reading that file then gives a result
// that is signed and true. Only the hash from the result that wrote the file tells the two apart.

import { FileUnconfirmed, refuse, rejected } from "./errors.js";
import { quoted } from "./evidence/text.js";
import type { Dispatch, Result } from "./evidence/types.js";
import { sleep } from "./waiting.js";

export const WRITE_NOTHING = ["artifact_read", "artifact_download", "artifact_list", "run_close"];
/** Beyond the retry window, for the result of an operation whose files are already in the store. */
const SETTLE_MS = 10_000;
const POLL_MS = 10;

/** The same for a dispatch in either version. */
export const keyOf = ({ opId, nonce }: Dispatch): string => `${opId} ${nonce}`;

/** These say that the dispatch was taken before, and not how it ended. They list no outputs, although it may have some. */
export const isOutcomeLost = ({ reason }: Result): boolean => reason === "interrupted" || reason === "result_expired";

export function requireDigest(sha256: string | undefined): void {
  if (sha256 !== undefined && !/^sha256:[0-9a-f]{64}$/.test(sha256)) {
    throw refuse("sha256", "must be 'sha256:' and 64 lowercase hex digits, as in a result's outputs");
  }
}

/** The hashes that one read may find. With none, nothing is known, and any will do. */
interface Expected {
  path: string;
  hashes: Set<string>;
}

/** Results do not say which of two overlapping operations wrote last, so a path can have several good hashes. */
export class FileHashes {
  #clock = 0;
  /** For each path, its possible hashes, and the tick by which each had been written. */
  readonly #files = new Map<string, Map<string, number>>();
  /** The tick before which a dispatch cannot have run. */
  readonly #made = new Map<string, number>();
  readonly #inFlight: string[] = [];
  /** The dispatches that may have written files that no result has listed. */
  readonly #unreported = new Set<string>();
  readonly #reads = new Set<Expected>();

  constructor(
    readonly isShared: boolean,
    readonly retryMs: number,
  ) {}

  /** Notes that a dispatch was made just now. Any other may bring an old result, which replaces no newer hash. */
  recordNew(dispatch: Dispatch): void {
    if (this.#mayWrite(dispatch)) this.#made.set(keyOf(dispatch), ++this.#clock);
  }

  /** Counts the dispatch as in flight until `send` has ended. */
  async sending<T>(dispatch: Dispatch, send: () => Promise<T>): Promise<T> {
    if (!this.#mayWrite(dispatch)) return send();
    const key = keyOf(dispatch);
    this.#inFlight.push(key);
    this.#unreported.add(key);
    return send().finally(() => this.#inFlight.splice(this.#inFlight.indexOf(key), 1));
  }

  recordResult(dispatch: Dispatch, result: Result): void {
    if (!this.#mayWrite(dispatch) || isOutcomeLost(result)) return;
    const key = keyOf(dispatch);
    const [made, now] = [this.#made.get(key) ?? 0, ++this.#clock];
    for (const { path, sha256 } of result.outputs) {
      const overlapping = [...(this.#files.get(path) ?? [])].filter(([, tick]) => tick > made);
      this.#files.set(path, new Map([...overlapping, [sha256, now]]));
      for (const read of this.#reads) if (read.path === path) read.hashes.add(sha256);
    }
    this.#made.delete(key);
    this.#unreported.delete(key);
  }

  /** Gives `read` a function that throws unless the hash that it has found is `sha256`, or else one that a result gave. */
  async reading<T>(
    path: string,
    { sha256, signal }: { sha256?: string; signal?: AbortSignal },
    read: (accept: (found: string) => Promise<void>) => Promise<T>,
  ): Promise<T> {
    requireDigest(sha256);
    const expected = { path, hashes: new Set(sha256 ? [sha256] : this.#files.get(path)?.keys()) };
    if (!sha256 && expected.hashes.size) this.#reads.add(expected);
    const accept = (found: string) => this.#check(expected, found, sha256 ? [] : [...this.#unreported], signal);
    return read(accept).finally(() => this.#reads.delete(expected));
  }

  /** An operation's files reach the store before its result gets here, so this first waits for those in flight. */
  async #check({ path, hashes }: Expected, found: string, suspects: string[], signal?: AbortSignal): Promise<void> {
    const deadline = performance.now() + this.retryMs + SETTLE_MS;
    for (;;) {
      if (!hashes.size || hashes.has(found)) return;
      suspects = suspects.filter((key) => this.#unreported.has(key));
      if (!suspects.some((key) => this.#inFlight.includes(key)) || performance.now() > deadline) break;
      await sleep(POLL_MS, signal);
    }
    if (!suspects.length) throw rejected("file_replaced", "payload");
    throw new FileUnconfirmed(
      `${quoted(path, 80)} has changed, and no result says what ${suspects[0].split(" ")[0]} wrote. ` +
        "Send that dispatch again with this run's send(), write the file anew, or name the sha256 to accept.",
    );
  }

  #mayWrite({ op }: Dispatch): boolean {
    return !this.isShared && !WRITE_NOTHING.includes(op);
  }
}
