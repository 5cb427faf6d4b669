"""Runs clang-tidy on the project's sources, skipping those that have passed unchanged before.

The standard library and Abseil take most of clang-tidy's time. So the headers that the build
precompiles for GCC are precompiled here for Clang, and a folder's files are checked in batches.
Each must still compile by itself, as it does in a debug build.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onnx-opt-tidy"
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
USING = re.compile(r"^\s*using (namespace )?[\w:]+;", re.MULTILINE)
BATCH_SIZE = 8


@cache
def includes(path: Path) -> list[Path]:
    """The project's own files that `path` names."""
    names = INCLUDE.findall(path.read_text())
    places = [folder / name for name in names for folder in (ROOT, ROOT / "include")]
    return [place for place in places if place.is_file()]


def fingerprint(source: Path) -> str:
    """Changes whenever clang-tidy could judge `source` differently."""
    seen = {source}
    unread = [source]
    while unread:
        fresh = set(includes(unread.pop())) - seen
        seen |= fresh
        unread.extend(fresh)
    digest = hashlib.sha256()
    for path in [*sorted(seen), ROOT / ".clang-tidy", ROOT / "environments" / "lint.yml"]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def clang_flags(command: str) -> list[str]:
    """GCC's command line as Clang needs it, without warnings, files or GCC's own options."""
    words = shlex.split(command)
    flags = ["-w"]
    for previous, word in zip(words, words[1:], strict=False):
        if (
            word.startswith(("-D", "-I", "-isystem", "-idirafter", "-std"))
            or previous == "-isystem"
        ):
            flags.append(word)
    compiler = Path(next(word for word in words if word.endswith(("g++", "c++"))))
    sysroot = compiler.parents[1] / compiler.name.rpartition("-")[0] / "sysroot"
    if sysroot.is_dir():
        flags += [f"--target={sysroot.parent.name}", f"--sysroot={sysroot}"]
        flags.append(f"--gcc-toolchain={compiler.parents[1]}")
        # For omp.h.
        flags += [f"-idirafter{path}" for path in compiler.parents[1].glob("lib/gcc/*/*/include")]
    return flags


def precompile(header: str, flags: list[str], build: Path) -> list[str]:
    output = build / f"{header}.clang.pch"
    shared = [flag for flag in flags if not flag.startswith("-D")]
    source = ROOT / "cmake" / header
    subprocess.run(
        [
            "clang-22",
            "-c",
            "-xc++-header",
            "-fpch-instantiate-templates",
            *shared,
            source,
            "-o",
            output,
        ],
        check=True,
    )
    return ["-include-pch", str(output)]


def batches(flags: dict[Path, list[str]]) -> list[list[Path]]:
    """A file with a using-declaration stays alone, or another file could make it look used."""
    groups: dict[tuple[Path, str], list[Path]] = {}
    for source, own in flags.items():
        place = source if USING.search(source.read_text()) else source.parent
        groups.setdefault((place, shlex.join(own)), []).append(source)
    return [
        group[start : start + BATCH_SIZE]
        for group in groups.values()
        for start in range(0, len(group), BATCH_SIZE)
    ]


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)


def tidy(source: Path, flags: list[str]) -> subprocess.CompletedProcess[str]:
    return run("clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", source, "--", *flags)


def pass_together(batch: list[Path], flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder) / "batch.cc"
        joined.write_bytes(b"\n".join(source.read_bytes() for source in batch))
        if tidy(joined, flags).returncode != 0:
            return False
    return run("clang-22", "-fsyntax-only", *flags, *batch).returncode == 0


def check(batch: list[Path], flags: list[str]) -> int:
    """How many files have findings. A batch that fails is checked file by file, to name them."""
    clean = len(batch) > 1 and pass_together(batch, flags)
    failures = 0
    for source in batch:
        if not clean and (result := tidy(source, flags)).returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            failures += 1
        else:
            (PASSED / fingerprint(source)).touch()
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("files", nargs="*", type=Path, help="by default, all that the build has")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    # The examples are projects of their own, which need no more than a program's flags.
    commands |= dict.fromkeys(
        ROOT.glob("examples/*/*.cc"), commands[ROOT / "tools/onnx_opt/main.cc"]
    )
    wanted = {path.resolve() for path in arguments.files}
    build = arguments.build.resolve()
    sources = [
        source
        for source in sorted(commands)
        if not source.is_relative_to(build)
        and (not wanted or source in wanted)
        and not (PASSED / fingerprint(source)).exists()
    ]
    headers = {s: "test_pch.h" if s.is_relative_to(ROOT / "tests") else "pch.h" for s in sources}
    precompiled = {
        header: precompile(header, clang_flags(commands[source]), build)
        for header, source in {header: source for source, header in headers.items()}.items()
    }
    flags = {s: clang_flags(commands[s]) + precompiled[headers[s]] for s in sources}

    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = sum(pool.map(lambda batch: check(batch, flags[batch[0]]), batches(flags)))
    print(f"clang-tidy: {len(sources)} files checked, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
