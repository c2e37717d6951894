// The clip of a new voice, which the user records or chooses, and can hear before saving it.

import { $, clock, report, setAudio } from "./dom.js";
import { MAX_SECONDS, record } from "./recorder.js";
import { takeSpeakers } from "./sound.js";

export let clip = null;
// This stops the recording. It is set from the press of Record until the microphone is released.
let recording = null;

export function setClip(blob, label = "") {
  clip = blob;
  setAudio($("preview"), blob);
  $("clip-name").textContent = label;
  $("chosen").hidden = !blob;
  $("preview").hidden = false;
  $("voice-notices").replaceChildren();
}

function showRecording(isRecording) {
  $("record").textContent = isRecording ? "Stop recording" : "Record";
  $("record").classList.toggle("danger", isRecording);
  $("choose").disabled = $("save").disabled = isRecording;
  $("timer").hidden = true;
}

function showTimer(seconds) {
  $("timer").textContent = `${clock(seconds)} / ${clock(MAX_SECONDS)}`;
  $("timer").hidden = false;
  report("voice-status", "Recording…");
}

async function recordClip() {
  recording = new AbortController();
  takeSpeakers();
  setClip(null);
  showRecording(true);
  report("voice-status", "Waiting for the microphone…");
  try {
    setClip(await record(recording.signal, showTimer), "Your recording");
    report("voice-status", clip ? "Recorded. Listen to it, give it a name, and save it." : "Nothing was recorded.");
  } catch (error) {
    report("voice-status", error.message, true);
  } finally {
    recording = null;
    showRecording(false);
  }
}

$("record").onclick = (event) => {
  // The second click of a double click would undo the first.
  if (event.detail > 1) return;
  if (recording) recording.abort();
  else recordClip();
};

$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  const [file] = $("file").files;
  if (!file) return;
  setClip(file, file.name);
  report("voice-status", "");
  // Choosing the same file again then counts as a change.
  $("file").value = "";
};

// The server reads more formats than a browser plays, so only the server refuses a file.
$("preview").onerror = () => ($("preview").hidden = true);
