"""One `speechrt serve` on `mini`, with the real Triton, as a user starts it."""

import re
import sys
from types import SimpleNamespace

import pytest
from openai import OpenAI

from tests.helpers.serving import serve_command


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    lexicon = tmp_path_factory.mktemp("lexicon") / "words.csv"
    lexicon.write_text("written,spoken\nNYC,next train\nacct,your acct\n")
    flags = "--model", "mini", "--backend", "torch", "--lexicon", lexicon
    with serve_command([sys.executable, "-m", "speechrt_app"], *flags) as running:
        address = re.search(r"http://(\S+)", running[1].stdout.readline())[1]
        yield SimpleNamespace(triton=running[0], address=address, url=f"http://{address}")


@pytest.fixture(scope="session")
def client(served):
    with OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0, timeout=60) as openai_client:
        yield openai_client


@pytest.fixture(scope="session")
def web(client):
    """The HTTP client inside OpenAI's client, for routes that OpenAI's has no method for."""
    return client._client


@pytest.fixture(scope="session")
def say(client):
    def say(text="Hello.", voice="linda", name="pcm", **fields):
        body = {"seed": 0, "response_format": name, **fields}
        return client.audio.speech.create(model="tts-1", voice=voice, input=text, extra_body=body).content

    return say
