"""Downloads checkpoints from Hugging Face."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from speechrt.errors import ModelError, first_line

log = logging.getLogger(__name__)


def download(repository: str, patterns: Sequence[str]) -> Path:
    """Returns a local folder with the files that match. The hub client caches, resumes, and shows progress."""
    from huggingface_hub import snapshot_download

    log.info("fetching %s from Hugging Face", repository)
    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except Exception as error:  # Network, disk and hub errors share no base class.
        raise ModelError(
            f"{repository} is not a folder here, and downloading it from Hugging Face failed ({first_line(error)}); "
            "check the name and the connection, or pass a checkpoint folder"
        ) from None
