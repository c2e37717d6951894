// Warns that speech may not be what the user wanted, although its request succeeded.

import { checkSpeech } from "./api.js";
import { $, addNotice } from "./dom.js";

const MAX_LISTED_WORDS = 8;
// The check of any earlier request is out of date, and its answer is dropped.
let latestBody = null;

export function clearNotices() {
  latestBody = null;
  $("notices").replaceChildren();
}

export function warnOfNoVoice() {
  addNotice("notices", "There is no voice yet, so the model makes one up, which may sound poor.");
}

export function warnOfTokenLimit() {
  addNotice("notices", "The model hit its token limit, so words may be missing. Try another seed, or shorter sentences.");
}

export async function warnOfUnknownWords(body) {
  latestBody = body;
  // Whatever makes the check fail is reported by the speech request, which has the same body.
  const unknown = (await checkSpeech(body).catch(() => null))?.unknown_words;
  if (!unknown || body !== latestBody) return;
  warn("The text", unknown.input, "It will skip or garble them.");
  warn("This voice’s transcript", unknown.ref_text, "Save the voice again without it.");
}

function warn(subject, words, consequence) {
  if (!words.length) return;
  const more = words.length > MAX_LISTED_WORDS ? ` and ${words.length - MAX_LISTED_WORDS} more` : "";
  const listed = words.slice(0, MAX_LISTED_WORDS).join(", ") + more;
  addNotice("notices", `${subject} has words that this model does not know: ${listed}. ${consequence}`);
}
