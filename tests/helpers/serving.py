"""Helpers for tests that run the real Triton."""

import json
import re
import signal
import subprocess
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from speechrt_app.serving.triton.addresses import Addresses
from speechrt_triton.settings import Settings

STAGES = ("llm", "flow", "vocoder")


def http(addresses, protocol, path, body=None):
    with closing(HTTPConnection(addresses.of(protocol), timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def settings_of(model_folder):
    """Returns the settings that the model in this folder would read from Triton."""
    config = text_format.Parse((model_folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    as_json = json.dumps(json_format.MessageToDict(config, preserving_proto_field_name=True))
    return Settings({"model_name": model_folder.name, "model_repository": str(model_folder), "model_config": as_json})


def gauges(addresses, model=None):
    """{(stage, name): value} from the metrics port. `model` names one repository in a user's own Triton."""
    label = f'model="{model}",' if model else ""
    text = http(addresses, "metrics", "/metrics")[1]
    found = re.findall(rf'speechrt_stage_(\w+)\{{{label}stage="(\w+)"\}} (\S+)', text)
    return {(stage, name): float(value) for name, stage, value in found}


def holds_nothing(addresses, model=None):
    now = gauges(addresses, model)
    return not any(now[stage, "requests"] for stage in ("frontend", *STAGES)) and not now["flow", "stream_blocks"]


def descendants(pid):
    children = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(FileNotFoundError, ProcessLookupError):  # a thread that has ended
            children += map(int, (task / "children").read_text().split())
    return children + [grandchild for child in children for grandchild in descendants(child)]


@contextmanager
def serve_command(program, *flags, **popen):
    """`speechrt serve` as a user starts and stops it."""
    addresses = Addresses.unused()
    ports = [f"--{protocol}-port={getattr(addresses, protocol)}" for protocol in ("http", "grpc", "metrics")]
    with subprocess.Popen([*program, "serve", *ports, *flags], stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            assert any("is ready" in line for line in process.stdout), "the server did not start"
            yield addresses, process
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(60)
