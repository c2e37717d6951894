"""Finds a `tritonserver`, and sets up the environment in which its Python backend sees our packages."""

from __future__ import annotations

import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np

from speechrt.errors import ModelError

#: The wheels of nvidia-pytriton need this version of glibc.
_WHEEL_GLIBC = (2, 35)


def require_triton() -> None:
    """Raises `ModelError` if there is no Triton to serve with."""
    if not shutil.which("tritonserver"):
        _wheel_folder()


def triton_command(run_folder: Path) -> tuple[list[str], dict[str, str]]:
    """Returns the command and environment of the `tritonserver` on PATH, or else of the nvidia-pytriton wheel's."""
    # The backend picks its site-packages by the first Python on PATH, and ignores PYTHONPATH.
    environment = _prepend(dict(os.environ), "PATH", str(Path(sys.executable).parent))
    if installed := shutil.which("tritonserver"):
        return [installed], environment

    root = _wheel_folder()
    stub = root / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    # The wheel keeps its stubs apart from its backend. Links join them, and keep their relative library paths working.
    backend = run_folder / "backends" / "python"
    backend.mkdir(parents=True)
    for file in (stub, *(root / "backends" / "python").glob("*.*")):
        (backend / file.name).symlink_to(file)
    # Without this the stub would load the system's libpython.
    environment = _prepend(environment, "LD_LIBRARY_PATH", sysconfig.get_config_var("LIBDIR"))
    return [str(root / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"], environment


def _wheel_folder() -> Path:
    """Returns the folder of the Triton in the nvidia-pytriton wheel, or raises if it is missing or would not work."""
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        library, version = platform.libc_ver()
        if library == "glibc" and tuple(map(int, version.split(".")[:2])) < _WHEEL_GLIBC:
            raise ModelError(
                f"Triton's wheel needs glibc 2.35, and this machine has {version}; "
                "serve with Docker (docker/compose.yaml), or put a tritonserver on PATH"
            )
        raise ModelError("there is no tritonserver on PATH; run `pip install nvidia-pytriton`, which needs Linux")
    if int(np.__version__.split(".")[0]) >= 2:
        raise ModelError(f"nvidia-pytriton corrupts tensors with numpy {np.__version__}; run `pip install 'numpy<2'`")
    return Path(package.origin).parent / "tritonserver"


def _prepend(environment: dict[str, str], name: str, folder: str) -> dict[str, str]:
    return environment | {name: os.pathsep.join(filter(None, (folder, environment.get(name))))}
