// Counts the text against the server's limit. A text that is too long is kept whole, for the user to shorten.

import { $, report } from "./dom.js";

const number = (value) => value.toLocaleString("en");

// The server counts code points, of which a string's `length` may count one as two.
const textLength = () => [...$("text").value].length;

export const isTextTooLong = (limit) => textLength() > limit;

export function showTextLength(limit) {
  $("text").oninput = () => {
    const isTooLong = isTextTooLong(limit);
    const message = `The text is over the limit of ${number(limit)} characters. Shorten it, or speak it in parts.`;
    $("count").textContent = `${number(textLength())} of ${number(limit)} characters`;
    $("text").ariaInvalid = isTooLong;
    report("too-long", isTooLong ? message : "", true);
  };
  $("text").oninput();
}
