"""Finds the programs and the optional model collection, and runs a program."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("ONNXOPT_PROGRAMS", ROOT / "build" / "bin"))
MODELS = Path(os.environ["ONNXOPT_MODELS"]) if os.environ.get("ONNXOPT_MODELS") else None


def run(program, *arguments, status=0):
    """Runs one of the project's programs, checks its exit status and returns the result."""
    command = [str(PROGRAMS / program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != status:
        raise AssertionError(f"{' '.join(command)} gave {result.returncode}:\n{result.stderr}")
    return result


def stream_every_weight(path, device):
    """Lowers the model in place, under a limit that the placement does not get to see."""
    is_nvidia = device == "gpu" and Path("/dev/nvidiactl").exists()
    flags = ["-q", "-o", path, "--target=hip-nvidia" if is_nvidia else "--target=hip-amd"]
    passes = "normalize,simplify,legalize,assign-devices,insert-copies,fuse,choose-layout"
    run("onnx-opt", path, *flags, f"--passes={passes}", "--placement=gpu-first")
    passes = "stream-weights,schedule-streams,plan-memory,verify-plan"
    run("onnx-opt", path, *flags, f"--passes={passes}", "--gpu-memory=1")
