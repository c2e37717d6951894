import subprocess
from contextlib import closing

import pytest

from speechrt import Speech
from speechrt_app.serving.triton.watchdog import is_running
from tests.helpers.audio import tone
from tests.support import ROOT, eventually, program
from tests.trials.callers import Cut, assert_is, events, grpc_stream, raw, samples, websocket
from tests.trials.harness import SENTENCE, Endpoint, Server, free_port


@pytest.fixture
def other(tmp_path):
    with closing(Server(tmp_path, "--one-process", "--idle-seconds", "5")) as second:
        yield second


@pytest.fixture
def proxy(server, other):
    """Traefik with the routes of the Compose file's balancer, which are those that docs/kubernetes.md advises too."""
    endpoint, routes = Endpoint(free_port()), ROOT / "docker/routes.yaml"
    flags = [f"--entrypoints.web.address={endpoint.address}", f"--providers.file.filename={routes}"]
    replicas = {"REPLICAS": f"{server.address} {other.address}"}
    with subprocess.Popen([program("traefik"), *flags, "--global.checknewversion=false"], env=replicas) as traefik:
        try:
            eventually(endpoint.is_ready)
            yield endpoint
        finally:
            traefik.kill()


def test_two_replicas_behind_traefik_of_which_one_is_killed(server, other, proxy, tmp_path):
    unread = grpc_stream(other, SENTENCE * 30)
    next(unread)
    Speech(tone(150, 2), 24_000).save(clip := tmp_path / "clip.wav")
    assert other.form("/v1/audio/voices", name="shared", audio_sample=clip.read_bytes(), ref_text="A tone.")[0] == 200
    expected = Speech(samples(raw(other, "Hi.", voice="shared")), 24_000)

    done = 'speechrt_requests_total{outcome="done"}'
    before = server.metrics()[done]
    for call in (raw, events, websocket, raw):
        assert_is(call(proxy, "Hi.", voice="shared"), expected)
    eventually(lambda: server.metrics()[done] == before + 2)

    eventually(other.is_idle)  # it has given up on the stream that nobody reads
    with pytest.raises(Cut, match="no audio was read for 5 s"):
        list(unread)

    pair = [raw(proxy, SENTENCE * 4, voice="shared") for _ in range(2)]
    assert all(map(next, pair))
    processes, regions = other.processes(), other.shared_memory()
    other.process.kill()
    other.process.wait()
    for call in (raw, events, websocket) * 3:
        assert_is(call(proxy, "Hi.", voice="shared"), expected)
    assert sorted(map(is_whole, pair)) == [False, True]
    eventually(lambda: not any(map(is_running, processes)))
    assert regions and not any(region.exists() for region in regions) and not list(other.scratch.glob("speechrt-*"))
    assert proxy.ask("DELETE", "/v1/audio/voices/shared")[0] == 200


def is_whole(stream):
    try:
        return bool(list(stream))
    except Cut:
        return False
