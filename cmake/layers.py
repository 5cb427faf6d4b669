"""Checks what the folders of ir/, passes/ and runtime/ include: see docs/architecture.md."""

import graphlib
import re
import sys
from pathlib import Path

PARTS = ("ir", "passes", "runtime")  # Each may include those before it.
PUBLIC_ONLY = ("ir/ops/contrib", "passes/simplify", "passes/legalize", "passes/fusion")
PROVIDER = "tools/ort_provider"  # It too has only the public headers.
MOST_LOOSE_FILES = 10
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def private_includes(root: Path) -> list[tuple[Path, Path]]:
    """Each source with each header of another folder that it includes, public ones aside."""
    pairs = []
    for part in PARTS:
        for path in sorted((root / part).rglob("*")):
            if path.suffix not in (".cc", ".h", ".hip"):
                continue
            source = path.relative_to(root)
            for header in map(Path, INCLUDE.findall(path.read_text())):
                if (root / header).is_file() and header.parent != source.parent:
                    pairs.append((source, header))
    return pairs


def cycle(pairs: list[tuple[Path, Path]], depth: int) -> list[str]:
    """Folders that include each other, with those deeper than `depth` counted as their parents."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for pair in pairs:
        source, header = ("/".join(path.parent.parts[:depth]) for path in pair)
        if source != header:
            sorter.add(header, source)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return [f"these folders include each other: {' -> '.join(error.args[1])}"]
    return []


def faults(root: Path) -> list[str]:
    pairs = private_includes(root)
    found = cycle(pairs, 2) or cycle(pairs, sys.maxsize)
    for source, header in pairs:
        if source.as_posix().startswith(PUBLIC_ONLY):
            found.append(f"{source} includes {header}, which is not public")
        elif header.parts[0] not in PARTS[: PARTS.index(source.parts[0]) + 1]:
            found.append(f"{source} includes {header}, which is built on it")
    for path in sorted([*(root / "include").rglob("*.h"), *(root / PROVIDER).glob("*")]):
        for name in INCLUDE.findall(path.read_text()):
            if (root / name).is_file() and (root / name).parent != path.parent:
                found.append(f"{path.relative_to(root)} includes {name}, which is not public")
    for part in PARTS:
        loose = sum(path.is_file() for path in (root / part).glob("*"))
        if loose > MOST_LOOSE_FILES:
            found.append(f"{part}/ has {loose} loose files; give them folders")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parents[1])) or 0)
