"""A server without a key refuses a browser that calls it by a foreign name, and no other caller."""

import argparse
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from speechrt import InputError
from speechrt_app.commands import serve

FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"


def status_of(address, host, headers, path="/v1/audio/voices"):
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", path, headers={"host": host, **headers})
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8080", 200),
        ("app.localhost", 200),
        ("127.0.0.1:8080", 200),
        ("[::1]:8080", 200),
        ("[::1]", 200),
        ("TTS.test.:443", 200),
        ("other.test:8080", 403),
        ("localhost.other.test", 403),
        ("127.0.0.1.other.test", 403),
        ("more.tts.test", 403),
    ],
)
def test_a_browser_needs_a_name_that_the_server_knows(served, host, status):
    assert status_of(served.address, host, {"user-agent": FIREFOX}) == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"user-agent": "curl/8.5.0"}, 200),
        ({"user-agent": "node", "sec-fetch-mode": "cors"}, 200),
        ({"user-agent": "Mozilla/5.0 (Windows NT 10.0; en-US) PowerShell/7.4.0"}, 200),
        ({"origin": "http://other.test"}, 403),
        ({"referer": "http://other.test/"}, 403),
        ({"sec-fetch-site": "same-origin"}, 403),
    ],
)
def test_other_programs_may_use_any_name(served, headers, status):
    assert status_of(served.address, "other.test", headers) == status


def test_the_websocket_has_the_same_rule(served):
    def open_as(name, user_agent):
        host, _, port = served.address.partition(":")
        with socket.create_connection((host, int(port)), 30) as line:
            url = f"ws://{name}/v1/audio/speech/stream"
            with connect(url, sock=line, origin=f"http://{name}", user_agent_header=user_agent):
                pass

    open_as("tts.test", FIREFOX)
    open_as("other.test", None)  # This is how websocket-client connects.
    with pytest.raises(InvalidStatus, match="403") as refusal:
        open_as("other.test", FIREFOX)
    assert b"--allow-host" in refusal.value.response.body


def test_tritons_http_port_has_the_same_rule(served):
    callers = [("other.test", FIREFOX), ("tts.test", FIREFOX), ("other.test", "curl/8.5.0")]
    address = served.triton.of("http")
    assert [status_of(address, host, {"user-agent": agent}, "/v2") for host, agent in callers] == [403, 200, 200]


def checked_listeners(flags, has_keys=False):
    parser = argparse.ArgumentParser()
    serve.add_flags(parser)
    return list(serve._allowed_hosts(parser.parse_args(flags.split()), has_keys))


def test_a_key_or_an_open_address_turns_the_check_off():
    everywhere = "--host 0.0.0.0 --triton-host 0.0.0.0"
    assert checked_listeners("") == checked_listeners(f"{everywhere} --allow-host localhost") == ["gateway", "http"]
    assert checked_listeners("--allow-host tts.test", has_keys=True) == ["http"]
    assert checked_listeners(everywhere) == []


def test_a_url_is_not_taken_for_a_name():
    with pytest.raises(InputError, match="is not a host's name"):
        checked_listeners("--allow-host https://tts.test")
