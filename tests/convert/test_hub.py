"""The real Hugging Face client against a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from speechrt.formats.model_folder import ModelFolder

COMMIT = "a" * 40
UNNEEDED = ["llm.rl.pt", "flow.decoder.estimator.fp32.onnx", "CosyVoice-BlankEN/model.safetensors"]


@pytest.fixture
def hub(checkpoint):
    files = {str(path.relative_to(checkpoint)): path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
    files |= {name: name.encode() for name in UNNEEDED}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition(f"/resolve/{COMMIT}/")[2]
            if "/tree/" in self.path:
                listing = [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
                body = json.dumps(listing).encode()
            else:
                info = {"id": "someone/tuned", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                body = files[name] if name else json.dumps(info).encode()
            self.send_response(200 if "someone/tuned" in self.path and name not in server.withheld else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            server.asked.add(name)
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.withheld = set(), set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def convert(hub, model, folder):
    # The client reads its settings when it is imported, so this needs a separate process.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "hf")}
    command = [sys.executable, "-m", "speechrt_app", "convert", "--model", model, "--out", folder / "out"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_only_the_needed_files_are_downloaded(hub, tmp_path, seeded_model):
    result = convert(hub, "someone/tuned", tmp_path)
    assert result.returncode == 0, result.stderr
    assert ModelFolder.open(tmp_path / "out").weights_hash == seeded_model.weights_hash
    assert "llm.pt" in hub.asked and not hub.asked & set(UNNEEDED)


@pytest.mark.parametrize("model", ["someone/unknown", "someone/tuned"])
def test_a_failed_download_is_one_error(hub, tmp_path, model):
    hub.withheld = {"flow.pt"}
    result = convert(hub, model, tmp_path)
    assert result.returncode == 2
    assert result.stderr.count("error:") == 1 and "Traceback" not in result.stderr
    assert "downloading it from Hugging Face failed" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "out").exists()
