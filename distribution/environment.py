"""Makes the conda environment that builds onnx-opt, for ./dev and for pip alike.

    environment.py PREFIX FILE...    installs what the files list, and prints shell exports

It needs no conda tool: py-rattler solves and installs.
"""

import asyncio
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RATTLER = "py-rattler>=0.30,<0.31"  # As in pyproject.toml.


def listed(files: Sequence[Path], key: str) -> list[str]:
    """The entries of the list `key` in environment files, without those of a list inside it."""
    entries = []
    for file in files:
        keys = {}  # Of the list at each indent.
        for indent, word in re.findall(r"^( *)(?:- )?([^\s#]+)", file.read_text(), re.MULTILINE):
            if word.endswith(":"):
                keys[len(indent) + (4 if indent else 2)] = word[:-1]
            elif keys.get(len(indent)) == key:
                entries.append(word)
    return entries


def find_rattler() -> None:
    """pip provides it for a build. For ./dev it goes into .cache/, apart from the user's own."""
    folder = ROOT / ".cache" / re.sub(r"\W", "_", RATTLER)
    if not folder.is_dir():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(partial)]
        command += ["--root-user-action=ignore", RATTLER]
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
            sys.exit(f"cannot install {RATTLER}; {sys.executable} must be 3.10 or later, with pip")
        partial.rename(folder)
    sys.path.insert(0, str(folder))


async def solve_and_install(prefix: Path, files: Sequence[Path]) -> None:
    import rattler

    present = [rattler.PrefixRecord.from_path(path) for path in prefix.glob("conda-meta/*.json")]
    records = await rattler.solve(
        [os.environ.get("ONNXOPT_CHANNEL", "conda-forge")],
        [rattler.MatchSpec(spec, strict=False) for spec in listed(files, "dependencies")],
        locked_packages=present,
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    unwanted = listed(files, "without")
    wanted = [record for record in records if record.name.normalized not in unwanted]
    await rattler.install(wanted, prefix, show_progress=sys.stderr.isatty())


def missing(prefix: Path, files: Sequence[Path]) -> list[Path]:
    def is_installed(file: Path) -> bool:
        copy = prefix / ".installed" / file.name
        return copy.is_file() and copy.read_bytes() == file.read_bytes()

    return [file for file in files if not is_installed(file)]


def install(prefix: Path, files: Sequence[Path]) -> None:
    """Adds the packages of `files` to those that earlier calls have put into `prefix`."""
    fresh = missing(prefix, files)
    if not fresh:
        return
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("this builds only on x86-64 Linux; docs/building.md has the way with plain CMake")
    print(f"\n== Installing {', '.join(f.name for f in fresh)} into {prefix}", file=sys.stderr)
    done = prefix / ".installed"
    earlier = [ROOT / "environments" / copy.name for copy in done.glob("*.yml")]
    asyncio.run(solve_and_install(prefix, [*files, *filter(Path.is_file, earlier)]))
    if from_pypi := listed(fresh, "pip"):
        command = [str(prefix / "bin/python"), "-m", "pip", "install", "--quiet", *from_pypi]
        subprocess.run(command, stdout=sys.stderr, check=True)
    done.mkdir(exist_ok=True)
    for file in files:
        shutil.copy(file, done)


def variables(prefix: Path) -> dict[str, str]:
    """What makes CMake build with the environment at `prefix`."""
    cores = len(os.sched_getaffinity(0))
    return {
        "PATH": f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}",
        "CMAKE_PREFIX_PATH": str(prefix),
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_BUILD_PARALLEL_LEVEL": os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(cores)),
        "CXX": f"{prefix}/bin/x86_64-conda-linux-gnu-g++",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        # These let ccache serve precompiled headers, and other checkouts.
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_NOHASHDIR": "1",
        "CCACHE_DEPEND": "1",
        "CCACHE_COMPILERCHECK": "content",
        "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_mtime,include_file_ctime,locale",
    }


if __name__ == "__main__":
    place, *lists = (Path(argument).absolute() for argument in sys.argv[1:])
    if missing(place, lists):
        find_rattler()
        install(place, lists)
    for name, value in variables(place).items():
        print(f"export {name}={shlex.quote(value)}")
