// Chooses the wire version of each dispatch. The version is part of a dispatch's hash, so the same request in another
// version is another dispatch, which a worker might run a second time. The client chooses only for one that is new.

import { refuse, type WorkerError } from "./errors.js";
import type { Json } from "./evidence/shape.js";
import type { Dispatch, Policy } from "./evidence/types.js";
import { checkDispatch } from "./gate.js";
import type { Manifest } from "./manifest.js";

export const NEWEST = 2;
/** For how long after a worker has refused the newest version the client does not try it again. */
export const STEP_DOWN_MS = 300_000;

/** A request that has passed the gate. */
export interface Prepared {
  /** In the version that the request names, or else in the oldest that the policy accepts. */
  dispatch: Dispatch;
  /** True if the client may send it in a newer version instead. */
  isVersionOpen: boolean;
}

/** The oldest version that can say what this request asks for. */
const oldestVersion = (request: Json) => ((request?.args?.env ?? request?.persistent ?? request?.credentials) == null ? 1 : 2);

export function prepare(request: Json, policy: Policy, manifest?: Manifest): Prepared {
  const least = policy.minSchemaVersion ?? 1;
  const schemaVersion = request?.schemaVersion ?? Math.max(least, oldestVersion(request));
  const dispatch = checkDispatch({ ...request, schemaVersion }, manifest);
  if (dispatch.schemaVersion < least) {
    const cause = `is ${schemaVersion}, but the policy has minSchemaVersion = ${least}, so its result would be rejected`;
    throw refuse("schemaVersion", `${cause}; leave schemaVersion out of a new request, or lower minSchemaVersion`);
  }
  // With a nonce of its own, a caller can build the same dispatch again, and counts on its hash being the same.
  return { dispatch, isVersionOpen: request.schemaVersion == null && request.nonce == null };
}

export const isVersionRefusal = ({ problem }: WorkerError): boolean =>
  problem?.status === 400 && problem.errors.some(({ field }) => field === "schemaVersion");

/** Says why a dispatch whose version was refused is not sent in an older one, and what to do. */
export function explainRefusal(error: WorkerError, dispatch: Dispatch, policy: Policy): string {
  let why = "It did not run this time. Upgrade the worker, or leave schemaVersion out of a new request.";
  if (error.mayHaveRun) {
    why =
      "An earlier attempt may have run it, so it is not sent in an older version, which could run it twice. " +
      "Send it again to an upgraded worker, or start a new operation if that is safe.";
  } else if (dispatch.op === "session" || oldestVersion(dispatch) > 1) {
    why = "It did not run. A session, a lasting folder, env and credentials need that version; upgrade the worker.";
  } else if ((policy.minSchemaVersion ?? 1) >= dispatch.schemaVersion) {
    why = `It did not run. The policy has minSchemaVersion = ${policy.minSchemaVersion}; upgrade the worker, or lower that.`;
  }
  return `The worker is of an older release, and refuses schemaVersion ${dispatch.schemaVersion}. ${why}`;
}
