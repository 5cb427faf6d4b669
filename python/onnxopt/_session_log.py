"""What ONNX Runtime logs while it opens a model.

It logs to the standard error, and crashes on some nodes that lack what their kernel expects. So
each thread opens its sessions in a process of its own, which is replaced when it dies.
"""

import multiprocessing
import os
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import onnxruntime


def _serve(pipe: Connection, log: str) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 0
    options.intra_op_num_threads = 1
    while True:
        model, provider = pipe.recv()
        try:
            session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=0)
            pipe.send("" if provider in session.get_providers() else "it was not loaded")
        except Exception as error:  # ONNX Runtime's exceptions have no other base in common.
            pipe.send(str(error))


class _Opener:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        self._start()

    def _start(self) -> None:
        self._log.touch()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, str(self._log)), daemon=True).start()
        theirs.close()

    def open(self, model: bytes, provider: str) -> tuple[str, str]:
        os.truncate(self._log, 0)
        try:
            self._pipe.send((model, provider))
            error = self._pipe.recv()
        except (EOFError, OSError):
            error = "it crashed"
            self._start()
        return self._log.read_text(errors="replace"), error


_own = threading.local()


def open_session(model: bytes, provider: str) -> tuple[str, str]:
    """The log, and the error if there is one."""
    if not hasattr(_own, "opener"):
        _own.opener = _Opener()
    opener: _Opener = _own.opener
    return opener.open(model, provider)
