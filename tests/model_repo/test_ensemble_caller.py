"""Against a stand-in for Triton's Python API. On Python 3.12, test_ensemble.py meets the real crash."""

import importlib
import sys
import weakref
from unittest.mock import MagicMock

from speechrt.messages import Done
from speechrt.request import Request
from speechrt_triton import codec
from tests.support import eventually


class Responses(list):
    pass


def test_a_finished_call_outlives_tritons_own_reference_and_is_then_freed(monkeypatch):
    monkeypatch.setenv("SPEECHRT_SECRET", "secret")
    pb, response, calls = MagicMock(), MagicMock(), []
    response.has_error.return_value = False
    response.output_tensors.return_value = [MagicMock(as_numpy=lambda: codec.encode(Done("a")))]

    def call(decoupled):
        calls.append(weakref.ref(responses := Responses([response])))
        return responses

    pb.InferenceRequest.return_value.exec = call
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", pb)
    module = importlib.import_module("speechrt_triton.ensemble_caller")
    del sys.modules[module.__name__]
    caller = module.EnsembleCaller("ensemble", ["step"])
    caller.speak("a", Request("Hi."), (heard := []).append, heard.append)
    assert list(map(type, heard)) == [Done]
    assert calls[0]() is not None
    module._KEEP_FINISHED_SECONDS = 0
    eventually(lambda: calls[0]() is None)
    caller.close()
