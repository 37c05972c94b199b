// When to send the same bytes again. Pure, but for its jitter.

/** A slow body, overload, a drain, and a load balancer's own answers. */
export const RETRIED_STATUSES = [408, 429, 502, 503, 504];
// The first pauses are well inside the grace that a worker gives a hang-up before it cancels.
const [FIRST_PAUSE_MS, LONGEST_PAUSE_MS] = [50, 4000];

/** A window that opens at the first failure, and again after an attempt that outlasted one. */
export class Retries {
  #closes?: number;
  #pause = FIRST_PAUSE_MS;

  constructor(readonly windowMs: number) {}

  /** How long to wait after an attempt that failed, or undefined to give up. */
  pause(began: number, now: number, retryAfterMs: number): number | undefined {
    if (this.#closes === undefined || now - began > this.windowMs) {
      [this.#closes, this.#pause] = [now + this.windowMs, FIRST_PAUSE_MS];
    }
    const left = this.#closes - now;
    if (left <= retryAfterMs) return undefined;
    const pause = Math.max(retryAfterMs, this.#pause) * (1 + Math.random() / 2);
    this.#pause = Math.min(this.#pause * 2, LONGEST_PAUSE_MS);
    return Math.min(pause, left);
  }
}

/** The milliseconds that a number of seconds or a date stands for, and 0 for anything else. */
export const parseRetryAfter = (header = ""): number =>
  /^\d+$/.test(header) ? Number(header) * 1000 : Math.max(0, Date.parse(header) - Date.now() || 0);
