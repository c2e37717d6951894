// Helpers for the page's elements. They set text only, so nothing from a user or the server becomes markup.

export const $ = (id) => document.getElementById(id);

export function report(id, text, isError = false) {
  // A screen reader would announce an unchanged message again.
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).classList.toggle("error", isError);
}

export const showFailure = (failure) => report("status", failure.message, true);

export function addNotice(id, text) {
  $(id).append(Object.assign(document.createElement("p"), { className: "notice", textContent: text }));
}

// Asks a question in a dialog, and resolves to whether the user chose `action`.
export function ask(question, action) {
  $("question-text").textContent = question;
  $("yes").textContent = action;
  $("question").returnValue = "";
  $("question").showModal();
  return new Promise((resolve) => ($("question").onclose = () => resolve($("question").returnValue === "yes")));
}

// Gives an audio element a blob to play, or with null nothing, and frees the blob that it had.
export function setAudio(audio, blob) {
  audio.pause();
  URL.revokeObjectURL(audio.src);
  if (blob) audio.src = URL.createObjectURL(blob);
  else audio.removeAttribute("src");
  audio.load();
}

export function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}
