import json

import pytest
from websockets.exceptions import ConnectionClosedOK, InvalidStatus
from websockets.sync.client import connect

from tests.helpers.audio import decoded
from tests.helpers.serving import gauges, holds_nothing
from tests.support import eventually


class Caller:
    """The client's end of the WebSocket."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, message_type, **fields):
        self.socket.send(json.dumps({"type": message_type, **fields}))

    def write(self, *pieces):
        for piece in pieces:
            self.send("input.text", text=piece)

    def until(self, message_type):
        """Returns the frames up to the first of this type, which is `bytes` for audio."""
        frames = []
        while not frames or (bytes if isinstance(frames[-1], bytes) else frames[-1]["type"]) != message_type:
            frame = self.socket.recv(60)
            frames.append(frame if isinstance(frame, bytes) else json.loads(frame))
        return frames


@pytest.fixture
def line(served):
    with connect(f"ws://{served.address}/v1/audio/speech/stream", max_size=None, max_queue=None) as socket:
        yield Caller(socket)
    eventually(lambda: holds_nothing(served.triton))


def audio(frames):
    return b"".join(frame for frame in frames if isinstance(frame, bytes))


def test_by_default_an_utterance_is_one_wav_and_the_session_goes_on(line, say):
    line.send("session.config", voice="tom", seed=0)
    for index in range(2):
        line.write("Hel", "lo. Yes.")
        line.send("input.done")
        start, wav, done, end = line.until("session.done")
        assert (start["sentence_text"], start["format"], done["total_bytes"]) == ("Hello. Yes.", "wav", len(wav))
        assert end == {"type": "session.done", "utterance_index": index, "total_sentences": 1}
    assert wav[44:] == say("Hello. Yes.", "tom") and int.from_bytes(wav[40:44], "little") == len(wav) - 44
    line.send("session.close")
    with pytest.raises(ConnectionClosedOK):
        line.socket.recv(60)


def test_sentences_sound_before_the_text_ends_and_what_has_no_words_is_skipped(line):
    line.send("session.config", stream_audio=True, split_granularity="sentence", response_format="alaw")
    line.write("It costs $3", ".", "50. Dr")
    frames = line.until("audio.done")
    line.write(". No agrees. 🎉 ... \n```\nA. B.\n```\n")
    line.send("input.done")
    frames += line.until("session.done")
    texts = [frame["sentence_text"] for frame in frames if isinstance(frame, dict) and "sentence_text" in frame]
    assert texts == ["It costs $3.50.", "Dr. No agrees."] and frames[-1]["total_sentences"] == 2
    assert all(len(frame) % 160 == 0 for frame in frames if isinstance(frame, bytes))


def test_tokens_sound_in_mid_sentence_and_reach_the_model_in_order(line):
    text = "good morning your order number is four two seven one nine six and your train is ready now "
    line.send("session.config", stream_audio=True, split_granularity="token", instructions="Be calm.", seed=0)
    line.write(text)
    whole = line.until(bytes)
    line.send("input.done")
    whole += line.until("session.done")
    line.write(*(text[start : start + 3] for start in range(0, len(text), 3)))
    line.send("input.done")
    assert audio(line.until("session.done")) == audio(whole) and len(decoded(audio(whole), "pcm")[0]) > 24_000


@pytest.mark.parametrize("granularity", ["sentence", "token"])
def test_a_cancel_ends_the_audio_frees_the_stages_and_leaves_the_session_ready(line, served, granularity):
    line.send("session.config", stream_audio=True, split_granularity=granularity)
    line.write("Please hold, your call is next. " * 100)
    line.until(bytes)
    before = gauges(served.triton)["llm", "rows"]
    line.send("input.cancel")
    assert line.until("session.cancelled")[-1]["utterance_index"] == 1
    eventually(lambda: holds_nothing(served.triton))
    assert gauges(served.triton)["llm", "rows"] - before < 1000
    line.send("input.done")
    assert line.until("session.done") == [{"type": "session.done", "utterance_index": 1, "total_sentences": 0}]


def test_a_bad_message_is_named_and_the_session_goes_on(line):
    for message, cause in [
        ('{"type": "input.text", "text": "Hi"}', "no valid session.config"),
        ('{"type": "session.config", "voice": "nobody"}', "no voice called"),
        ('{"type": "session.config", "speed": 9}', "speed"),
        ("[", "not a JSON object"),
        (b"audio", "not a JSON object"),
        ('{"type": []}', "no known type"),
        ('{"type": "session.config"}', None),
        ('{"type": "input.text", "text": 3}', "give it a string"),
        ('{"type": "input.text", "text": "\\ud800"}', "not valid Unicode"),
        ('{"type": "session.config"}', "an utterance is open"),
    ]:
        line.socket.send(message)
        assert cause is None or cause in line.until("error")[0]["message"]


def test_another_sites_page_cannot_connect(served):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://{served.address}/v1/audio/speech/stream", origin="http://other.test").close()


def test_sentences_are_cleaned_once_and_keep_the_language_before_them(line, say):
    line.send("session.config", voice="linda", seed=0, stream_audio=True, split_granularity="sentence")
    line.write(*"<think>No. Yes.</think>acct [pause:1s][pause:500ms]Danke. 25.")
    line.send("input.done")
    frames = line.until("session.done")
    texts = [frame["sentence_text"] for frame in frames if isinstance(frame, dict) and "sentence_text" in frame]
    sizes = [frame["total_bytes"] for frame in frames if isinstance(frame, dict) and "total_bytes" in frame]
    assert texts == ["your acct", "", "Danke.", "25."]
    assert audio(frames).startswith(say("acct") + bytes(72_000)) and sizes[-1] == len(say("25.", language="de"))
