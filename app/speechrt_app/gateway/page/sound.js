// Lets one thing use the speakers at a time, and keeps them silent when a recording starts.

let stopCurrent = () => {};

// Stops whatever is sounding. `stop` is called when the next sound begins.
export function takeSpeakers(stop = () => {}) {
  stopCurrent();
  stopCurrent = stop;
}

for (const audio of document.querySelectorAll("audio")) {
  const pause = () => audio.pause();
  audio.addEventListener("play", () => {
    if (stopCurrent !== pause) takeSpeakers(pause);
  });
}
