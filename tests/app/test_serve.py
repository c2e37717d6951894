import json
import os
import sys
from pathlib import Path

import pytest

from speechrt import ModelError
from speechrt_app.bench.gateway import measure_gateway
from speechrt_app.loading import deploy
from speechrt_app.triton.addresses import Addresses
from speechrt_app.triton.binary import triton_command
from speechrt_app.triton.server import TritonServer
from tests.serving import descendants, http, serve_command
from tests.support import SEEDED, eventually


def listening_hosts(port):
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return {row[1].split(":")[0][-8:] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")}


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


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
            for line in Path(f"/proc/{started[0]}/maps").read_text().splitlines()
            if "shm/speechrt" in line
        }
    assert process.returncode == 0
    assert len(started) > 5 and not any(map(is_running, started))
    assert regions and not any(map(os.path.exists, regions))


def test_triton_stops_when_its_launcher_is_killed(tmp_path):
    place = os.environ | {"TMPDIR": str(tmp_path)}
    with serve_command([sys.executable, "-m", "speechrt_app"], "--model", SEEDED, "--one-process", env=place) as (
        _,
        process,
    ):
        started = descendants(process.pid)
        process.kill()
        eventually(lambda: not any(map(is_running, started)))


def test_a_tritonserver_on_path_is_preferred_and_its_failure_is_quoted(tmp_path, monkeypatch):
    program = tmp_path / "tritonserver"
    program.write_text("#!/bin/sh\necho 'error: creating server: no backend'\nexit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert triton_command(tmp_path)[0] == [str(program)]
    server = TritonServer(deploy(SEEDED, "torch", "fp32", False, None, None), Addresses.unused())
    with pytest.raises(ModelError, match="Triton did not start: error: creating server: no backend"), server:
        pass
