// Says in plain words how a caller's value differs from a schema.

import type { Fault } from "./errors.js";
import { cancelSchema, dispatchSchema } from "./evidence/schemas.js";
import { BASE64, type Json, type Mismatch, mismatches } from "./evidence/shape.js";

const FAULTS_SHOWN = 10;
const { ArtifactRead, ArtifactUpload, ExecArgv, FolderRemove, LimitOverrides } = dispatchSchema.$defs;
const RELATIVE_PATH = "use a relative path such as 'data/in.csv', with no control character and no empty, '.' or '..' part";
const BY_PATTERN = new Map<string, string>([
  [cancelSchema.properties.orgId.pattern,
    "use 1 to 128 letters, digits, '-', '_' and single dots, beginning with a letter or a digit"],
  [ArtifactRead.properties.path.pattern, RELATIVE_PATH],
  [FolderRemove.properties.path.pattern, RELATIVE_PATH],
  [ArtifactUpload.properties.sha256.pattern, "use 'sha256:' and 64 lowercase hex digits"],
  [ExecArgv.properties.argv.items.pattern, "use a string with no NUL character; send such data on stdin"],
  [ExecArgv.properties.cwd.pattern,
    "name /workspace/input, /output, /logs or /tmp, or a folder below one of them. For a working folder that lasts, " +
    "open the run with persistent: true"],
  [LimitOverrides.properties.cpuMax.anyOf[0].pattern,
    "write 'QUOTA PERIOD' in microseconds, such as '50000 100000' for half a processor"],
  [BASE64, "use standard base64 with padding and no line breaks"],
]);

function demand(schema: Json): string {
  if (schema.enum) return `use one of: ${schema.enum.join(", ")}`;
  const least = schema.minimum ?? schema.minItems ?? schema.minLength;
  const most = schema.maximum ?? schema.maxItems ?? schema.maxLength ?? schema.maxProperties;
  const bounds = [least !== undefined && `at least ${least}`, most !== undefined && `at most ${most}`].filter(Boolean);
  const range = bounds.length ? ` (${schema.type === "integer" ? "" : "length "}${bounds.join(", ")})` : "";
  const pattern = schema.pattern ? `, and match ${schema.pattern}` : "";
  return (BY_PATTERN.get(schema.pattern) ?? `must be of type ${schema.type}${pattern}`) + range;
}

function explain({ code, field, schema }: Mismatch): Fault {
  if (code === "field_missing") return { field, message: "is required; add it" };
  if (code === "field_invalid") return { field, message: demand(schema) };
  if (schema.patternProperties) return { field, message: `the name must match ${Object.keys(schema.patternProperties)}` };
  const names = Object.keys(schema.properties);
  return { field, message: `unknown field; ${names.length ? `use one of: ${names.join(", ")}` : "remove it"}` };
}

export function faultsOf(value: Json, root: Json, schema = root, path: string[] = []): Fault[] {
  const found: Fault[] = [];
  for (const each of mismatches(value, root, schema, path)) if (found.push(explain(each)) === FAULTS_SHOWN) break;
  return found;
}
