// Keeps untrusted text inert in terminals and logs.

// Control characters, line separators and bidirectional overrides. JSON.stringify escapes only some of them.
const ACTIVE = /[\u0000-\u001f\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g;

/** JSON on one line stays JSON, with the same value. */
export const inert = (text: string): string =>
  text.replace(ACTIVE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);

export const quoted = (text: string, limit: number): string =>
  inert(JSON.stringify(text.slice(0, limit))) + (text.length > limit ? "..." : "");
