// `hw-sandbox mcp` with nothing configured, through the official TypeScript SDK. The command must be on PATH.
import assert from "node:assert/strict";
import { chmodSync, existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const hasBrowser = existsSync("/usr/bin/chromium-headless-shell");

for (const [mode, era] of [["legacy", "legacy"], ["auto", "modern"]]) {
  test(`an agent's job, in the ${era} protocol`, { timeout: 180_000 }, async (t) => {
    // The stack's unprivileged users must be able to reach its temporary folder.
    const top = mkdtempSync("/var/tmp/hw-test-");
    const [project, scratch] = [join(top, "project"), join(top, "tmp")];
    for (const folder of [project, scratch]) mkdirSync(folder);
    chmodSync(top, 0o755);
    writeFileSync(join(project, "index.html"), "\ufeff<h1>Old</h1>\r\n");

    const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode } });
    t.after(async () => {
      await client.close();
      rmSync(top, { recursive: true, force: true });
    });
    const args = ["mcp", "--folder", project, "--output-dir", project];
    await client.connect(new StdioClientTransport({ command: "hw-sandbox", args, env: { TMPDIR: scratch } }));
    assert.equal(client.getProtocolEra(), era);
    const call = (name, given, options) => client.callTool({ name, arguments: given }, options);
    const text = async (name, given) => (await call(name, given)).content[0].text;

    const names = (await client.listTools()).tools.map((tool) => tool.name);
    for (const name of ["run_program", "run_python", "read_file", "write_file", "list_files", "browse"]) {
      assert.ok(names.includes(name), name);
    }
    assert.equal(await text("run_python", { code: "x = 21" }), "ok");
    assert.match(await text("write_file", { path: "a/b.txt", content: "é\n" }), /^ok, wrote 3 bytes/);
    assert.match(await text("run_program", { argv: ["cp", "a/b.txt", "c.txt"] }), /\nadded: c.txt$/);
    assert.match(await text("read_file", { path: "c.txt" }), /\né\n/);
    assert.match(await text("list_files", {}), /\na\/b.txt 3\n/);
    await call("edit_file", { path: "index.html", old_text: "Old", new_text: "New" });
    assert.equal(readFileSync(join(project, "index.html"), "utf8"), "\ufeff<h1>New</h1>\r\n");

    const refused = await call("run_program", { argv: ["sh", "-c", "ls -l"] });
    assert.equal(refused.isError, true);
    assert.match(refused.content[0].text, /\["ls", "-l"\]/);

    const stop = new AbortController();
    const onprogress = ({ message }) => message.includes("begun") && stop.abort();
    const code = "import time; print('begun'); time.sleep(600)";
    await assert.rejects(call("run_python", { code, timeout_seconds: 600 }, { onprogress, signal: stop.signal }));
    assert.ok(stop.signal.aborted);
    assert.match(await text("run_python", { code: "x * 2" }), /\n42\n/);

    await t.test("a screenshot is an image", { skip: !hasBrowser || era === "legacy" }, async () => {
      const url = "http://127.0.0.1:8000/";
      await call("run_program", { argv: ["python3", "-m", "http.server", "8000", "-b", "127.0.0.1"], background: true });
      await call("run_program", { argv: ["curl", "--retry", "10", "--retry-connrefused", url] });
      const [page, image] = (await call("browse", { url, steps: [{ type: "outline" }, { type: "screenshot" }] })).content;
      assert.match(page.text, /heading "New"/);
      assert.equal(image.mimeType, "image/png");
      assert.equal(Buffer.from(image.data, "base64").toString("latin1", 1, 4), "PNG");
    });

    assert.notDeepEqual(readdirSync(scratch), []);
    await client.close();
    while (readdirSync(scratch).length) await sleep(50, null, { signal: t.signal });
    assert.deepEqual(readdirSync(project).sort(), ["a", "c.txt", "index.html"]);
  });
}
