// Derives two files from the published schemas. `types.ts` is committed, so that a review shows how the types change:
// this fails if it is out of date, and writes it with --write. `schemas.ts` is written at every build.

import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { compile } from "json-schema-to-typescript";

const SPEC = new URL("../../spec/hw_spec/", import.meta.url);
const TYPES = new URL("src/evidence/types.ts", import.meta.url);
const BANNER = "// Generated from spec/hw_spec/schema by `npm run generate`. Do not edit.";
/** Each schema's file, the constant that holds it, and its type. */
const SCHEMAS = [
  ["dispatch", "dispatchSchema", "Dispatch"],
  ["result", "resultSchema", "Result"],
  ["call", "callSchema", "CallRequest"],
  ["call-result", "callResultSchema", "CallAnswer"],
  ["policy", "policySchema", "Policy"],
  ["health", "healthSchema", "Health"],
  ["problem", "problemSchema", "Problem"],
  ["cancel", "cancelSchema", "OperationIds"],
  ["cancel-answer", "cancelAnswerSchema", "CancelAnswer"],
].map(([file, constant, type]) => {
  return { constant, type, schema: JSON.parse(readFileSync(new URL(`schema/${file}.json`, SPEC), "utf8")) };
});
/** The keywords that shape.ts checks, and those that demand nothing. */
const KEYWORDS = new Set([
  "$ref", "type", "const", "enum", "pattern", "anyOf", "oneOf", "items", "required", "properties", "patternProperties",
  "additionalProperties", "minimum", "maximum", "exclusiveMaximum", "minItems", "maxItems", "minLength", "maxLength",
  "maxProperties", "title", "description", "default",
]);

/** A keyword that the verifier skipped would be a check that is silently off. */
function requireKnownKeywords(schema, place) {
  const unknown = Object.keys(schema).find((key) => !KEYWORDS.has(key));
  if (unknown) throw new Error(`${place} uses ${unknown}; teach src/evidence/shape.ts to check it`);
  const { properties, patternProperties, anyOf, oneOf, items } = schema;
  const parts = [properties, patternProperties, anyOf, oneOf, items && [items]].flatMap((of) => Object.values(of ?? {}));
  for (const part of parts) requireKnownKeywords(part, place);
}

const definitions = {};
for (const { type, schema } of SCHEMAS) {
  // The conditions at the top choose by version or by operation. The gate and versions.ts read them.
  const { $schema, $defs, if: _if, then, else: _else, anyOf, oneOf, ...plain } = structuredClone(schema);
  Object.assign(definitions, $defs, { [type]: { ...plain, title: type } });
}
for (const [name, schema] of Object.entries(definitions)) requireKnownKeywords(schema, name);

const options = { bannerComment: BANNER, unreachableDefinitions: true, ignoreMinAndMaxItems: true };
const top = { title: "Schemas", type: "object", additionalProperties: false, $defs: definitions };
const types = (await compile(top, "Schemas", options))
  .replace(/(\n \*)?\n \* This interface was referenced by .*\n \* via the .*/g, "")
  .replaceAll("/**\n */\n", "")
  .replace("export interface Schemas {}\n", "");

if (process.argv.includes("--write")) {
  writeFileSync(TYPES, types);
} else if (readFileSync(TYPES, "utf8").replaceAll("\r\n", "\n") !== types) {
  console.error("src/evidence/types.ts is not what the schemas give; run `npm run generate` in worker/typescript");
  process.exit(1);
}

const hashOf = (name) => `sha256:${createHash("sha256").update(readFileSync(new URL(name, SPEC))).digest("hex")}`;
const constants = [
  ...SCHEMAS.map(({ constant, schema }) => [constant, schema]),
  ["shippedHashes", { adrHash: hashOf("adr-022.md"), amendmentHash: hashOf("adr-022a.md") }],
].map(([name, value]) => `export const ${name}: any = ${JSON.stringify(value)};\n`);
writeFileSync(new URL("src/evidence/schemas.ts", import.meta.url), `${BANNER}\n\n${constants.join("")}`);
