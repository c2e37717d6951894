"""Speaking on the web page: playback, the result, the warnings, and the ways in which a request fails."""

import asyncio
import threading
import wave
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from speechrt import Speech, SynthesisError
from speechrt.audio.encode import to_int16
from speechrt_client.async_client import Call
from tests.helpers.audio import tone
from tests.support import eventually

RATE = 24_000
INKED = """const canvas = document.getElementById("waveform");
return canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height / 3).data.some(Boolean)"""
#: These two scripts note what the page schedules, and have the browser render it as the speakers would get it.
NOTE_CHUNKS = """window.chunks = [];
const start = AudioBufferSourceNode.prototype.start;
window.schedule = (source, when) => start.call(source, when);
AudioBufferSourceNode.prototype.start = function (when) {
  chunks.push({ when, buffer: this.buffer, context: this.context });
  schedule(this, when);
}"""
RENDER_CHUNKS = """const [first, last] = [chunks[0].when, chunks.at(-1).when + chunks.at(-1).buffer.duration];
const context = new OfflineAudioContext(1, Math.round(last * 24000), 24000);
for (const { when, buffer } of chunks) {
  const source = new AudioBufferSourceNode(context, { buffer });
  source.connect(context.destination);
  schedule(source, when);
}
return context.startRendering().then((heard) => [...heard.getChannelData(0).subarray(Math.round(first * 24000))])"""

#: The audio clock stands still until the test resumes it, so that no chunk is late on a busy machine.
HOLD_CLOCK = """window.AudioContext = class extends AudioContext {
  constructor(options) {
    super(options);
    this.suspend();
  }
}"""


def pcm_of(file):
    with wave.open(str(file)) as wav:
        assert (wav.getframerate(), wav.getnchannels(), wav.getsampwidth()) == (RATE, 1, 2)
        return wav.readframes(wav.getnframes())


@pytest.fixture
def scripted(monkeypatch):
    """Has `other_gateway` answer with these steps: a chunk is sent, an error raised, and an event waited for."""

    def script(*steps):
        async def chunks(call):
            for step in steps:
                if isinstance(step, Exception):
                    raise step
                while isinstance(step, threading.Event) and not step.is_set():
                    await asyncio.sleep(0.01)
                if isinstance(step, Speech):
                    yield step

        monkeypatch.setattr(Call, "__aiter__", chunks)

    return script


def beep(seconds=0.2, **fields):
    return Speech(tone(200, seconds), RATE, **fields)


def test_speech_has_the_forms_options_and_can_be_replayed_sought_and_downloaded(page, say, tmp_path):
    Select(page["voice"]).select_by_value("tom")
    Select(page["language"]).select_by_visible_text("Other")
    for name, value in {"instructions": "Speak.", "speed": "1.25", "seed": "7"}.items():
        page.paste(name, value)
    page.speak("Room 4, thank you.")
    page.wait_for("status", "Done.")
    file = page.download(tmp_path)
    expected = say("Room 4, thank you.", "tom", instructions="Speak.", speed=1.25, seed=7, language="other")
    assert (file.name, page["used-seed"].text) == ("speech.wav", "7") and pcm_of(file) == expected
    assert page["length"].text == f"{len(expected) / 2 / RATE:.1f} s" and page.run(INKED)

    page["seek"].send_keys(Keys.ARROW_RIGHT * 3)
    assert page["speech"].get_property("currentTime") == pytest.approx(0.3)
    page["play"].click()
    eventually(lambda: page["speech"].get_property("ended"))
    assert page.run("return arguments[0].played.start(0)", page["speech"]) == pytest.approx(0.3)


def test_chunks_play_without_a_gap_or_an_overlap(tab, other_gateway, scripted):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 10_011).astype(np.float32)
    scripted(*(Speech(chunk, RATE) for chunk in np.split(samples, [4001, 4002, 4129, 7777])))
    page = tab.open(other_gateway().url)
    page.run(NOTE_CHUNKS)
    page.run(HOLD_CLOCK)
    page.speak("Hello.")
    eventually(lambda: page.run("return chunks.length") == 5)
    page.run("chunks[0].context.resume()")
    page.wait_for("status", "Done.")
    assert page["gaps"].text == "0"
    np.testing.assert_array_equal(np.rint(np.array(page.run(RENDER_CHUNKS)) * 32768), to_int16(samples))


def test_a_late_chunk_is_counted_as_a_gap_and_the_token_limit_is_named(tab, other_gateway, scripted):
    scripted(beep(), has_run_dry := threading.Event(), beep(truncated=True))
    page = tab.open(other_gateway().url)
    page.run(NOTE_CHUNKS)
    page.speak("Hello.")
    eventually(lambda: page.run("return chunks.some(({ context, when }) => context.currentTime > when + 0.2)"))
    assert page["status"].text == "Playing…"
    has_run_dry.set()
    page.wait_for("status", "Done.")
    assert page["gaps"].text == "1" and "hit its token limit" in page["notices"].text


def test_stop_keeps_what_has_come_and_says_that_it_is_incomplete(page, tmp_path):
    page.speak("Please hold, your call is next. " * 30)
    page.wait_for("status", "Playing…")
    page["stop"].click()
    assert page["status"].text == "Stopped. The audio is incomplete."
    assert page.browser.switch_to.active_element == page["speak"] and page["play"].is_enabled()
    file = page.download(tmp_path)
    assert file.name == "speech-incomplete.wav" and page["length"].text == f"{len(pcm_of(file)) / 2 / RATE:.1f} s"


def test_a_long_text_is_kept_and_the_limit_is_named(page):
    page.speak("Hello " * 1000)
    page.wait_for("status", "the text is too long")
    assert page.value("text") == "Hello " * 1000
    assert page["count"].text == "6,000 of 4,096 characters" and "limit of 4,096" in page["too-long"].text
    # An emoji is one character, so this text reaches the server.
    page.speak("😀" * 4096)
    page.wait_for("status", "The text has nothing to say")
    assert not page["too-long"].text


def test_words_that_the_model_lacks_are_named(page):
    page.speak("Hello, purple NYC zebra 4.")
    assert "purple, zebra. It will skip or garble them." in page.wait_for("notices", "does not know")
    page.speak("Hello.")
    page.wait_for("status", "Done.")
    assert not page["notices"].text


class BadGateway(BaseHTTPRequestHandler):
    """A proxy whose server is down."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_error(502)


def test_each_failure_is_put_into_words(tab, other_gateway, scripted):
    server = other_gateway()
    page = tab.open(server.url)
    scripted(beep(), SynthesisError("the flow stage failed"))
    page.speak("Hello.")
    page.wait_for("status", "The flow stage failed. The audio is incomplete.")

    scripted(beep(), threading.Event())
    page.speak("Hello.")
    page.wait_for("status", "Playing…")
    server.stop()
    page.wait_for("status", "The connection to the server was lost. The audio is incomplete.")
    page.speak("Hello.")
    page.wait_for("status", "The server cannot be reached.")

    with ThreadingHTTPServer(("127.0.0.1", server.port), BadGateway) as proxy, ThreadPoolExecutor() as threads:
        threads.submit(proxy.serve_forever, 0.02)
        try:
            page.speak("Hello.")
            page.wait_for("status", "A proxy could not reach the speech server (HTTP 502).")
            page.save("me")
            page.wait_for("voice-status", "A proxy could not reach the speech server (HTTP 502).")
        finally:
            proxy.shutdown()
