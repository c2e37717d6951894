"""`--log-text`, `--one-process` and `--drain-seconds`, on a real server that has all three."""

import signal
import time
from contextlib import closing

import pytest

from tests.support import FULL, eventually
from tests.trials.callers import Cut, assert_survives_a_pause, raw
from tests.trials.harness import AUTH, SENTENCE, Server

DRAIN_SECONDS = 2


@pytest.fixture(scope="module")
def flagged_server(tmp_path_factory):
    flags = ("--one-process", "--log-text", "--drain-seconds", str(DRAIN_SECONDS))
    with closing(Server(tmp_path_factory.mktemp("flagged"), *flags)) as running:
        yield running


def request_line(server, text):
    """Speaks the text, and returns the log's `request` line for it."""

    def lines():
        return [line for line in server.log() if (line["message"], line.get("request_id")) == ("request", "call-8")]

    with server.speech(text, AUTH | {"x-request-id": "call-8"}) as response:
        assert response.status == 200 and response.read()
    eventually(lines, 10)
    return lines()[0]


def test_without_log_text_the_log_does_not_quote_the_text(server):
    assert "text" not in request_line(server, "Okapi.")
    assert "okapi" not in str(server.log()).lower()


def test_with_log_text_the_log_quotes_the_text(flagged_server):
    assert request_line(flagged_server, "Okapi.")["text"] == "Okapi."


def test_a_pause_of_the_one_process_costs_only_its_delay(flagged_server, oracle):
    assert_survives_a_pause(
        flagged_server, oracle, flagged_server.process_of("cosyvoice3_engine"), 19.5 if FULL else 2.5
    )


def test_a_drain_that_times_out_cuts_its_requests_and_logs_why(flagged_server):
    """This stops the server, so it is the last test of the file."""
    # The stream is longer than the server makes ahead of its reader, so it stays open while nothing reads it.
    with closing(raw(flagged_server, SENTENCE * 30)) as stream:
        next(stream)
        signalled_at = time.monotonic()
        flagged_server.process.send_signal(signal.SIGTERM)
        eventually(lambda: any(line["level"] == "error" for line in flagged_server.log()), 15)
        assert time.monotonic() - signalled_at >= DRAIN_SECONDS
        assert flagged_server.process.wait(15) == 0
        with pytest.raises(Cut):
            list(stream)
    messages = [(line["level"], line["message"]) for line in flagged_server.log()]
    assert ("info", "finishing 1 requests before stopping; Ctrl-C stops at once") in messages
    assert ("error", "--drain-seconds have passed, so requests in progress are cut") in messages
    assert not [line for line in flagged_server.log() if "traceback" in line]
