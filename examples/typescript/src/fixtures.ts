// node dist/fixtures.js FOLDER: judges every evidence fixture in it, and fails unless each ends as expected.
// This example makes no calls in sessions, so it leaves out the cases that have some.

import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { violations } from "./verify";

const folder = process.argv[2] ?? "../../evidence-fixtures";
const cases = readdirSync(folder, { withFileTypes: true }).filter(
  (entry) => entry.isDirectory() && !existsSync(join(folder, entry.name, "calls.json")),
);
let passed = 0;
for (const { name } of cases) {
  const load = (stem: string) => JSON.parse(readFileSync(join(folder, name, `${stem}.json`), "utf8"));
  const found = violations(load("result"), load("dispatch"), load("policy"));
  const observed = [...new Set(found.map(({ code, field }) => `${code} ${field}`.trim()))].sort().join(", ");
  const expected = load("expected").violations.join(", ");
  if (observed === expected) passed += 1;
  else console.log(`${name}: expected [${expected}], but found [${observed}]`);
}
console.log(`${passed} of ${cases.length} cases ended as expected`);
process.exitCode = passed > 0 && passed === cases.length ? 0 : 1;
