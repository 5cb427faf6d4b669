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
