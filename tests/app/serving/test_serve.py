import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from speechrt import ModelError
from speechrt_app.bench.gateway import measure_gateway
from speechrt_app.loading import LoadOptions, deploy
from speechrt_app.serving.keys import api_keys
from speechrt_app.serving.triton import reaper, server
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.binary import triton_command
from speechrt_app.serving.triton.watchdog import is_running
from tests.helpers.serving import descendants, http, serve_command
from tests.support import SEEDED, eventually


def listening_hosts(port):
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return {row[1].split(":")[0][-8:] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")}


def test_offline_onnx_on_loopback_and_a_clean_stop(odd_model):
    flags = ["--model", str(odd_model.path), "--backend", "onnx", "--offline", "--one-process"]
    with serve_command([sys.executable, "-m", "speechrt_app"], *flags) as (addresses, process):
        body = json.dumps(
            {"inputs": [{"name": "target_text", "shape": [1, 1], "datatype": "BYTES", "data": ["Hello."]}]}
        )
        status, answer = http(addresses, "http", "/v2/models/cosyvoice3/infer", body)
        assert status == 200 and len(json.loads(answer)["outputs"][0]["data"]) > 10_000
        gateway = process.stdout.readline().rpartition("//")[2].strip()
        assert measure_gateway(gateway, 1)["first_audio_ms"] > 0
        for port in (addresses.http, addresses.grpc, addresses.metrics, int(gateway.partition(":")[2])):
            assert listening_hosts(port) == {"0100007F"}
        started = descendants(process.pid)
        regions = {
            line.split()[5]
            for line in Path(f"/proc/{started[1]}/maps").read_text().splitlines()
            if "shm/speechrt" in line
        }
    assert process.returncode == 0
    assert len(started) == 6 and not any(map(is_running, started))
    assert regions and not any(map(os.path.exists, regions))


def test_a_tritonserver_on_path_is_preferred_and_its_failure_is_quoted(tmp_path, monkeypatch):
    program = tmp_path / "tritonserver"
    program.write_text("#!/bin/sh\necho 'error: creating server: no backend'\nexit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert triton_command(tmp_path)[0] == [str(program)]
    triton = server.TritonServer(deploy(LoadOptions(SEEDED, backend="torch", precision="fp32")), Addresses.unused())
    with pytest.raises(ModelError, match="Triton did not start: error: creating server: no backend"), triton:
        pass


def test_a_reaper_that_never_exits_is_killed_with_its_children(tmp_path, monkeypatch):
    stuck = tmp_path / "reaper.py"
    stuck.write_text("import os, time\nos.fork()\ntime.sleep(100)\n")
    monkeypatch.setattr(reaper, "__file__", str(stuck))
    monkeypatch.setattr(server, "_REAP_SECONDS", 0.2)
    triton = server.TritonServer(deploy(LoadOptions(SEEDED, backend="torch", precision="fp32")), Addresses.unused())
    triton.answers_ready = lambda: True
    before = set(descendants(os.getpid()))
    with triton:
        eventually(lambda: len(set(descendants(os.getpid())) - before) == 2)
        started = set(descendants(os.getpid())) - before
    eventually(lambda: not any(map(is_running, started)), 10)


def test_a_stopped_reaper_cleans_up_when_the_launcher_is_killed(tmp_path):
    (folder := tmp_path / "run").mkdir()
    command = [sys.executable, reaper.__file__, str(folder), f"speechrt_test_{os.getpid()}_", "sleep", "100"]
    launch = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=-1, start_new_session=True).wait()"
    with subprocess.Popen([sys.executable, "-c", launch, *command]) as launcher:
        eventually(lambda: len(descendants(launcher.pid)) == 2)
        started = descendants(launcher.pid)
        os.kill(started[0], signal.SIGSTOP)
        launcher.kill()
    eventually(lambda: not any(map(is_running, started)), 10)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("flags", "keys", "cause"),
    [
        ("--host 0.0.0.0", "", "set SPEECHRT_API_KEY"),
        ("--api-key-file keys", "# none yet\n", "holds no key"),
        ("--api-key-file keys", 'KEY = "a"', "write the key alone"),
        ("--max-requests 0", "", "--max-requests is 0"),
        ("--idle-seconds nan", "", "--idle-seconds is nan"),
    ],
)
def test_it_refuses_before_it_listens_or_builds(speechrt, tmp_path, monkeypatch, flags, keys, cause):
    monkeypatch.delenv("SPEECHRT_API_KEY", raising=False)
    (tmp_path / "keys").write_text(keys)
    code, _, error = speechrt("serve", "--model", "no/such", *flags.split())
    assert code == 2 and cause in error


def test_a_key_file_as_windows_saves_it(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEECHRT_API_KEY", "c, d\n")
    (tmp_path / "keys").write_bytes("a \r\n\r\n# old\r\nb".encode("utf-8-sig"))
    assert api_keys(tmp_path / "keys") == ["a", "b", "c", "d"]
