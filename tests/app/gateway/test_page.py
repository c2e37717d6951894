"""Drives the web page in headless Chromium, whose microphone plays a clip."""

import re
import time

import pytest

from tests.helpers.browser import CLIP, chromium
from tests.support import eventually

INKED = """const canvas = document.getElementById("waveform");
return canvas.getContext("2d").getImageData(0, 0, canvas.width, 100).data.filter(Boolean).length"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(browser, served, web):
    browser.get(served.url)
    eventually(lambda: "linda" in browser.find_element("id", "voice").text)
    yield lambda name: browser.find_element("id", name)
    for voice in web.get(f"{served.url}/v1/audio/voices").json()["uploaded_voices"]:
        web.delete(f"{served.url}/v1/audio/voices/{voice['name']}")


def speak(page, text):
    page("text").clear()
    page("text").send_keys(text)
    page("speak").click()


def test_an_uploaded_voice_is_heard_and_drawn(page, browser, served, tmp_path):
    page("name").send_keys("<i>Tom</i>")
    page("transcript").send_keys(CLIP.with_suffix(".txt").read_text().strip())
    page("file").send_keys(str(CLIP))
    page("save").click()
    eventually(lambda: page("voice-status").text == "Saved <i>Tom</i>.")
    assert page("voice").get_property("value") == "<i>Tom</i>" and not browser.find_elements("tag name", "i")
    assert not browser.execute_script(INKED)
    speak(page, "Good morning, and thank you.")
    eventually(lambda: page("status").text == "Done.")
    browser.save_screenshot(tmp_path / "page.png")
    assert re.fullmatch(r"\d+ ms", page("first").text) and 1 < float(page("length").text[:-2]) < 4
    assert browser.execute_script(INKED) > 1000
    loaded = browser.execute_script('return performance.getEntriesByType("resource").map((entry) => entry.name)')
    assert all(url.startswith(served.url) for url in loaded)
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def test_a_recorded_voice_plays_while_it_streams_and_can_be_stopped(page):
    page("record").click()
    eventually(lambda: page("record").text == "Stop recording")
    time.sleep(2)
    page("record").click()
    eventually(lambda: "Recorded" in page("voice-status").text)
    page("name").send_keys("me")
    page("save").click()
    eventually(lambda: page("voice-status").text.startswith("Saved me."))
    speak(page, "Please hold, your call is next. " * 8)
    eventually(lambda: page("status").text == "Playing…")
    page("stop").click()
    assert page("status").text == "Stopped." and float(page("length").text[:-2]) < 10


def test_the_servers_refusal_is_shown(page):
    speak(page, "...")
    eventually(lambda: "nothing to say" in page("status").text)
