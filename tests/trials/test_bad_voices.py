"""What callers and the log learn of a damaged voice, and that no route takes a clip with absurd samples."""

import base64
import json

import numpy as np
import pytest
import tritonclient.http as triton

from speechrt.request import MAX_PEAK
from speechrt.voices.store import VoiceRecord, VoiceStore
from speechrt_client import contract
from tests.helpers.audio import float_wav, tone
from tests.helpers.records import flip_bit
from tests.support import eventually
from tests.trials.callers import UNARY, Cut, grpc_stream
from tests.trials.harness import AUTH


@pytest.fixture
def damaged_voice():
    store = VoiceStore()
    store.add(VoiceRecord("Quagga"), float_wav(tone(200, 1)))
    flip_bit(store.folder / "Quagga.voice")
    yield "Quagga"
    store.remove("Quagga")


def test_a_damaged_voice_is_not_offered_and_is_named_nowhere(server, damaged_voice):
    replies = [server.ask("GET", "/v1/audio/voices"), server.ask("GET", f"/v1/audio/voices/{damaged_voice}/clip")]
    for voice in ("nobody", damaged_voice):
        with server.speech("Hi.", AUTH | {"x-request-id": voice.replace(damaged_voice, "bad")}, voice=voice) as reply:
            replies.append((reply.status, reply.read()))
    assert [status for status, _ in replies] == [200, 500, 400, 500] and b"saved voice is damaged" in replies[-1][1]
    said = b"".join(body for _, body in replies).decode()
    assert "127.0.0.1" not in said
    for call in (grpc_stream, *UNARY):
        with pytest.raises(Cut, match="saved voice is damaged") as failure:
            list(call(server, "Hi.", voice=damaged_voice))
        said += str(failure.value)
    eventually(lambda: any(line.get("request_id") == "bad" and line.get("outcome") for line in server.log()))
    said += json.dumps(server.log())
    assert damaged_voice not in said and str(VoiceStore().folder) not in said


def test_every_route_refuses_an_absurd_sample(server):
    samples = np.r_[tone(200, 1), 3e38].astype(np.float32)
    refusals = [server.form("/v1/audio/voices", name="loud", audio_sample=float_wav(samples))]
    with server.speech("Hi.", ref_audio=base64.b64encode(float_wav(samples)).decode()) as reply:
        refusals.append((reply.status, reply.read()))
    assert all(status == 400 and b"times full scale" in body for status, body in refusals)
    assert "loud" not in VoiceStore()
    with triton.InferenceServerClient(server.triton.of("http")) as client:
        for name, text in (("reference_wav", "Hi."), ("source_wav", "")):
            tensors = contract.scalars_to_tensors({"target_text": (text, object)}) | {name: samples[None]}
            with pytest.raises(triton.InferenceServerException, match=r"invalid request: .* times full scale"):
                client.infer("cosyvoice3_offline", contract.triton_inputs(triton, tensors))


def test_the_loudest_clip_that_is_accepted_speaks(server):
    clip = float_wav(tone(200, 1, level=MAX_PEAK))
    with server.speech("Hi.", ref_audio=base64.b64encode(clip).decode()) as reply:
        assert reply.status == 200 and np.frombuffer(reply.read(), np.int16).any()
