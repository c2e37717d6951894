import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from speechrt import Speech, SynthesisError
from speechrt.errors import BusyError, UnavailableError
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_client import GrpcClient, HttpClient, stream_script, wire_errors


def test_the_client_imports_no_torch():
    code = "import sys, speechrt_client.stream_script, speechrt.audio.decode; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("client_class", [GrpcClient, HttpClient])
def test_an_absent_server_is_one_clear_error(client_class):
    with pytest.raises(SynthesisError, match=r"no \w+ server answers at 127\.0\.0\.1"):
        client_class(Addresses.unused().of("grpc")).synthesize("Hello.")


@pytest.mark.parametrize(
    ("status", "message", "error_type"),
    [("502", "Bad Gateway", UnavailableError), ("503", "busy: full", BusyError), ("500", "it broke", SynthesisError)],
)
def test_a_proxy_without_its_server_counts_as_unavailable(status, message, error_type):
    assert type(wire_errors.http_error("url", status, message)) is error_type


def test_each_chunk_is_played_as_it_comes(monkeypatch):
    """A stand-in for sounddevice records what is played."""
    player = MagicMock()
    monkeypatch.setitem(sys.modules, "sounddevice", SimpleNamespace(OutputStream=lambda *_, **__: player))
    chunks = stream_script._played(Speech(np.zeros(size, np.float32), 24_000) for size in (3, 4))
    next(chunks)
    assert [len(call.args[0]) for call in player.write.call_args_list] == [3]
    list(chunks)
    assert [call[0] for call in player.method_calls] == ["start", "write", "write", "stop", "close"]
