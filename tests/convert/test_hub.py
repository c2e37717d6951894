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

COMMIT, TAGGED_COMMIT = "a" * 40, "b" * 40
UNNEEDED = ["llm.rl.pt", "flow.decoder.estimator.fp32.onnx", "CosyVoice-BlankEN/model.safetensors"]


@pytest.fixture
def hub(checkpoint):
    files = {str(path.relative_to(checkpoint)): path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
    files |= {name: name.encode() for name in UNNEEDED}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            commit = next((commit for ref, commit in server.commits.items() if ref in self.path), None)
            if "/revision/main" in self.path:
                server.commits["/main"] = server.next_main
            if "/tree/" in self.path:
                listing = [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
                body = json.dumps(listing).encode()
            else:
                info = {"id": "someone/tuned", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                body = files[name] if name else json.dumps(info).encode()
            self.send_response(200 if "someone/tuned" in self.path and commit and name not in server.withheld else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            server.asked.add(name)
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.withheld = set(), set()
        server.commits = {"/main": COMMIT, "/v1": TAGGED_COMMIT, COMMIT: COMMIT, TAGGED_COMMIT: TAGGED_COMMIT}
        # The main branch moves to this commit once a client has asked where it is.
        server.next_main = COMMIT
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def convert(hub, model, folder, **variables):
    """Converts into a home at `folder / "out"`."""
    # The client reads its settings when it is imported, so this needs a separate process.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "hf")}
    environment |= {"SPEECHRT_HOME": str(folder / "out"), **variables}
    command = [sys.executable, "-m", "speechrt_app", "convert", "--model", model, "--export"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_only_the_needed_files_are_downloaded_and_all_from_one_commit(hub, tmp_path, seeded_model):
    hub.next_main = TAGGED_COMMIT
    result = convert(hub, "someone/tuned", tmp_path)
    assert result.returncode == 0, result.stderr
    model = ModelFolder.open(tmp_path / "out/someone--tuned")
    assert (model.weights_hash, model.origin) == (seeded_model.weights_hash, f"someone/tuned@{COMMIT}")
    assert [folder.name for folder in tmp_path.glob("hf/hub/*/snapshots/*")] == [COMMIT]
    assert "llm.pt" in hub.asked and not hub.asked & set(UNNEEDED)


def test_a_revision_is_downloaded_into_a_folder_of_its_own_and_its_commit_is_recorded(hub, tmp_path):
    result = convert(hub, "someone/tuned@v1", tmp_path)
    assert result.returncode == 0, result.stderr
    (folder,) = tmp_path.glob("out/someone--tuned@v1-*")
    assert ModelFolder.open(folder).origin == f"someone/tuned@{TAGGED_COMMIT}"


@pytest.mark.slow
def test_a_downloaded_model_loads_offline(hub, tmp_path):
    assert convert(hub, "someone/tuned", tmp_path).returncode == 0
    hub.asked.clear()
    result = convert(hub, "someone/tuned", tmp_path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0 and "is current" in result.stdout and not hub.asked, result.stderr


@pytest.mark.parametrize("model", ["someone/unknown", "someone/tuned"])
def test_a_failed_download_is_one_error(hub, tmp_path, model):
    hub.withheld = {"flow.pt"}
    result = convert(hub, model, tmp_path)
    assert result.returncode == 2
    assert result.stderr.count("error:") == 1 and "Traceback" not in result.stderr
    assert "downloading it from Hugging Face failed" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "out").exists()
