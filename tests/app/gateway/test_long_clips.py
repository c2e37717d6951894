"""Saving a voice from a recording that is too long to be used whole."""

import base64

import numpy as np

from speechrt import Voice
from tests.helpers.audio import decoded, float_wav
from tests.helpers.browser import CLIP

SPEECH = Voice.from_file(CLIP).samples
LONG = np.tile(np.pad(SPEECH, 12_000), 10)


def test_the_gateway_says_which_part_it_took_and_speaks_with_that_part(web, saved_voices, say):
    def upload(**fields):
        return web.post(saved_voices, data={"name": "long", **fields}, files={"audio_sample": float_wav(LONG)})

    saved = upload().json()
    start, end = saved["voice"]["span"]
    assert len(saved["warnings"]) == 1 and f"best stretch, from {start:.1f} to {end:.1f} s" in saved["warnings"][0]
    part = LONG[round(start * 24_000) : round(end * 24_000)]
    assert len(decoded(web.get(f"{saved_voices}/long/clip").content, "wav")[0]) == len(part)
    assert say(voice="long") == say(voice="alloy", ref_audio=base64.b64encode(float_wav(part)).decode())

    refusal = upload(ref_text="Hello.")
    assert refusal.status_code == 400 and "choose a part with start and end" in refusal.json()["error"]["message"]
    assert upload(ref_text="Hello.", start="0.5", end="3.5").json()["voice"]["span"] == [0.5, 3.5]
    assert [upload(start=value).status_code for value in ("nan", "-1", "soon", "999")] == [400] * 4


def test_the_page_shows_the_notice_and_offers_no_field_that_it_lacks(page, tmp_path):
    (tmp_path / "long.wav").write_bytes(float_wav(LONG))
    page.paste("transcript", "Hello.")
    page.save("long", tmp_path / "long.wav")
    page.wait_for("voice-status", "clear the clip’s words, or use a shorter clip.")
    page["transcript"].clear()
    page["save"].click()
    page.wait_for("voice-notices", "The clip is longer than 30 s, so the voice uses its best stretch")
