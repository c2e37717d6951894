"""The gateway's API keys."""

from __future__ import annotations

import os
import re
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import read_text

KEY_VARIABLE = "SPEECHRT_API_KEY"


def api_keys(file: Path | None) -> list[str]:
    """Returns the keys in `file` and in the environment. No flag takes a key, since other users could read it."""
    lines = [line.strip() for line in read_text(file).splitlines()] if file else []
    keys = [line for line in lines if line and not line.startswith("#")]
    if file and not keys:
        raise InputError(f"{file} holds no key; write one on each line")
    keys += os.environ.get(KEY_VARIABLE, "").replace(",", " ").split()
    if not all(re.fullmatch(r"[!#-&(-~]+", key) for key in keys):
        raise InputError("an API key has a space, a quote or a character beyond ASCII; write the key alone")
    return keys
