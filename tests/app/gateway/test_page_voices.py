"""Voices on the web page: recording, saving, hearing and removing them."""

import threading

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

from speechrt import Speech, Voice
from speechrt.voices.store import MAX_CLIP_BYTES, VoiceRecord, VoiceStore
from tests.helpers.browser import CLIP
from tests.support import eventually

OTHER_CLIP = CLIP.with_name("linda.wav")
#: The microphone opens only when the test calls `allow`, as it does for a user who is asked for permission.
WATCH_MICROPHONE = """window.streams = [];
const allowed = new Promise((resolve) => (window.allow = resolve));
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  await allowed;
  streams.push(await open(wanted));
  return streams.at(-1);
}"""
LIVE_STREAMS = "return streams.map((stream) => stream.active)"


@pytest.mark.parametrize("name", ["<i>Tom</i> #1?", ".."])
def test_a_saved_voice_can_be_heard_and_removed(page, name):
    assert not page["remove"].is_displayed()
    page.save(name)
    page.wait_for("voice-status", f"Saved {name}.")
    assert page.value("voice") == name and not page.browser.find_elements("tag name", "i")
    page["hear"].click()
    eventually(lambda: page["voice-clip"].get_property("currentTime") > 0)
    clip = Voice.from_file(CLIP)
    assert page["voice-clip"].get_property("duration") == pytest.approx(len(clip.samples) / clip.sample_rate, abs=1e-3)

    page["remove"].click()
    page["no"].click()
    assert name in VoiceStore()
    page["remove"].click()
    page["yes"].click()
    page.wait_for("status", f"Removed {name}.")
    assert name not in VoiceStore() and page.value("voice") == "linda"


def test_a_recording_never_takes_the_clip_or_the_words_of_the_voice_before(page):
    page.paste("transcript", "Some words of the first person.")
    page.save("first")
    page.wait_for("voice-status", "Saved first.")
    assert page.value("name") == page.value("transcript") == "" and not page["preview"].is_displayed()
    page.paste("name", "second")
    page["save"].click()
    page.wait_for("voice-status", "Record a clip or choose a file first.")

    page["file"].send_keys(str(OTHER_CLIP))
    page.record()
    assert not page["save"].is_enabled() and page["timer"].text.endswith("/ 0:29")
    page["name"].send_keys(Keys.ENTER)
    page["record"].click()
    page.wait_for("voice-status", "Recorded.")
    assert "second" not in VoiceStore()
    eventually(lambda: page["preview"].get_property("readyState") > 0)
    assert page["preview"].is_displayed() and not page["timer"].is_displayed()
    page["save"].click()
    page.wait_for("voice-status", "Saved second.")
    assert VoiceStore().record("second").mime_type.startswith("audio/webm")


def test_a_name_that_another_tab_has_taken_is_replaced_only_if_the_user_agrees(page):
    store = VoiceStore()
    store.add(VoiceRecord("ann"), OTHER_CLIP.read_bytes())
    page.save("ann")
    page.wait_for("question", "already a voice called “ann”")
    ActionChains(page.browser).send_keys(Keys.ESCAPE).perform()
    page.wait_for("voice-status", "Not saved.")
    assert store.clip("ann") == OTHER_CLIP.read_bytes() and page.browser.switch_to.active_element == page["save"]
    page["save"].click()
    page.wait_for("question", "Replace it")
    page["yes"].click()
    page.wait_for("voice-status", "Saved ann.")
    assert store.clip("ann") == CLIP.read_bytes()

    store.remove("ann")
    page.speak("Hello.")
    page.wait_for("status", "The voice “ann” is no longer on the server.")
    assert "ann" not in page["voice"].text


def test_the_microphone_is_released_however_a_recording_ends(page):
    page.run(WATCH_MICROPHONE)
    page["record"].send_keys(Keys.ENTER, Keys.ENTER)
    page.run("allow()")
    page.wait_for("voice-status", "Nothing was recorded.")
    assert page.run(LIVE_STREAMS) == [False]

    ActionChains(page.browser).double_click(page["record"]).perform()
    page.wait_for("voice-status", "Recording…")
    assert page.run(LIVE_STREAMS) == [False, True]
    page["record"].send_keys(Keys.ENTER)
    eventually(lambda: page["record"].text == "Record")
    assert page.run(LIVE_STREAMS) == [False, False]

    page["record"].send_keys(Keys.ENTER)
    page.wait_for("voice-status", "Recording…")
    page.run("const now = performance.now.bind(performance); performance.now = () => now() + 29000")
    eventually(lambda: page["record"].text == "Record", 10)
    assert page.run(LIVE_STREAMS) == [False, False, False]


def test_a_refused_microphone_is_explained(page):
    page.run('navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException("", "NotAllowedError"))')
    page["record"].click()
    page.wait_for("voice-status", "The browser may not use the microphone.")
    assert page["record"].text == "Record" and page["save"].is_enabled()


def test_an_unusable_file_is_refused_in_the_pages_words(page, tmp_path):
    (tmp_path / "notes.txt").write_text("Not audio.")
    Speech(np.zeros(24_000, np.float32), 24_000).save(tmp_path / "silence.wav")
    Speech(np.full(2400, 0.1, np.float32), 24_000).save(tmp_path / "short.wav")
    with (tmp_path / "large.wav").open("wb") as large:
        large.truncate(MAX_CLIP_BYTES + 1)
    for file, message in {
        "notes.txt": "This file is not audio that the server can read",
        "silence.wav": "The clip is silent",
        "short.wav": "The clip lasts only 0.10 s",
        "large.wav": "The file is over 32 MiB.",
    }.items():
        page.save("me", tmp_path / file)
        assert page.wait_for("voice-status", message).startswith(message)
    assert "me" not in VoiceStore()


def test_saving_shows_its_progress_and_then_the_warnings(tab, other_gateway, monkeypatch):
    may_finish, add = threading.Event(), VoiceStore.add
    monkeypatch.setattr(VoiceStore, "add", lambda *arguments: may_finish.wait(30) and add(*arguments))
    page = tab.open(other_gateway().url)
    page.paste("transcript", "Zebra.")
    page.save("me")
    page.wait_for("voice-status", "Checking the clip…")
    assert page["progress"].is_displayed() and not page["save"].is_enabled() and not page["record"].is_enabled()
    may_finish.set()
    page.wait_for("voice-status", "Saved me.")
    assert not page["progress"].is_displayed() and "The transcript is too short" in page["voice-notices"].text
    page.speak("Hello.")
    page.wait_for("notices", "This voice’s transcript has words that this model does not know: zebra.")
