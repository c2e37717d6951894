"""What `serve` says on a machine that has no Triton."""

import platform
import sys

import pytest

from speechrt import ModelError
from speechrt_app.serving.triton.binary import require_triton


@pytest.fixture(autouse=True)
def no_triton(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pytriton", None)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("glibc", "remedy"),
    [
        ("2.34", "has 2.34; serve with Docker (docker/compose.yaml), or put a tritonserver on PATH"),
        ("2.35", "run `pip install nvidia-pytriton`"),
    ],
)
def test_serve_gives_the_remedy_before_it_looks_for_the_model(speechrt, monkeypatch, glibc, remedy):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    code, _, error = speechrt("serve", "--model", "./no such model")
    assert code == 2 and remedy in error


def test_a_tritonserver_on_path_is_enough(tmp_path):
    with pytest.raises(ModelError, match="tritonserver on PATH"):
        require_triton()
    (tmp_path / "tritonserver").touch(0o755)
    require_triton()
