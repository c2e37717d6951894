"""One phase's JSON file, which is whole after every figure, so that a part that dies loses nothing."""

import json

from speechrt.formats.files import replacing

_HEADLINES = ("first_audio_ms", "times_real_time", "underruns", "wall_ms", "gpu_ms")


class Results:
    def __init__(self, path):
        self._path = path

    def clear(self):
        self._path.write_text("{}")

    def write(self, part, **figures):
        parts = json.loads(self._path.read_bytes())
        parts[part] = parts.get(part, {}) | figures
        with replacing(self._path) as scratch:
            scratch.write_text(json.dumps(parts, indent=2))

    def summary(self, part):
        figures = json.loads(self._path.read_bytes())[part]
        lines = [f"{figures['status']} in {figures['seconds']:.0f} s"]
        for name, run in figures.items():
            if isinstance(run, dict):
                lines.append(f"    {name}: " + ", ".join(f"{key} {run[key]:.4g}" for key in _HEADLINES if key in run))
        return "\n".join(lines)
