// Speaks the text: it sends the request, plays the audio as it arrives, and says how the speech ended.

import { streamSpeech } from "./api.js";
import { $, report } from "./dom.js";
import { Failure } from "./failures.js";
import { loadModel } from "./model.js";
import { clearNotices, warnOfNoVoice, warnOfTokenLimit, warnOfUnknownWords } from "./notices.js";
import { Player } from "./player.js";
import { offerDownload, offerReplay, showLive, showProgress } from "./result.js";
import { takeSpeakers } from "./sound.js";
import { SAMPLE_RATE, Take } from "./take.js";
import { isTextTooLong } from "./text.js";
import { loadVoices } from "./voices.js";

const MAX_RANDOM_SEED = 1_000_000;

// One press of Speak, from its request to the end of its playback.
class Speaking {
  #request = new AbortController();
  #take = new Take();
  #player = new Player();
  #hasAllAudio = false;

  async run() {
    takeSpeakers(() => this.#end("Stopped."));
    $("stop").onclick = () => this.#end("Stopped.");
    $("stop").disabled = false;
    clearNotices();
    report("status", "Waiting for audio…");
    try {
      await this.#speak();
      this.#end("Done.");
    } catch (failure) {
      this.#end(failure.message, true);
    }
  }

  async #speak() {
    const { signal } = this.#request;
    const model = await loadModel();
    signal.throwIfAborted();
    if (isTextTooLong(model.max_characters)) throw new Failure("Nothing was spoken, because the text is too long.");
    const body = requestBody();
    if (!body.voice) warnOfNoVoice();
    if (model.vocabulary) warnOfUnknownWords(body);
    const startedAt = performance.now();
    const { truncated } = await streamSpeech(body, signal, (bytes) => {
      if (!this.#take.seconds) {
        showLive(this.#take, this.#player, { firstAudioMs: performance.now() - startedAt, seed: body.seed });
        report("status", "Playing…");
      }
      this.#player.add(this.#take.add(bytes));
      showProgress();
    }).catch(explainMissingVoice);
    this.#hasAllAudio = true;
    if (truncated) warnOfTokenLimit();
    if (this.#take.seconds) offerDownload(!truncated);
    await this.#player.played;
  }

  #end(message, isError = false) {
    if (this.#request.signal.aborted) return;
    this.#request.abort();
    this.#player.close();
    const isCutShort = this.#take.seconds > 0 && !this.#hasAllAudio;
    if (isCutShort) offerDownload(false);
    if (this.#take.seconds) offerReplay();
    if (document.activeElement === $("stop")) $("speak").focus();
    $("stop").disabled = true;
    report("status", isCutShort ? `${message} The audio is incomplete.` : message, isError);
  }
}

// The page draws the random seed itself, so that it can show it for the user to repeat a take.
function requestBody() {
  return {
    input: $("text").value,
    voice: $("voice").value,
    instructions: $("instructions").value,
    language: $("language").value,
    speed: $("speed").valueAsNumber,
    seed: $("seed").value ? $("seed").valueAsNumber : Math.floor(Math.random() * MAX_RANDOM_SEED),
    sample_rate: SAMPLE_RATE,
  };
}

async function explainMissingVoice(failure) {
  if (failure.param !== "voice") throw failure;
  const name = $("voice").value;
  await loadVoices();
  throw new Failure(`The voice “${name}” is no longer on the server. Choose another.`);
}

$("say").onsubmit = (event) => {
  event.preventDefault();
  new Speaking().run();
};
