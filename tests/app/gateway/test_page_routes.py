"""The routes that the web page needs beyond OpenAI's, as any other caller sees them."""

import numpy as np
import pytest

from speechrt import Voice
from speechrt.voices.store import VoiceStore
from tests.helpers.audio import decoded
from tests.helpers.browser import CLIP


@pytest.fixture
def upload(web, saved_voices):
    def upload(**fields):
        files = {"audio_sample": ("clip.html", CLIP.read_bytes(), "text/html")}
        return web.post(saved_voices, data={"name": "a/b", **fields}, files=files)

    return upload


@pytest.mark.parametrize("name", ["tom", "a/b"])
def test_a_clip_is_a_wav_whatever_type_it_was_uploaded_as(web, saved_voices, upload, name):
    upload()
    response = web.get(f"{saved_voices}/{name}/clip")
    assert response.headers["content-type"] == "audio/wav"
    samples, rate = decoded(response.content, "wav")
    clip = Voice.from_file(CLIP)
    assert rate == clip.sample_rate
    np.testing.assert_allclose(samples, clip.samples, rtol=0, atol=2 / 32768)


def test_a_missing_or_imported_voice_has_no_clip(web, preset, other_gateway):
    voices = f"{other_gateway().url}/v1/audio/voices"
    for name, cause in {"nobody": "does not exist", "%00": "does not exist", preset: "without a clip"}.items():
        response = web.get(f"{voices}/{name}/clip")
        assert response.status_code == 404 and cause in response.json()["error"]["message"]


def test_a_voice_is_replaced_unless_the_caller_forbids_it(upload):
    assert upload(replace="false", consent="first").status_code == 200
    refusal = upload(name=" a/b ", replace="false", consent="second")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "voice_exists")
    assert VoiceStore().record("a/b").consent == "first"
    assert upload(consent="third").json()["voice"]["consent"] == "third"


@pytest.mark.parametrize(
    ("fields", "in_text", "in_transcript"),
    [
        ({"input": "**Room** 4 <break time='1s'/> NYC"}, [], []),
        ({"input": "Zebra 20, zebra."}, ["zebra", "twenty"], []),
        ({"input": "Zebra 4", "lexicon": {"Zebra": "train"}, "normalize": False}, ["4"], []),
        ({"input": "Hello.", "voice": "a/b"}, [], ["purple"]),
        ({"input": "Hello.", "voice": "a/b", "instructions": "Whisper."}, [], []),
    ],
)
def test_the_check_lists_unknown_words_as_the_model_would_get_them(web, served, upload, fields, in_text, in_transcript):
    upload(ref_text="Hello purple.")
    answer = web.post(f"{served.url}/v1/audio/speech/check", json=fields).json()
    assert answer == {"unknown_words": {"input": in_text, "ref_text": in_transcript}}


def test_a_model_with_an_open_vocabulary_lacks_no_word(web, other_gateway, seeded_model):
    url = other_gateway(seeded_model).url
    answer = web.post(f"{url}/v1/audio/speech/check", json={"input": "Zebra."}).json()
    assert answer == {"unknown_words": {"input": [], "ref_text": []}}
    capabilities = web.get(f"{url}/v1/audio/capabilities").json()
    assert capabilities["vocabulary"] is None and capabilities["clones"] and capabilities["takes_instructions"]


def test_the_pages_files_are_revalidated_and_load_nothing_from_outside(web, served):
    for path in ("/", "/page/main.js"):
        headers = web.get(served.url + path).headers
        assert headers["cache-control"] == "no-cache" and "default-src 'self'" in headers["content-security-policy"]
