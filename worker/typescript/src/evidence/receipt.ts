// The receipt: an Ed25519 signature, in a DSSE envelope, over the result with its output sealed.

import { createHash, createHmac, createPublicKey, verify } from "node:crypto";
import { isObject, type Json } from "./shape.js";

const PAYLOAD_TYPE = "application/vnd.humanwork.sandbox-receipt.v1+json";
const SEALED = [
  "changes", "egress", "inputHash", "message", "outputs", "payload", "skippedOutputs",
  "stderr", "stderrBase64", "stdout", "stdoutBase64", "treeHashAfter", "treeHashBefore",
];

/** RFC 8785 is JSON.stringify with sorted keys. */
export function canonical(value: Json): string {
  if (Array.isArray(value)) return `[${value.map(canonical).join(",")}]`;
  // JSON.parse reads 1e999 as Infinity, which must not pass for the null that JSON.stringify makes of it.
  if (!isObject(value)) return typeof value === "number" ? String(value) : JSON.stringify(value);
  const members = Object.keys(value).sort().map((key) => `${JSON.stringify(key)}:${canonical(value[key])}`);
  return `{${members.join(",")}}`;
}

export const digest = (data: string | Buffer): string => `sha256:${createHash("sha256").update(data).digest("hex")}`;

/** Node skips what is not base64. Only one spelling of the bytes is accepted here. */
export function fromBase64(text: string): Buffer | undefined {
  const bytes = Buffer.from(text, "base64");
  return bytes.toString("base64") === text ? bytes : undefined;
}

/** A salted digest that stands for a value in a receipt. A null stays null. */
export function seal(name: string, value: Json, nonce: string): string | null {
  if (value === null) return null;
  try {
    return `hmac-sha256:${createHmac("sha256", nonce).update(`${name}:${canonical(value)}`).digest("hex")}`;
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    return "nested too deeply to have been signed";
  }
}

/** A field of the result as the receipt holds it. */
export function asSigned(name: string, value: Json, nonce: string): Json {
  if (value === null) return null;
  if (name === "cleanupRetry") return { ...value, cause: seal("cleanupRetry.cause", value.cause, nonce) };
  return SEALED.includes(name) ? seal(name, value, nonce) : value;
}

/** The signed statement, or the code of the violation. */
export function open(
  receipt: Json,
  trustedKeys: string[],
  payloadType = PAYLOAD_TYPE,
): Buffer | "receipt_invalid" | "receipt_untrusted" {
  if (receipt.payloadType !== payloadType) return "receipt_invalid";
  const [{ keyid, sig }] = receipt.signatures;
  const keys = trustedKeys.map((key) => Buffer.from(key.slice("ed25519:".length), "base64"));
  const raw = keys.find((key) => digest(key) === keyid);
  if (!raw) return "receipt_untrusted";
  const [payload, signature] = [fromBase64(receipt.payload), fromBase64(sig)];
  if (!payload || !signature) return "receipt_invalid";
  const key = createPublicKey({ format: "jwk", key: { kty: "OKP", crv: "Ed25519", x: raw.toString("base64url") } });
  const head = Buffer.from(`DSSEv1 ${payloadType.length} ${payloadType} ${payload.length} `);
  return verify(null, Buffer.concat([head, payload]), key, signature) ? payload : "receipt_invalid";
}
