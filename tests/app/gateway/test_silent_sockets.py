"""WebSockets that send nothing cannot hold every connection. The gateway is real, and has no Triton."""

import http.client
import json
import socket
from contextlib import ExitStack, closing

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from speechrt_app.gateway import silent_sockets
from speechrt_app.gateway.server import gateway
from speechrt_app.gateway.service import Service
from speechrt_app.server_status import ServerStatus
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_triton.limits import Limits

PATH = "/v1/audio/speech/stream"


@pytest.fixture
def address(seeded_model):
    service = Service(seeded_model, "seeded", Limits(max_connections=3), ServerStatus("ready"), [])
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        gateway(listener, service, Addresses.unused().of("grpc"), "cosyvoice3"),
    ):
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def held(address):
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(silent_sockets, "_FIRST_MESSAGE_SECONDS", 0)


def status_of(connection):
    connection.request("GET", "/v1/models")
    with connection.getresponse() as response:
        response.read()
        return response.status


def is_served(line):
    line.send(json.dumps({"type": "session.config"}))
    line.send(json.dumps({"type": "input.cancel"}))
    return json.loads(line.recv(30))["type"] == "session.cancelled"


def test_a_newcomer_takes_the_oldest_silent_sockets_place_and_never_an_idle_agents(address, held, no_grace):
    agent, older, newer = (held(connect(f"ws://{address}{PATH}")) for _ in range(3))
    assert is_served(agent)
    newcomer = held(closing(http.client.HTTPConnection(address, timeout=30)))
    assert [status_of(newcomer), status_of(newcomer)] == [200, 200]
    with pytest.raises(ConnectionClosed, match=r"1013.*has sent nothing"):
        older.recv(30)
    assert is_served(newer), "a socket that is past its deadline stays while nobody needs its place"
    assert status_of(held(closing(http.client.HTTPConnection(address, timeout=30)))) == 429
    assert is_served(agent)


def test_a_peer_that_never_answers_the_close_loses_its_connection_at_once(address, held, no_grace):
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    mute = [held(closing(http.client.HTTPConnection(address, timeout=5))) for _ in range(3)]
    for connection in mute:
        connection.request("GET", PATH, headers=upgrade | {"sec-websocket-key": "A" * 22 + "=="})
        assert b" 101 " in connection.sock.recv(1000)
    assert is_served(held(connect(f"ws://{address}{PATH}")))
    assert b"has sent nothing" in held(mute[0].sock.makefile("rb")).read()


def test_a_socket_keeps_its_place_until_its_deadline(address, held):
    lines = [held(connect(f"ws://{address}{PATH}")) for _ in range(3)]
    assert status_of(held(closing(http.client.HTTPConnection(address, timeout=30)))) == 429
    assert all(map(is_served, lines))
