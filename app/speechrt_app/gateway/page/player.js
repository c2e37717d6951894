// Playback starts, and resumes after a gap, this far ahead of the audio clock.
const LEAD_SECONDS = 0.05;
const SAMPLES_PER_PEAK = 120;

// Plays 16-bit PCM as it arrives, draws its waveform, and counts the gaps in playback.
export class Player {
  gaps = 0;
  seconds = 0;
  #context = new AudioContext({ sampleRate: 24000 });
  #peaks = [];
  #rest = new Uint8Array(0);
  #nextAt = 0;

  constructor(canvas) {
    this.canvas = canvas;
    this.#draw();
  }

  get rate() {
    return this.#context.sampleRate;
  }

  // Queues the bytes for playback. A network read may end in the middle of a sample, so an odd byte waits for the next.
  add(bytes) {
    const joined = new Uint8Array(this.#rest.length + bytes.length);
    joined.set(this.#rest);
    joined.set(bytes, this.#rest.length);
    const samples = Float32Array.from(new Int16Array(joined.buffer, 0, joined.length >> 1), (x) => x / 32768);
    this.#rest = joined.slice(2 * samples.length);
    if (!samples.length) return;

    const buffer = this.#context.createBuffer(1, samples.length, this.rate);
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    if (this.#nextAt <= this.#context.currentTime) {
      this.gaps += this.seconds > 0;
      this.#nextAt = Math.ceil((this.#context.currentTime + LEAD_SECONDS) * this.rate) / this.rate;
    }
    source.start(this.#nextAt);
    this.#nextAt += buffer.duration;
    this.seconds += buffer.duration;
    this.played = new Promise((resolve) => (source.onended = resolve));

    for (let at = 0; at < samples.length; at += SAMPLES_PER_PEAK) {
      this.#peaks.push(Math.max(...samples.subarray(at, at + SAMPLES_PER_PEAK).map(Math.abs)));
    }
    this.#draw();
  }

  close() {
    if (this.#context.state !== "closed") this.#context.close();
  }

  #draw() {
    const { width, height } = this.canvas;
    const pen = this.canvas.getContext("2d");
    const step = width / Math.max(this.#peaks.length, 800);
    pen.clearRect(0, 0, width, height);
    pen.fillStyle = getComputedStyle(this.canvas).color;
    this.#peaks.forEach((peak, index) => {
      const size = Math.max(1, peak * height);
      pen.fillRect(index * step, (height - size) / 2, Math.max(1, step), size);
    });
  }
}
