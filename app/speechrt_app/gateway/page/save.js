// Saves the clip as a voice. The server says whether the name is taken, since this tab's list may be out of date.

import { saveVoice } from "./api.js";
import { clip, setClip } from "./clip.js";
import { $, addNotice, ask, report } from "./dom.js";
import { Failure, sentence } from "./failures.js";
import { loadModel } from "./model.js";
import { loadVoices } from "./voices.js";

async function save() {
  if (!clip) throw new Failure("Record a clip or choose a file first.");
  const { max_clip_bytes: maxBytes } = await loadModel();
  if (clip.size > maxBytes) throw new Failure(`The file is over ${maxBytes / 2 ** 20} MiB. Use a clip of 3 to 10 seconds.`);
  const saved = await send(false).catch(offerToReplace);
  if (!saved) return report("voice-status", "Not saved. Give this voice another name.");
  $("add").reset();
  setClip(null);
  for (const warning of saved.warnings) addNotice("voice-notices", sentence(warning));
  // The voice is saved even if the list cannot be loaded now.
  await loadVoices(saved.voice.name).catch((failure) => addNotice("voice-notices", failure.message));
  report("voice-status", `Saved ${saved.voice.name}. Press Speak to hear it.`);
}

async function offerToReplace(failure) {
  if (failure.code !== "voice_exists") throw failure;
  report("voice-status", "");
  const question = `There is already a voice called “${$("name").value.trim()}”. Replace it with this clip?`;
  return (await ask(question, "Replace")) ? send(true) : null;
}

async function send(replace) {
  const body = new FormData();
  body.set("name", $("name").value.trim());
  body.set("ref_text", $("transcript").value);
  body.set("audio_sample", clip);
  body.set("replace", replace);
  showProgress(0);
  try {
    return await saveVoice(body, showProgress);
  } finally {
    $("progress").hidden = true;
  }
}

function showProgress(share) {
  $("progress").hidden = false;
  // A bar without a value shows work of unknown length.
  if (share < 1) $("progress").value = share;
  else $("progress").removeAttribute("value");
  report("voice-status", share < 1 ? "Uploading the clip…" : "Checking the clip…");
}

$("add").onsubmit = async (event) => {
  event.preventDefault();
  const focused = document.activeElement;
  $("add-fields").disabled = true;
  await save().catch((failure) => report("voice-status", failure.message, true));
  $("add-fields").disabled = false;
  // Disabling the form took the keyboard's place in the page away.
  if (document.activeElement.matches("body, dialog *")) focused.focus();
};
