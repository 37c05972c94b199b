// The client for a worker, or for a load balancer in front of many.

import { type Abortable, Dispatcher, type Watched } from "./dispatcher.js";
import { requireKnown } from "./errors.js";
import type { Dispatch, Health, Policy, Result } from "./evidence/types.js";
import { exchangeFor } from "./exchanges.js";
import type { Live, Request } from "./options.js";
import { RunCore, type RunOptions } from "./run-core.js";
import { Run } from "./run.js";
import { type ClientOptions, settingsOf } from "./settings.js";

/** It checks each dispatch, hands its row to the API, sends it, and verifies the result before anyone sees any of it. */
export class Client {
  readonly #dispatcher: Dispatcher;

  constructor(options: ClientOptions = {}) {
    this.#dispatcher = new Dispatcher(settingsOf(options));
  }

  /**
   * A client for a worker of your own, as in tests. Unless asked to, it does not retry.
   * It believes the mode and the key that the worker names, so that worker could forge any result.
   */
  static forDevelopment(url: string, token: string, options: Omit<ClientOptions, "url" | "token" | "policy"> = {}): Client {
    requireKnown(options, "manifest", "caFile", "retrySeconds", "answerMaxBytes", "onLedgerRow");
    const client = new Client({ retrySeconds: 0, onLedgerRow: null, ...options, url: url ?? "", token });
    client.#dispatcher.trustsWorker = true;
    return client;
  }

  get url(): string {
    return this.#dispatcher.sender.url;
  }

  get policy(): Policy {
    return structuredClone(this.#dispatcher.policy);
  }

  /** Returns a run, whose operations share their files. Nothing is sent until its first operation. */
  run(orgId: string, options: RunOptions = {}): Run {
    return new Run(new RunCore(this.#dispatcher, orgId, options));
  }

  /** Returns the dispatch exactly as it will be sent. Whoever stores it can send it again after a crash. */
  async prepare(request: Request): Promise<Dispatch> {
    return (await this.#dispatcher.prepare(request)).dispatch;
  }

  /** Runs one operation, and returns its verified result whatever its status. */
  async dispatch(request: Request, options: Watched & Live = {}): Promise<Result> {
    requireKnown(options, "signal", "onOutput", "onDispatch");
    return this.#dispatcher.dispatch(await this.#dispatcher.prepare(request), exchangeFor(options.onOutput), options);
  }

  /** Ends an operation, and waits until its sandbox is gone. False if it was not running; it then never will. */
  cancel(orgId: string, runId: string, opId: string, { signal }: Abortable = {}): Promise<boolean> {
    return this.#dispatcher.cancel({ orgId, runId, opId }, signal);
  }

  health({ signal }: Abortable = {}): Promise<Health> {
    return this.#dispatcher.health(signal);
  }

  /** Closes the idle connections, which keep no process alive. A later call opens new ones. */
  close(): void {
    this.#dispatcher.sender.close();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }
}
