// The list of voices, in which the user picks one, hears its clip or removes it.

import { deleteVoice, getClip, getVoices } from "./api.js";
import { $, ask, report, setAudio, showFailure } from "./dom.js";

const audio = $("voice-clip");
let savedNames = [];

export async function loadVoices(wanted) {
  const { voices, uploaded_voices } = await getVoices();
  savedNames = uploaded_voices.map((voice) => voice.name);
  const asked = wanted ?? $("voice").value;
  // The server lists a model's speakers last, so one is preselected only if there is no other voice.
  const chosen = voices.includes(asked) ? asked : voices[0];
  const presets = voices.filter((name) => !savedNames.includes(name));
  const groups = [group("Built in", presets, chosen), group("Saved", savedNames, chosen)].filter((one) => one.children.length);
  $("voice").replaceChildren(...(voices.length ? groups : [new Option("No voice yet", "")]));
  $("welcome").hidden = voices.length > 0;
  showChosen();
}

function group(label, names, chosen) {
  const element = Object.assign(document.createElement("optgroup"), { label });
  element.append(...names.map((name) => new Option(name, name, false, name === chosen)));
  return element;
}

function showChosen() {
  setAudio(audio, null);
  $("hear").disabled = !$("voice").value;
  $("remove").hidden = !savedNames.includes($("voice").value);
}

async function hear() {
  if (!audio.paused) return audio.pause();
  const name = $("voice").value;
  const clip = await getClip(name);
  if (name !== $("voice").value) return;
  setAudio(audio, clip);
  // Playing is refused only if something else has interrupted it.
  audio.play().catch(() => {});
}

async function remove() {
  const name = $("voice").value;
  if (!(await ask(`Remove the voice “${name}”? Everyone who uses this server will lose it.`, "Remove"))) return;
  await deleteVoice(name);
  await loadVoices();
  report("status", `Removed ${name}.`);
  $("voice").focus();
}

$("voice").onchange = showChosen;
$("hear").onclick = () => hear().catch(showFailure);
$("remove").onclick = () => remove().catch(showFailure);
audio.onplay = audio.onpause = audio.onemptied = () => ($("hear").textContent = audio.paused ? "Hear clip" : "Stop clip");
