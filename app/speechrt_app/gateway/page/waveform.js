// Draws a waveform as bars, of which those that have been played are solid.

const BAR_PIXELS = 2;
const STEP_PIXELS = 4;
// Quiet speech is scaled up to fill the height, but no further than this peak would be.
const QUIETEST_PEAK = 0.1;

export function drawWaveform(canvas, peaks, playedShare) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.fillStyle = getComputedStyle(canvas).color;
  const count = Math.floor(width / STEP_PIXELS);
  const bars = Array.from({ length: count }, (_, bar) => {
    const start = Math.floor((bar * peaks.length) / count);
    const end = Math.ceil(((bar + 1) * peaks.length) / count);
    return Math.max(0, ...peaks.slice(start, end));
  });
  const scale = (0.8 * height) / Math.max(QUIETEST_PEAK, ...bars);
  bars.forEach((peak, bar) => {
    const size = Math.max(BAR_PIXELS, peak * scale);
    pen.globalAlpha = bar < playedShare * count ? 1 : 0.4;
    pen.fillRect(bar * STEP_PIXELS + 1, (height - size) / 2, BAR_PIXELS, size);
  });
}
