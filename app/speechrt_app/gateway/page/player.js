// Plays chunks of speech as they arrive, each starting on the sample after the one before.

import { SAMPLE_RATE } from "./take.js";

// Playback starts this far ahead of the audio clock. Each gap widens the lead, so a slow server causes fewer of them.
const FIRST_LEAD_SECONDS = 0.1;
const LEAD_GROWTH = 3;
const MAX_LEAD_SECONDS = 2;

export class Player {
  gaps = 0;
  // This resolves once the last chunk so far has been played.
  played = Promise.resolve();
  #context = new AudioContext({ sampleRate: SAMPLE_RATE });
  #leadSeconds = FIRST_LEAD_SECONDS;
  // The next chunk starts at this sample of the audio clock.
  #nextSample = null;

  // The seconds of audio that are queued and not yet played.
  get queuedSeconds() {
    return Math.max(0, this.#nextSample / SAMPLE_RATE - this.#context.currentTime);
  }

  add(samples) {
    const buffer = this.#context.createBuffer(1, samples.length, SAMPLE_RATE);
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    if (!this.queuedSeconds) {
      if (this.#nextSample !== null) {
        this.gaps += 1;
        this.#leadSeconds = Math.min(LEAD_GROWTH * this.#leadSeconds, MAX_LEAD_SECONDS);
      }
      this.#nextSample = Math.ceil((this.#context.currentTime + this.#leadSeconds) * SAMPLE_RATE);
    }
    source.start(this.#nextSample / SAMPLE_RATE);
    this.#nextSample += samples.length;
    this.played = new Promise((resolve) => (source.onended = resolve));
  }

  close() {
    this.#context.close();
  }
}
