// Shows the latest speech while it streams, and afterwards lets the user play it again, seek in it and download it.

import { $, clock, setAudio } from "./dom.js";
import { drawWaveform } from "./waveform.js";

const audio = $("speech");
let take = null;
// The player is set only while the speech plays for the first time.
let livePlayer = null;
let frame = 0;

export function showLive(newTake, player, { firstAudioMs, seed }) {
  take = newTake;
  livePlayer = player;
  setAudio(audio, null);
  $("first").textContent = `${Math.round(firstAudioMs)} ms`;
  $("used-seed").textContent = seed;
  $("play").disabled = $("seek").disabled = $("download").hidden = true;
  $("result").hidden = false;
}

export function showProgress() {
  $("length").textContent = `${take.seconds.toFixed(1)} s`;
  $("gaps").textContent = livePlayer.gaps;
  drawSoon();
}

// Offers the audio as a file, once no more of it will come.
export function offerDownload(isComplete) {
  setAudio(audio, take.wav());
  const download = isComplete ? "speech.wav" : "speech-incomplete.wav";
  Object.assign($("download"), { href: audio.src, download, hidden: false });
}

export function offerReplay() {
  livePlayer = null;
  $("seek").max = take.seconds;
  $("play").disabled = $("seek").disabled = false;
  drawSoon();
}

function drawSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

function draw() {
  if (!take) return;
  const position = livePlayer ? Math.max(0, take.seconds - livePlayer.queuedSeconds) : audio.currentTime;
  drawWaveform($("waveform"), take.peaks, position / take.seconds);
  $("position").textContent = `${clock(position)} / ${clock(take.seconds)}`;
  $("play").textContent = audio.paused ? "Play" : "Pause";
  $("seek").value = position;
  $("seek").ariaValueText = `${clock(position)} of ${clock(take.seconds)}`;
  if (livePlayer || !audio.paused) drawSoon();
}

// Playing is refused only if something else has interrupted it.
$("play").onclick = () => (audio.paused ? audio.play().catch(() => {}) : audio.pause());
$("seek").oninput = () => (audio.currentTime = $("seek").valueAsNumber);
audio.onplay = audio.onpause = audio.onseeking = drawSoon;
new ResizeObserver(drawSoon).observe($("waveform"));
matchMedia("(prefers-color-scheme: dark)").onchange = drawSoon;
