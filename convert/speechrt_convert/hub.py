"""Downloads checkpoints from Hugging Face or ModelScope."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from speechrt.errors import ModelError, first_line
from speechrt_convert.sources import MODELSCOPE

log = logging.getLogger(__name__)


def download(name: str, patterns: Sequence[str]) -> Path:
    """Returns a local folder with the files that match. The hub client caches, resumes, and shows progress.

    The name is a repository's id. It may end in `@` and a branch, a tag or a commit.
    """
    if name.startswith(MODELSCOPE):
        return _download_from_modelscope(name, patterns)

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
    """Returns the name with the commit that `download` took for it, if the hub's client tells.

    Hugging Face's client names a snapshot after its commit, and ModelScope's after the branch or tag.
    """
    return name if name.startswith(MODELSCOPE) else f"{name.partition('@')[0]}@{snapshot.name}"


def _download_from_modelscope(name: str, patterns: Sequence[str]) -> Path:
    """Falls back on the client's cache if the hub is out of reach, as Hugging Face's client does by itself."""
    from huggingface_hub import constants

    try:
        from modelscope_hub import HubApi
        from modelscope_hub.errors import NetworkError
    except ImportError:
        raise ModelError(f"{name} needs ModelScope's client; run `pip install modelscope-hub`") from None

    repository, _, revision = name.removeprefix(MODELSCOPE).partition("@")

    def fetch(is_offline: bool) -> Path:
        return HubApi().download_repo(
            repository, "model", revision=revision or None, allow_patterns=list(patterns), local_files_only=is_offline
        )

    log.info("fetching %s from ModelScope", repository)
    try:
        try:
            return fetch(constants.HF_HUB_OFFLINE)
        except NetworkError:
            with suppress(Exception):  # With no cached copy, the network's error is the one to report.
                cached = fetch(is_offline=True)
                log.warning("ModelScope cannot be reached, so the copy in %s is used", cached)
                return cached
            raise
    except Exception as error:  # Network, disk and hub errors share no base class.
        raise ModelError(
            f"downloading {repository} from ModelScope failed ({first_line(error)}); "
            "check the name and the connection, or pass a checkpoint folder"
        ) from None
