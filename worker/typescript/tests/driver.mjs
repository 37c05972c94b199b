// Lets the tests call the installed package. Each line of stdin is one call, and each line of stdout its outcome.

import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import * as sandbox from "@humanwork/sandbox";

const objects = { sandbox, process };
let shown, rows, controller;

/** The values that JSON cannot carry. */
const SPECIAL = {
  bytes: (text) => Buffer.from(text, "base64"),
  stream: (text) => Readable.from([Buffer.from(text, "base64")]),
  show: () => (piece) => shown.push(piece),
  abort: () => () => controller.abort(new DOMException("", "Interrupted")),
};
const revive = (_, value) => (value?.special ? SPECIAL[value.special](value.value) : value);

function described(value) {
  if (Buffer.isBuffer(value)) return { base64: value.toString("base64") };
  if (!value?.callHash) return value ?? null;
  const { stdout, stderr, results, error, payload, changes, changesOmitted } = value;
  return { ...value, stdout, stderr, results, error, payload, changes, changesOmitted };
}

async function perform({ target, method, args, options, name }) {
  if (target === "Client") {
    objects[name] = new sandbox.Client({ ...options, onLedgerRow: (row) => rows.push(row) });
    return null;
  }
  const member = objects[target][method];
  if (options.onOutput) options.signal = controller.signal;
  if (Object.keys(options).length) args.push(options);
  const value = typeof member === "function" ? await member.apply(objects[target], args) : member;
  if (!["run", "session", "start"].includes(method)) return described(value);
  objects[name] = value;
  return null;
}

for await (const line of createInterface({ input: process.stdin })) {
  [shown, rows, controller] = [[], [], new AbortController()];
  const outcome = await perform(JSON.parse(line, revive)).then(
    (value) => ({ value }),
    ({ name, message, violations, faults, problem, mayHaveRun, dispatch, result }) => ({
      error: name,
      value: { message, violations, faults, problem, mayHaveRun, dispatch, result: described(result) },
    }),
  );
  console.log(JSON.stringify({ ...outcome, rows, shown: shown.map(({ stream, data }) => [stream, described(data).base64]) }));
}
