// The published schemas that the verifier reads. The verifier's own files here are links into worker/typescript.

export { default as policySchema } from "./policy.schema.json";
export { default as resultSchema } from "./result.schema.json";
