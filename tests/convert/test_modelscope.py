"""ModelScope's real client against a stand-in hub on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from speechrt import ModelError
from speechrt_app.loading import converted
from speechrt_convert.sources import resolve

MODEL = "modelscope://someone/tuned"


@pytest.fixture
def hub(pristine_checkpoint, tmp_path, monkeypatch):
    pytest.importorskip("modelscope_hub.config").set_default_config(None)  # It then reads the variables again.
    paths = [path for path in pristine_checkpoint.rglob("*") if path.is_file()]
    files = {str(path.relative_to(pristine_checkpoint)): path.read_bytes() for path in paths}
    files |= {"llm.rl.pt": b"unneeded", "llm.safetensors": b"unneeded"}
    listing = [
        {"Path": name, "Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
        for name, content in files.items()
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            query = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
            if name := query.get("FilePath"):
                server.asked.append((name, query["Revision"]))
            body = files[name] if name else json.dumps({"Code": 200, "Data": {"Files": listing}}).encode()
            self.send_response(200 if "/someone/tuned/" in self.path else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        for name in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME", "SPEECHRT_HOME"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_downloaded_and_only_once(hub, seeded_model, pristine_checkpoint, monkeypatch):
    name, fine_tune = f"{MODEL}@v1", {"flow": pristine_checkpoint / "flow.pt"}
    model = converted(name, fine_tune=fine_tune)
    assert (model.weights_hash, model.origin) == (seeded_model.weights_hash, name)
    assert model.parts["llm"] == f"llm.pt of {name}"
    assert sorted(pair for pair in hub.asked if pair[0].endswith((".pt", ".safetensors"))) == [
        ("hift.pt", "v1"),
        ("llm.pt", "v1"),
    ]
    hub.asked.clear()
    assert converted(name, fine_tune=fine_tune) == model and hub.asked == []

    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert converted(name, fine_tune=fine_tune) == model


def test_an_unknown_repository_is_an_error(hub):
    with pytest.raises(ModelError, match=r"downloading someone/unknown from ModelScope failed.*404"):
        converted("modelscope://someone/unknown")


@pytest.mark.slow
def test_the_cached_copy_is_used_when_the_hub_is_out_of_reach(hub, caplog):
    """The client tries again for several seconds before it gives up."""
    model = converted(MODEL)
    hub.shutdown()
    hub.server_close()
    assert converted(MODEL) == model and "ModelScope cannot be reached" in caplog.text


def test_without_the_client_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(ModelError, match="pip install modelscope-hub"):
        converted(MODEL)


@pytest.mark.parametrize("name", ["", "tuned", "../tuned", "a/b/c", "a/b@../c"])
def test_a_malformed_id_is_refused(name):
    with pytest.raises(ModelError, match="not a ModelScope id"):
        resolve(f"modelscope://{name}")


def test_the_two_hubs_do_not_share_a_folder():
    assert resolve(MODEL).name != resolve("someone/tuned").name
