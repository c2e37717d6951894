import pytest

from speechrt.pipeline.messages import AppendText, Cancel, Done, Failed, Message, Silence
from speechrt.pipeline.stage import IDLE_TIMEOUT_SECONDS, Stage
from tests.support import drive


class Echo(Stage):
    name = "echo"

    def __init__(self):
        super().__init__(max_batch=2)
        self.released, self.now = 0, 0.0
        self.clock = lambda: self.now

    def open(self, message):
        return [message], []

    def accept(self, state, message):
        state.append(message)

    def can_run(self, state):
        return bool(state)

    def is_drained(self, state):
        return not state

    def release(self, state):
        self.released += 1

    def run(self, batch):
        if any(state[0].request_id == "broken" for state in batch):
            raise RuntimeError("it broke\nwith details")
        return [state.pop(0) for state in batch]


def test_done_follows_the_last_output():
    stage = Echo()
    assert [type(m) for m in drive(stage, [Message("a"), Message("a"), Done("a")])] == [Message, Message, Done]
    assert (stage.released, stage.gauges()["requests"]) == (1, 0)


def test_requests_take_turns():
    assert "".join(m.request_id for m in drive(Echo(), [Message(name) for name in "aaabbbccc"]))[:6] == "abcabc"


@pytest.mark.parametrize("ending", [Cancel("a"), Failed("a", "internal", "upstream")])
def test_an_ended_request_is_freed_once_and_stays_ended(ending):
    stage = Echo()
    assert [type(m) for m in drive(stage, [Message("a"), ending, Message("a"), ending, Done("a")])] == [Failed]
    assert (stage.released, stage.gauges()["requests"]) == (1, 0)


def test_a_cancel_may_overtake_its_request():
    assert [type(m) for m in drive(Echo(), [Cancel("a"), Message("a")])] == [Failed]


def test_control_for_an_unknown_request_opens_nothing():
    stage = Echo()
    assert (drive(stage, [AppendText("a", "x")]), stage.gauges()["requests"]) == ([], 0)


def test_an_error_fails_the_request_and_not_the_stage():
    stage = Echo()
    failed = drive(stage, [Message("broken")])[0]
    assert failed.reason == "the echo stage failed: it broke" and "it broke" not in failed.public_reason
    assert (stage.released, len(drive(stage, [Message("a")]))) == (1, 1)


def test_only_idle_requests_time_out():
    stage = Echo()
    drive(stage, [Message("idle")])
    stage.receive([Message("queued")])
    stage.now = IDLE_TIMEOUT_SECONDS - 1
    assert stage.expire() == []
    stage.now += 2
    assert [(m.request_id, m.kind) for m in stage.expire()] == [("idle", "timeout")]
    assert stage.released == 1


def test_a_silence_keeps_its_place_among_the_outputs():
    messages = [Message("a"), Message("a"), Silence("a", 1, 25), Silence("a", 1, 25), Message("a"), Silence("a", 1, 25)]
    *out, done = drive(Echo(), [*messages, Done("a")])
    assert out == messages and isinstance(done, Done)
