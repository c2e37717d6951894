// The audio of one request, which is kept so that it can be drawn, played again and downloaded.

export const SAMPLE_RATE = 24000;
const SAMPLES_PER_PEAK = 120;
const WAV_HEADER_BYTES = 44;

export class Take {
  // Each peak is the loudest of a few milliseconds of samples, from 0 to 1.
  peaks = [];
  #chunks = [];
  #length = 0;

  get seconds() {
    return this.#length / SAMPLE_RATE;
  }

  // Keeps a chunk of 16-bit PCM, and returns its samples as floats.
  add(bytes) {
    const samples = Float32Array.from(new Int16Array(bytes.buffer), (sample) => sample / 32768);
    this.#chunks.push(bytes);
    this.#length += samples.length;
    for (let at = 0; at < samples.length; at += SAMPLES_PER_PEAK) {
      this.peaks.push(Math.max(...samples.subarray(at, at + SAMPLES_PER_PEAK).map(Math.abs)));
    }
    return samples;
  }

  wav() {
    const size = 2 * this.#length;
    const [pcmFormat, channels, bytesPerSample] = [1, 1, 2];
    const format = [
      Uint16Array.of(pcmFormat, channels),
      Uint32Array.of(SAMPLE_RATE, bytesPerSample * SAMPLE_RATE),
      Uint16Array.of(bytesPerSample, 8 * bytesPerSample),
    ];
    const header = ["RIFF", Uint32Array.of(WAV_HEADER_BYTES - 8 + size), "WAVEfmt ", Uint32Array.of(16), ...format];
    return new Blob([...header, "data", Uint32Array.of(size), ...this.#chunks], { type: "audio/wav" });
  }
}
