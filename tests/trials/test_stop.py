import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tritonclient.grpc as triton

from speechrt import Speech, SynthesisError
from speechrt_app.serving.triton.watchdog import is_running
from speechrt_client import GrpcClient
from tests.helpers.serving import http
from tests.support import FULL, eventually
from tests.trials.callers import STREAMING, assert_is, raw, websocket
from tests.trials.harness import STEADY


def grpc_probes(server):
    """Returns whether the server is live, and whether it, its model and gRPC's standard health check are ready."""
    address = server.triton.of("grpc")
    with triton.InferenceServerClient(address) as client, grpc.insecure_channel(address) as channel:
        is_serving = channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
        # A connection's second call names its path by an index.
        ready = {client.is_server_ready(), client.is_server_ready(), client.is_model_ready("cosyvoice3"), is_serving}
        return client.is_server_live(), ready


def test_sigterm_with_eight_streams_open(server, oracle):
    text = STEADY * (6 if FULL else 2)
    expected = Speech.join(oracle.stream(text, voice="low", seed=0))
    processes, regions = server.processes(), server.shared_memory()
    assert grpc_probes(server) == (True, {True})
    streams = [call(server, text) for call in (*STREAMING, raw, raw)]
    # Its later sentences become requests only after the signal.
    streams.append(websocket(server, "One two three. " * 12, split_granularity="sentence"))
    with ThreadPoolExecutor(8) as threads:
        firsts = list(threads.map(next, streams))
        assert server.metrics()["speechrt_open_requests"] >= (8 if FULL else 1)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not server.is_ready())
        server.process.send_signal(signal.SIGTERM)
        assert http(server.triton, "http", "/v2/health/ready")[0] == 503
        assert grpc_probes(server) == (True, {False})
        with server.speech("Hi.") as refusal:
            assert refusal.status == 503
        with pytest.raises(SynthesisError, match="is stopping"):
            GrpcClient(server.triton.of("grpc")).synthesize("Hi.")
        *received, sentences = ([first, *rest] for first, rest in zip(firsts, threads.map(list, streams), strict=True))
    for chunks in received:
        assert_is(chunks, expected)
    assert len(b"".join(sentences)) == 12 * 2 * len(oracle.synthesize("One two three.", voice="low", seed=0).samples)
    assert server.process.wait(60) == 0
    assert not any(map(is_running, processes)) and not any(region.exists() for region in regions)
    assert not list(server.scratch.glob("speechrt-*"))
