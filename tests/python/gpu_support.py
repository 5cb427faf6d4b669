"""Decides whether the tests that need a GPU run, and names the emulated ones."""

import functools
import os
import subprocess
import unittest

from support import PROGRAMS, ROOT

EMULATED = ["emu:gfx90a", "emu:gfx942", "emu:gfx1100", "emu:gfx1201"]
# Compiling takes most of a test's time on them, so the tests share what has been compiled.
SHARED_CACHE = "--cache-dir=" + os.environ.get(
    "ONNXOPT_TEST_CACHE", str(PROGRAMS.parent / "tests/kernels")
)

# A plug-in or a driver that fails gives another sentence.
ABSENT = "no GPU can be used; "


def why_no_gpu(probe: subprocess.CompletedProcess[str]) -> str | None:
    """The reason to skip, if the probe says that there is no GPU. Any other failure is one."""
    if probe.returncode == 0:
        return None
    if probe.returncode == 1 and ABSENT in probe.stderr:
        return probe.stderr.strip()
    raise AssertionError(f"the probe for a GPU gave {probe.returncode}:\n{probe.stderr}")


@functools.cache
def probe_gpu() -> subprocess.CompletedProcess[str]:
    command = [PROGRAMS / "onnx-run", ROOT / "examples" / "demo.onnxtxt", "--device=gpu"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def require_gpu() -> None:
    if reason := why_no_gpu(probe_gpu()):
        raise unittest.SkipTest(reason)
