// Checks a value against the part of JSON Schema that the published schemas use. It has no dependency, because
// examples/typescript shares it. The build fails if a schema gains a keyword that is not known here.

export interface Violation {
  code: string;
  field: string;
}

/** A violation, with the part of the schema that the value does not fit. */
export interface Mismatch extends Violation {
  schema: Json;
}

// Parsed JSON, which is read only where `shapeFaults` has found nothing wrong.
export type Json = any;

export const isObject = (value: Json): boolean => typeof value === "object" && value !== null && !Array.isArray(value);

const TYPES: Record<string, (value: Json) => boolean> = {
  array: Array.isArray,
  boolean: (value) => typeof value === "boolean",
  integer: Number.isSafeInteger,
  null: (value) => value === null,
  object: isObject,
  string: (value) => typeof value === "string",
};

export const BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$";

function matches(text: string, pattern: string): boolean {
  // That pattern overflows V8's stack on a few megabytes. This is the same test.
  if (pattern === BASE64) return text.length % 4 === 0 && !/[^A-Za-z0-9+/]/.test(text.replace(/==?$/, ""));
  return new RegExp(pattern, "u").test(text);
}

function sizeOf(value: Json, most: number): number {
  if (typeof value === "number") return value;
  // JSON Schema counts characters, and one character is at most two of a string's units.
  if (typeof value === "string" && value.length > most && value.length <= 2 * most) return [...value].length;
  return isObject(value) ? Object.keys(value).length : value?.length;
}

function fits(value: Json, schema: Json): boolean {
  if ("const" in schema) return value === schema.const;
  if (!TYPES[schema.type](value) || (schema.enum && !schema.enum.includes(value))) return false;
  const least = schema.minimum ?? schema.minItems ?? schema.minLength;
  const most = schema.maximum ?? schema.maxItems ?? schema.maxLength ?? schema.maxProperties;
  const size = sizeOf(value, most);
  if (size < least || size > most || size >= schema.exclusiveMaximum) return false;
  return !schema.pattern || matches(value, schema.pattern);
}

const resolved = (schema: Json, root: Json): Json => (schema.$ref ? root.$defs[schema.$ref.split("/").pop()] : schema);

function memberSchema(schema: Json, name: string): Json {
  if (Object.hasOwn(schema.properties ?? {}, name)) return schema.properties[name];
  return Object.entries(schema.patternProperties ?? {}).find(([pattern]) => matches(name, pattern))?.[1];
}

/** The conditions at the top of a schema, which choose by version or by operation, are left to the caller. */
export function* mismatches(value: Json, root: Json, given = root, path: string[] = []): Generator<Mismatch> {
  const schema = resolved(given, root);
  const fault = (code: string, ...below: string[]) => ({ code, field: [...path, ...below].join("."), schema });
  if (schema.anyOf && !schema.type) {
    // The choices differ in their types.
    const choice = schema.anyOf.find((each: Json) => TYPES[resolved(each, root).type](value));
    yield* mismatches(value, root, choice ?? schema.anyOf[0], path);
  } else if (schema.oneOf && !schema.type) {
    // These are the browser's steps, which differ in their field `type`.
    const kinds = schema.oneOf.map((each: Json) => resolved(each, root).properties.type.const);
    const choice = schema.oneOf[kinds.indexOf(value?.type)];
    if (choice) yield* mismatches(value, root, choice, path);
    else yield { ...fault("field_invalid", "type"), schema: { enum: kinds } };
  } else if (!fits(value, schema)) {
    yield fault("field_invalid");
  } else if (schema.items) {
    for (const [index, item] of value.entries()) yield* mismatches(item, root, schema.items, [...path, `${index}`]);
  } else if (schema.properties || schema.patternProperties) {
    for (const name of schema.required ?? []) if (!Object.hasOwn(value, name)) yield fault("field_missing", name);
    for (const [name, item] of Object.entries(value)) {
      const member = memberSchema(schema, name);
      if (member) yield* mismatches(item, root, member, [...path, name]);
      else if (schema.additionalProperties !== true) yield fault("field_unknown", name);
    }
  }
}

export function* shapeFaults(value: Json, root: Json, schema = root, path: string[] = []): Generator<Violation> {
  for (const { code, field } of mismatches(value, root, schema, path)) yield { code, field };
}

export const hasShape = (value: Json, schema: Json): boolean => mismatches(value, schema).next().done === true;
