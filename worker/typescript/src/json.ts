// Reads JSON that may be hostile, refusing what two parsers could read differently.

import { isObject, type Json } from "./evidence/shape.js";

const [QUOTE, BACKSLASH, COLON, COMMA, BRACKET, BRACE] = Buffer.from('"\\:,[{');

/** Throws if the bytes are not UTF-8. A byte-order mark is dropped. */
export function decodeText(data: Uint8Array): string {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(data);
  } catch {
    throw new Error("is not UTF-8; encode the text as UTF-8");
  }
}

/** Counts the keys, and the values roughly, without building any. */
function count(data: Uint8Array): { keys: number; values: number } {
  let [keys, values] = [0, 0];
  for (let at = 0; at < data.length; at++) {
    const byte = data[at];
    if (byte === QUOTE) for (at++; at < data.length && data[at] !== QUOTE; at++) if (data[at] === BACKSLASH) at++;
    if (byte === COLON) keys++;
    else if (byte === QUOTE || byte === COMMA || byte === BRACKET || byte === BRACE) values++;
  }
  return { keys, values };
}

function keysIn(top: Json): number {
  let keys = 0;
  for (const left = [top]; left.length; ) {
    const value = left.pop();
    const members = typeof value === "object" && value !== null ? Object.values(value) : [];
    if (isObject(value)) keys += members.length;
    for (const member of members) left.push(member);
  }
  return keys;
}

/** Its errors do not quote the text. */
export function parseJson(data: Uint8Array, maxValues = Infinity): Json {
  const { keys, values } = count(data);
  if (values > maxValues) throw new Error(`has more than ${maxValues} strings, commas and brackets`);
  const text = decodeText(data);
  let value: Json;
  try {
    value = JSON.parse(text);
  } catch {
    throw new Error("is not valid JSON");
  }
  if (keysIn(value) !== keys) throw new Error("has a key twice in one object; give it once");
  return value;
}

export function jsonOrUndefined(data: Uint8Array, maxValues?: number): Json {
  try {
    return parseJson(data, maxValues);
  } catch {
    return undefined;
  }
}
