// Puts every way in which a request can fail into the page's words.

// `code` and `param` are those of the API's error, if the server sent one.
export class Failure extends Error {
  constructor(message, { code, param } = {}) {
    super(message);
    Object.assign(this, { code, param });
  }
}

// The API's messages call its fields by these names, which mean nothing on the page.
const FIELD_NAMES = [
  [/^cannot read audio_sample as audio/, "this file is not audio that the server can read"],
  [/\b(?:audio_sample|reference audio)\b/, "the clip"],
  [/leave out the transcript, or choose a part with .*/, "clear the clip’s words, or use a shorter clip"],
  [/^instructions: String/, "the instruction"],
  [/^ref_text: String/, "the clip’s words"],
  [/^name: Field required/, "the voice needs a name"],
];

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!…]$/.test(text) ? "" : ".");
export const unreachable = () => new Failure("The server cannot be reached. Check that it is running, and try again.");
export const connectionLost = () => new Failure("The connection to the server was lost.");
export const notTheApi = () => new Failure("Something other than the speech server answered. Check any proxy in front of it.");

export function keyRefused(key) {
  return new Failure(key ? "That API key is wrong." : "This server needs an API key.", { code: "invalid_api_key" });
}

// Describes one of the API's errors.
export function fromApi(error) {
  if (error.code === "server_busy") return new Failure("The server is busy. Try again in a moment.");
  if (error.code === "server_unavailable") return new Failure("The server is starting or stopping. Try again in a moment.");
  const message = FIELD_NAMES.reduce((text, [name, words]) => text.replace(name, words), error.message);
  return new Failure(sentence(message), error);
}

// Describes a response that has an error status. Its body is not the API's JSON if a proxy wrote it.
export async function fromResponse(response) {
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message === "string") return fromApi(error);
  const { status } = response;
  if (status === 413) return new Failure("A proxy in front of the server refused the request as too large (HTTP 413).");
  const cause = status >= 502 && status <= 504 ? "A proxy could not reach the speech server" : "The request failed";
  return new Failure(`${cause} (HTTP ${status}). Check that the server is running, and try again.`);
}
