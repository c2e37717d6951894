"""One request's deadline, credit and end, with a fake clock and a stand-in for Triton's sender."""

import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from speechrt import Speech
from speechrt.errors import DeadlineError
from speechrt.pipeline.messages import AppendText, Audio, Cancel, Credit, Opened
from speechrt.request import Request
from speechrt_client.contract import Caller, MoreText
from speechrt_triton.front import request_session
from speechrt_triton.front.shared_admission import SharedAdmission
from speechrt_triton.limits import Limits
from speechrt_triton.status_table import StatusTable

CHUNK = Audio("a", Speech(np.zeros(8000, np.float32), 8000), 25)


@pytest.fixture
def front(tmp_path, monkeypatch):
    status_table = StatusTable.create(tmp_path / "board")
    desk = SharedAdmission("front", status_table, Limits(deadline_seconds=100, idle_seconds=30, max_characters=10_000))
    own = SimpleNamespace(status_table=status_table, ahead=0, posted=[], ends=[])
    monkeypatch.setattr(request_session, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + own.ahead))
    reply = MagicMock(is_cancelled=lambda: False, end=own.ends.append)
    own.open = lambda request, paced=True: request_session.RequestSession(
        "a", request, Caller(paced), reply, desk, own.posted.append
    )
    return own


@pytest.mark.parametrize(("characters", "allowed"), [(3, 100), (8192, 200)])
def test_a_request_that_keeps_sending_still_meets_its_deadline(front, characters, allowed):
    call = front.open(Request("a" * characters, stream=True), paced=False)
    while not front.ends:
        front.ahead += 7
        call.take(CHUNK)
        call.check()
    assert allowed < front.ahead <= allowed + 7 and isinstance(front.ends[0], DeadlineError)
    call.end(None)
    assert (len(front.ends), type(front.posted[-1]), front.status_table.load().requests) == (1, Cancel, 0)


@pytest.mark.parametrize(
    ("live", "chunks", "cause"), [(0, 0, "audio was made"), (1, 0, "text came"), (0, 1, "was read")]
)
def test_an_idle_request_ends_with_what_it_lacked(front, live, chunks, cause):
    call = front.open(Request("Hi.", stream=True, live=bool(live)))
    for _ in range(chunks):
        call.take(CHUNK)
    for front.ahead in (29, 31):
        assert not front.ends
        call.check()
    assert f"{cause} for 30 s" in str(front.ends[0])


def test_credit_follows_what_was_read_and_never_more_than_was_sent(front):
    call = front.open(Request("Hi.", stream=True))
    for _ in range(9):
        call.take(CHUNK)
    for chunks in (-1, 3, 5, 2, 10**9):
        call.mark_read(chunks)
    assert [(type(message), message.played_tokens) for message in front.posted] == [(Credit, 125), (Credit, 225)]


def test_live_text_waits_for_the_stages_and_counts_towards_the_limit(front):
    call = front.open(Request("", stream=True, live=True))
    call.add(MoreText("a", "a" * 6000, False))
    assert not front.posted
    call.take(Opened("a"))
    call.add(MoreText("a", "a" * 6000, False))
    assert list(map(type, front.posted)) == [AppendText, Cancel] and "over 10000 characters" in str(front.ends[0])
