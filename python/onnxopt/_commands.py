"""The commands that pip installs: the programs' own code, in a process that can load Python."""

import io
import os
import signal
import sys
import traceback
from typing import NoReturn

from onnxopt import _gpu
from onnxopt._native import run_command
from onnxopt.errors import Error


def _main(name: str) -> NoReturn:
    # As in any other program, Ctrl-C and a closed pipe end it at once.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    try:
        sys.exit(run_command(name, sys.argv[1:], os.path.dirname(os.path.realpath(sys.argv[0]))))
    except Error as error:
        # The program has printed it. A traceback helps only if it leads into an extension.
        frames = traceback.extract_tb(error.__traceback__)
        if any(os.path.dirname(frame.filename) != os.path.dirname(__file__) for frame in frames):
            raise
        sys.exit(1)


def onnx_opt() -> NoReturn:
    _main("onnx-opt")


def onnx_run() -> NoReturn:
    _gpu.find_cuda()
    _main("onnx-run")


def onnx_golden() -> NoReturn:
    _main("onnx-golden")
