"""Sends requests as upstream's clients send them, and reads the responses as they do."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from speechrt import Speech, Voice
from tests.helpers.serving import http
from tests.support import assert_close

CLIP = np.random.default_rng(0).normal(0, 0.1, 32_000).astype(np.float32)
TEXT, TRANSCRIPT = "你好，这是一个足够长的句子。", "Some noise."


def tensors(padded_seconds=2, **changes):
    return {
        "reference_wav": np.pad(CLIP, (0, padded_seconds * 16_000 - len(CLIP)))[None],
        "reference_wav_len": np.array([[len(CLIP)]], np.int32),
        "reference_text": np.array([[TRANSCRIPT]], object),
        "target_text": np.array([[TEXT]], object),
        "seed": np.array([[5]]),
        **changes,
    }


def grpc_inputs(values):
    return [
        triton.InferInput(n, v.shape, np_to_triton_dtype(v.dtype)).set_data_from_numpy(v) for n, v in values.items()
    ]


def post(server, values, model="cosyvoice3_offline"):
    inputs = [
        {"name": name, "shape": value.shape, "datatype": np_to_triton_dtype(value.dtype), "data": value.tolist()}
        for name, value in values.items()
        if value is not None
    ]
    status, body = http(server, "http", f"/v2/models/{model}/infer?request_id=0", json.dumps({"inputs": inputs}))
    return status, json.loads(body)


@pytest.fixture(scope="module")
def whole(engine):
    return engine.synthesize(TEXT, voice=Voice(CLIP, 16_000, TRANSCRIPT), seed=5).samples


def test_streaming_with_a_padded_clip_and_a_bare_final_flag(server, engine):
    results, chunks = queue.Queue(), []
    with triton.InferenceServerClient(server.of("grpc")) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        outputs, inputs = [triton.InferRequestedOutput("waveform")], grpc_inputs(tensors(padded_seconds=40))
        client.async_stream_infer(
            "cosyvoice3", inputs, request_id="mine", outputs=outputs, enable_empty_final_response=True
        )
        while not (result := results.get(timeout=60)).get_response().parameters["triton_final_response"].bool_param:
            assert result.get_response().id == "mine"
            chunks.append(result.as_numpy("waveform"))
        assert result.get_response().id == "mine"
    expected = Speech.join(engine.stream(TEXT, voice=Voice(CLIP, 16_000, TRANSCRIPT), seed=5))
    assert_close(np.concatenate(chunks, 1), expected.samples[None], 2e-2)


def test_unary_grpc(server, whole):
    with triton.InferenceServerClient(server.of("grpc")) as client:
        result = client.infer(
            "cosyvoice3_offline", grpc_inputs(tensors(5)), outputs=[triton.InferRequestedOutput("waveform")]
        )
    assert_close(result.as_numpy("waveform")[0], whole, 2e-2)


@pytest.mark.parametrize("prefix", ["", "You are a helpful assistant.<|endofprompt|>"])
def test_http_json_has_the_waveform_first(server, whole, prefix):
    status, body = post(server, tensors(reference_text=np.array([[prefix + TRANSCRIPT]], object)))
    assert (status, body["outputs"][0]["name"]) == (200, "waveform")
    assert_close(np.array(body["outputs"][0]["data"], np.float32), whole, 2e-2)


def test_target_text_alone_takes_the_default_voice(server):
    status, body = post(server, {"target_text": np.array([[TEXT]], object)})
    assert status == 200 and len(body["outputs"][0]["data"]) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_text": np.array([[""]], object)}, "text is empty"),
        ({"reference_wav_len": np.array([[99_999]], np.int32)}, "reference_wav_len is 99999"),
        ({"reference_wav": np.zeros((1, 31 * 16_000), np.float32), "reference_wav_len": None}, "longer than 30 s"),
        ({"reference_wav": None}, "without reference_wav"),
        ({"voice": np.array([["low"]], object)}, "send one of them"),
    ],
)
def test_bad_requests_are_400(server, changes, message):
    status, body = post(server, tensors(**changes))
    assert status == 400 and message in body["error"]
