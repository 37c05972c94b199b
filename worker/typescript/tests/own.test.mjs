// What the Python client has no counterpart for. The SANDBOX_ variables name a live worker.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { PassThrough, Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import { inspect } from "node:util";
import { Client, loadPolicy } from "@humanwork/sandbox";

const WAITS = ["python3", "-uc", "import signal; print('up'); signal.pause()"];

function open(t, options = {}) {
  const run = new Client(options).run("acme", { persistent: true });
  t.after(() => run.close());
  return run;
}

/** A hook that throws at the first row with this outcome. */
function failingAt(outcome) {
  let hasFailed = false;
  return async (row) => {
    if (hasFailed || row.outcome !== outcome) return;
    hasFailed = true;
    throw new Error("the database is down");
  };
}

test("nothing is sent unless the hook takes the pending row", async (t) => {
  const run = open(t, { onLedgerRow: failingAt("pending") });
  await assert.rejects(run.write("a", ""), { name: "LedgerError", message: /nothing was sent/ });
  assert.deepEqual(await run.list(), []);
});

test("a result whose row the hook did not take is not lost", async (t) => {
  const run = open(t, { onLedgerRow: failingAt("succeeded") });
  await assert.rejects(run.exec(["touch", "a"]), (error) => error.name === "LedgerError" && error.result.status === "ok");
  assert.equal((await run.list()).length, 1);
});

test("a failing hook does not hide the gate's error", async (t) => {
  const run = open(t, { onLedgerRow: failingAt("blocked") });
  await assert.rejects(run.exec(["sh"]), { name: "InputError", message: /no raw shell.*the database is down/ });
});

test("neither a row nor a printed error has arguments, output or content", async (t) => {
  const [rows, secret] = [[], "decoy-secret"];
  const run = open(t, { onLedgerRow: (row) => rows.push(row) });
  await run.write(secret, secret);
  await run.exec(["echo", secret], { stdin: secret });
  await (await run.session()).python(`print("${secret}")`);
  await assert.rejects(run.exec(["sh", "-c", secret]));
  const receipts = rows.map((row) => Buffer.from(row.receipt?.payload ?? "", "base64").toString());
  assert.deepEqual([...new Set(rows.map((row) => row.kind))], ["operation", "call"]);
  assert.doesNotMatch(JSON.stringify([rows, receipts]), /decoy/);

  const nobody = Client.forDevelopment("http://127.0.0.1:1", secret).run("acme");
  const refused = new Client({ token: secret }).run("acme");
  for (const each of [nobody, refused]) {
    await assert.rejects(each.exec(["echo", secret]), (error) => !inspect(error, { depth: 9 }).includes(secret));
  }
});

test("a web stream goes up, and a Node stream takes it back", async (t) => {
  const [run, data, sink, progress] = [open(t), randomBytes(3 << 20), new PassThrough(), []];
  await run.upload("a", new Blob([data]).stream());
  const [back] = await Promise.all([buffer(sink), run.download("a", sink, { onProgress: (...pair) => progress.push(pair) })]);
  assert.ok(back.equals(data));
  assert.deepEqual(progress.at(-1), [data.length, data.length]);
});

test("a stream gets no byte of a file with another hash", async (t) => {
  const [run, sink] = [open(t), new PassThrough()];
  await run.write("a", "other");
  await assert.rejects(run.download("a", sink, { sha256: `sha256:${"0".repeat(64)}` }), { name: "EvidenceRejected" });
  assert.equal(sink.readableLength, 0);
});

test("a stream that fails, stalls or is text writes nothing", async (t) => {
  const run = open(t);
  const failing = new Readable({ read: () => failing.destroy(new Error("the disk has gone")) });
  await assert.rejects(run.upload("a", failing), { name: "InputError", message: /the disk has gone/ });
  await assert.rejects(run.upload("a", Readable.from(["text"])), { name: "InputError", message: /no encoding/ });
  const stop = new AbortController();
  await assert.rejects(run.upload("a", new Readable({ read: () => stop.abort() }), { signal: stop.signal }), { name: "AbortError" });
  assert.deepEqual(await run.list(), []);
});

test("an aborted signal sends nothing, and a later abort gives its own reason", async () => {
  const [rows, stop, reason] = [[], new AbortController(), new Error("enough")];
  const run = new Client({ onLedgerRow: (row) => rows.push(row.outcome) }).run("acme");
  await assert.rejects(run.exec(["true"], { signal: AbortSignal.abort() }), { name: "AbortError" });
  assert.deepEqual(rows, []);
  await assert.rejects(run.exec(WAITS, { signal: stop.signal, onOutput: () => stop.abort(reason) }), reason);
  assert.deepEqual(rows, ["pending", "cancelled"]);
  await run.close();
});

test("only a run's first program is said to have perhaps run twice behind a balancer", async (t) => {
  let requests = 0;
  const balancer = createServer((asked, answer) => {
    if (requests++ % 2 === 0) return answer.writeHead(502).end();
    const options = { method: asked.method, headers: asked.headers };
    asked.pipe(request(process.env.SANDBOX_WORKER_URL + asked.url, options, (got) => got.pipe(answer.writeHead(got.statusCode, got.headers))));
  });
  await once(balancer.listen(0, "127.0.0.1"), "listening");
  t.after(() => balancer.close().closeAllConnections());
  const warned = [];
  process.on("warning", (warning) => warning.name === "MayHaveRunTwice" && warned.push(warning.result.opId));
  const { SANDBOX_WORKER_TOKEN: token, SANDBOX_POLICY: policy } = process.env;
  const url = `http://127.0.0.1:${balancer.address().port}`;
  const client = new Client({ url, token, policy, onLedgerRow: null });
  const named = await client.run("acme").dispatch("named_by_an_operator", { argv: ["true"] });
  await client.run("acme").list();
  const run = client.run("acme");
  const first = await run.exec(["true"]);
  await run.exec(["true"]);
  await run.close();
  assert.deepEqual(warned, [named.opId, first.opId]);
});

test("a setting that would be ignored is refused", (t) => {
  assert.throws(() => new Client({ polcy: {} }), /polcy: unknown option/);
  assert.throws(() => new Client({ policy: { policyVersion: 1, pin: {} } }), /pin/);
  process.env.SANDBOX_LEDGER = "ledger.sqlite";
  t.after(() => delete process.env.SANDBOX_LEDGER);
  assert.throws(() => new Client(), /pass onLedgerRow/);
  assert.ok(new Client({ onLedgerRow: null }));
});

test("a policy is the same however an editor saved it, or its fault is named", () => {
  const text = '\ufeff# ours\r\n\r\npolicyVersion = 1\r\nmode = "development"\r\n#v2 allowSessions = true\r\n';
  writeFileSync("saved.toml", text);
  assert.deepEqual(loadPolicy("saved.toml"), loadPolicy({ policyVersion: 1, mode: "development", allowSessions: true }));
  writeFileSync("saved.toml", text, "utf16le");
  assert.throws(() => loadPolicy("saved.toml"), /saved\.toml.*UTF-8/);
});
