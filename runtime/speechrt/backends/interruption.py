"""Stops a thread in the middle of a network, which may take a CPU many seconds to finish."""

from __future__ import annotations

import ctypes
import threading
from typing import Any
from weakref import WeakKeyDictionary

#: Each thread that calls ONNX Runtime has its own `RunOptions`, whose `terminate` flag ends that thread's call.
onnx_run_options: WeakKeyDictionary[threading.Thread, Any] = WeakKeyDictionary()


def interrupt(thread: threading.Thread) -> None:
    """Raises `SystemExit` in the thread once its current operator returns. The thread can run no network afterwards."""
    assert thread.ident is not None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
    if (options := onnx_run_options.get(thread)) is not None:
        options.terminate = True
