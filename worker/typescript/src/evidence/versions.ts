// The shape of a result in each version. The published schema describes both, with `if`, `then` and `else`.

import { resultSchema } from "./schemas.js";
import type { Json } from "./shape.js";

export const NEW_FIELDS: string[] = resultSchema.else.required;

/** A schema without conditions, which takes only results of `version`. */
export function schemaOf(version: 1 | 2): Json {
  const schema: Json = structuredClone(resultSchema);
  schema.properties.schemaVersion.enum = [version];
  if (version === 2) return { ...schema, required: [...schema.required, ...NEW_FIELDS] };

  const forbidden = schema.then.properties;
  const without = (names: string[], rule: Json) => names.filter((name) => !rule?.not.enum.includes(name));
  for (const name of NEW_FIELDS) delete schema.properties[name];
  schema.$defs.Reason.enum = without(schema.$defs.Reason.enum, forbidden.reason);
  const [egressReason] = schema.$defs.EgressHost.properties.reason.anyOf;
  egressReason.enum = without(egressReason.enum, forbidden.egress?.properties.refused.items.properties.reason);
  return schema;
}
