"""Gives Hatch the package's dependencies, and leaves out Triton where its wheel cannot be installed.

No environment marker tells the version of glibc, so a static list would install nothing at all on an old one.
"""

from __future__ import annotations

from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import platform_tags


def is_glibc_too_old_for_triton() -> bool:
    """True if this machine takes manylinux wheels, but not the manylinux_2_35 ones that nvidia-pytriton has."""
    tags = [tag for tag in platform_tags() if tag.startswith("manylinux")]
    return bool(tags) and not any(tag.startswith("manylinux_2_35_") for tag in tags)


class DependenciesHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        dependencies = self.config["dependencies"]
        if is_glibc_too_old_for_triton():
            dependencies = [line for line in dependencies if not line.startswith("nvidia-pytriton")]
        metadata["dependencies"] = dependencies
