"""Downloads checkpoints from Hugging Face."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from speechrt.errors import ModelError, first_line

log = logging.getLogger(__name__)


def download(name: str, patterns: Sequence[str]) -> Path:
    """Returns a local folder with the files that match. The hub client caches, resumes, and shows progress.

    The name is a repository's id. It may end in `@` and a branch, a tag or a commit.
    """
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    log.info("fetching %s from Hugging Face", name)
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))
    except Exception as error:  # Network, disk and hub errors share no base class.
        raise ModelError(
            f"{name} is not a folder here, and downloading it from Hugging Face failed ({first_line(error)}); "
            "check the name and the connection, or pass a checkpoint folder"
        ) from None


def at_commit(name: str, snapshot: Path) -> str:
    """Returns the name with the commit that `download` took for it. The hub client names a snapshot after that."""
    return f"{name.partition('@')[0]}@{snapshot.name}"
