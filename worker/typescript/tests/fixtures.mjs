// node fixtures.mjs FOLDER: prints the violations that the package finds in each evidence fixture.

import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { sessionViolations, violations } from "@humanwork/sandbox";

function judge(name) {
  const path = (stem) => join(process.argv[2], name, `${stem}.json`);
  const load = (stem) => JSON.parse(readFileSync(path(stem), "utf8"));
  const found = existsSync(path("calls"))
    ? sessionViolations(load("result"), load("dispatch"), load("calls"), load("policy"))
    : violations(load("result"), load("dispatch"), load("policy"));
  return [...new Set(found.map(({ code, field }) => `${code} ${field}`.trim()))].sort();
}

const cases = readdirSync(process.argv[2], { withFileTypes: true }).filter((entry) => entry.isDirectory());
console.log(JSON.stringify(Object.fromEntries(cases.map(({ name }) => [name, judge(name)]))));
