import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from speechrt import BusyError, Speech
from speechrt_client import GrpcClient, HttpClient
from tests.helpers.serving import gauges
from tests.support import FULL, eventually
from tests.trials.callers import assert_is, grpc_stream, raw, websocket
from tests.trials.harness import CAPACITY, SENTENCE, STEADY, figure


def test_five_times_capacity(server, oracle):
    text = STEADY * (3 if FULL else 1)
    expected = Speech.join(oracle.stream(text, voice="low", seed=0))

    def call(_):
        started = time.monotonic()
        with server.speech(text) as response:
            waited, body = time.monotonic() - started, response.read()
        if response.status == 200:
            return assert_is([body], expected)
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert json.loads(body)["error"]["code"] == "server_busy"
        return waited

    waits = []
    for _ in range(5 if FULL else 1):
        with ThreadPoolExecutor(5 * CAPACITY) as threads:
            refused = list(filter(None, threads.map(call, range(5 * CAPACITY))))
        assert len(refused) == 4 * CAPACITY
        waits += refused
    figure(f"five times capacity: seconds until the slowest of {len(waits)} refusals", max(waits), 1)


def test_a_full_server_refuses_at_tritons_ports_too_and_our_clients_wait(server):
    grpc, http = server.triton.of("grpc"), server.triton.of("http")
    with ThreadPoolExecutor(CAPACITY) as threads, ExitStack() as held:
        streams = [held.enter_context(closing(grpc_stream(server, SENTENCE * 30))) for _ in range(CAPACITY)]
        assert all(threads.map(next, streams))
        for client in (GrpcClient(grpc, wait=False), HttpClient(http, wait=False)):
            with pytest.raises(BusyError, match=f"{CAPACITY} requests are in progress"):
                client.synthesize("Hi.")
        busy = 'speechrt_requests_total{outcome="busy"}'
        before, patient = server.metrics()[busy], threads.submit(HttpClient(http).synthesize, "Hi.")
        eventually(lambda: server.metrics()[busy] > before + 2)
        held.close()
        assert patient.result().seconds > 0


@pytest.mark.parametrize("call", [raw, websocket, grpc_stream] if FULL else [raw])
def test_a_reader_who_pauses_holds_the_work_up_and_loses_nothing(server, oracle, call):
    def made_seconds():
        return (gauges(server.triton)["llm", "rows"] - before) / 25

    def has_stopped():
        earlier = made_seconds()
        time.sleep(1)
        return made_seconds() == earlier

    text, before = SENTENCE * 30, gauges(server.triton)["llm", "rows"]
    with closing(call(server, text)) as stream:
        first = next(stream)
        eventually(has_stopped, 120)
        paused_at = made_seconds()
        assert 30 <= paused_at < 90 and server.metrics()["speechrt_open_requests"] == 1
        print(f"\n{call.__name__}: {paused_at:.0f} s were made for a reader who had stopped")
        if FULL:
            assert_is([first, *stream], Speech.join(oracle.stream(text, voice="low", seed=0)))
        else:
            assert any(made_seconds() > paused_at for _ in stream)
