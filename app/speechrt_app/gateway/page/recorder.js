// Records the microphone, and releases it however the recording ends.

// A recording stops just short of the 30 s that a clip may last.
export const MAX_SECONDS = 29;
const TICK_MS = 200;

const CAUSES = {
  NotAllowedError: "The browser may not use the microphone. Allow it in this site’s settings, or choose a file.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
};

// Resolves to the recording once `signal` aborts, or to null if that came before the microphone opened.
// `onTick` gets the seconds so far.
export async function record(signal, onTick) {
  const microphone = await openMicrophone();
  let timer;
  try {
    if (signal.aborted) return null;
    const recorder = new MediaRecorder(microphone);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
    const startedAt = performance.now();
    signal.onabort = () => recorder.stop();
    recorder.start();
    onTick(0);
    timer = setInterval(() => {
      const seconds = (performance.now() - startedAt) / 1000;
      if (seconds >= MAX_SECONDS) recorder.stop();
      else onTick(seconds);
    }, TICK_MS);
    const recording = await recorded;
    return recording.size ? recording : null;
  } finally {
    clearInterval(timer);
    for (const track of microphone.getTracks()) track.stop();
  }
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("A browser records only on localhost or over HTTPS. Choose a file instead.");
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: true });
  } catch (error) {
    throw new Error(CAUSES[error.name] ?? "The microphone cannot be opened. Close any program that uses it, or choose a file.");
  }
}
