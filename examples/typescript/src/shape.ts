// Checks a value against the part of JSON Schema that the result's and the policy's schemas use.

export interface Violation {
  code: string;
  field: string;
}

// Parsed JSON, which is read only where `shapeFaults` has found nothing wrong.
export type Json = any;

export const isObject = (value: Json): boolean => typeof value === "object" && value !== null && !Array.isArray(value);

const TYPES: Record<string, (value: Json) => boolean> = {
  array: Array.isArray,
  boolean: (value) => typeof value === "boolean",
  integer: Number.isSafeInteger,
  object: isObject,
  string: (value) => typeof value === "string",
};

function fits(value: Json, schema: Json): boolean {
  if (!TYPES[schema.type](value) || (schema.enum && !schema.enum.includes(value))) return false;
  if (schema.pattern && !new RegExp(schema.pattern, "u").test(value)) return false;
  const size = typeof value === "number" ? value : value.length;
  const least = schema.minimum ?? schema.minItems;
  const most = schema.maximum ?? schema.maxItems ?? schema.maxLength;
  return !(size < least || size > most);
}

export function* shapeFaults(value: Json, root: Json, schema = root, path: string[] = []): Generator<Violation> {
  const fault = (code: string, ...below: string[]) => ({ code, field: [...path, ...below].join(".") });
  if (schema.$ref) {
    yield* shapeFaults(value, root, root.$defs[schema.$ref.split("/").pop()], path);
  } else if (schema.anyOf) {
    // Each one is "this, or null".
    if (value !== null) yield* shapeFaults(value, root, schema.anyOf[0], path);
  } else if (!fits(value, schema)) {
    yield fault("field_invalid");
  } else if (schema.items) {
    for (const [index, item] of value.entries()) yield* shapeFaults(item, root, schema.items, [...path, `${index}`]);
  } else if (schema.properties) {
    for (const name of schema.required ?? []) if (!Object.hasOwn(value, name)) yield fault("field_missing", name);
    for (const [name, item] of Object.entries(value)) {
      if (!Object.hasOwn(schema.properties, name)) yield fault("field_unknown", name);
      else yield* shapeFaults(item, root, schema.properties[name], [...path, name]);
    }
  }
}
