// The web page: it speaks text through the HTTP API, and saves uploaded or recorded voices.

import { Player } from "./player.js";

// A recording stops just short of the 30 s that a clip may last.
const MAX_RECORDING_MS = 29000;
const $ = (id) => document.getElementById(id);
let stopSpeaking = () => {};
let recorder = null;
let clip = null;

function report(id, text, isError = false) {
  $(id).textContent = text;
  $(id).classList.toggle("error", isError);
}

async function api(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/audio/${path}`, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(key ? "That API key is wrong." : "This server needs an API key.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function listVoices(chosen) {
  const { voices } = await (await api("voices")).json();
  const options = voices.map((name) => new Option(name, name, false, name === chosen));
  $("voice").replaceChildren(...(voices.length ? options : [new Option("none: add one below", "")]));
}

async function speak(player, signal) {
  const startedAt = performance.now();
  const body = JSON.stringify({
    input: $("text").value,
    voice: $("voice").value,
    speed: $("speed").valueAsNumber,
    instructions: $("instructions").value,
    response_format: "pcm",
    sample_rate: player.rate,
  });
  const response = await api("speech", { method: "POST", headers: { "content-type": "application/json" }, body, signal });
  const reader = response.body.getReader();
  for (let read; !(read = await reader.read()).done; ) {
    if (!player.seconds) $("first").textContent = `${Math.round(performance.now() - startedAt)} ms`;
    player.add(read.value);
    report("status", "Playing…");
    $("length").textContent = `${player.seconds.toFixed(1)} s`;
    $("gaps").textContent = player.gaps;
  }
  await player.played;
}

$("say").onsubmit = async (event) => {
  event.preventDefault();
  stopSpeaking();
  const player = new Player($("waveform"));
  const request = new AbortController();
  const finish = (text, isError) => {
    if (request.signal.aborted) return;
    request.abort();
    player.close();
    $("stop").disabled = true;
    report("status", text, isError);
  };
  stopSpeaking = () => finish("Stopped.");
  $("stop").disabled = false;
  for (const id of ["first", "length", "gaps"]) $(id).textContent = "–";
  report("status", "Waiting for audio…");
  await speak(player, request.signal).then(() => finish("Done."), (error) => finish(error.message, true));
};
$("stop").onclick = () => stopSpeaking();

$("file").onchange = () => {
  clip = $("file").files[0];
  report("voice-status", "");
};

$("record").onclick = async () => {
  if (recorder) return recorder.stop();
  try {
    if (!navigator.mediaDevices) throw new Error("a browser records only on localhost or over HTTPS");
    const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
    const timer = setTimeout(() => recorder.stop(), MAX_RECORDING_MS);
    recorder = new MediaRecorder(microphone);
    recorder.ondataavailable = ({ data }) => {
      clearTimeout(timer);
      microphone.getTracks().forEach((track) => track.stop());
      clip = data;
      recorder = null;
      $("file").value = "";
      $("record").textContent = "Record";
      report("voice-status", "Recorded. Give it a name, and save it.");
    };
    recorder.start();
    $("record").textContent = "Stop recording";
    report("voice-status", "Recording…");
  } catch (error) {
    report("voice-status", `Cannot record: ${error.message}`, true);
  }
};

$("add").onsubmit = async (event) => {
  event.preventDefault();
  if (!clip) return report("voice-status", "Choose a file, or record a clip.", true);
  const name = $("name").value.trim();
  const isTaken = [...$("voice").options].some((option) => option.value === name);
  if (isTaken && !confirm(`Replace the voice "${name}"?`)) return;
  const body = new FormData();
  body.set("name", name);
  body.set("ref_text", $("transcript").value);
  body.set("audio_sample", clip);
  try {
    const { voice, warnings } = await (await api("voices", { method: "POST", body })).json();
    await listVoices(voice.name);
    report("voice-status", [`Saved ${voice.name}.`, ...warnings.map((warning) => `Warning: ${warning}.`)].join("\n"));
  } catch (error) {
    report("voice-status", error.message, true);
  }
};

const start = () => listVoices().then(() => report("status", ""), (error) => report("status", error.message, true));
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  start();
};
start();
