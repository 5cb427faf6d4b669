"""Times pack-buffers on hard problems, beside MiniMalloc, and on 100,000 random buffers."""

import argparse
import random
import resource
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

COUNT = 100_000
Draw = Callable[[random.Random], int]
# Each is a name, a lifetime and a size. Starts are uniform over COUNT ticks.
LARGE: list[tuple[str, Draw, Draw]] = [
    ("up to 40 ticks, uniform sizes", lambda r: r.randint(1, 40), lambda r: r.randint(1, 4096)),
    ("up to 200 ticks, uniform sizes", lambda r: r.randint(1, 200), lambda r: r.randint(1, 4096)),
    (
        "up to 2,000 ticks, powers of 2",
        lambda r: r.randint(1, 2000),
        lambda r: 1 << r.randrange(14),
    ),
    (
        "up to 20 ticks, 2% up to 50,000",
        lambda r: r.randint(1, 20 if r.random() < 0.98 else 50_000),
        lambda r: r.randint(1, 4096),
    ),
    ("up to 100,000 ticks", lambda r: r.randint(1, COUNT), lambda r: r.randint(1, 4096)),
]


def child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(command: list[str], repeats: int) -> tuple[float, str]:
    """Returns the median CPU seconds of a command, and what it printed."""
    seconds = []
    for _ in range(repeats):
        start = child_seconds()
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds.append(child_seconds() - start)
    return statistics.median(seconds), result.stdout


def hard_problems(arguments: argparse.Namespace, output: Path) -> None:
    print("| problem | buffers | pack-buffers, s | MiniMalloc, s |\n|---|---|---|---|")
    totals = [0.0, 0.0]
    for path in sorted(arguments.problems.glob("*.csv")):
        name, capacity = path.stem.split(".")
        flag = f"--capacity={capacity}"
        commands = [[arguments.program, str(path), "-o", str(output), flag]]
        if arguments.minimalloc:
            commands.append([arguments.minimalloc, f"--input={path}", f"--output={output}", flag])
        cells = ["", ""]
        for column, command in enumerate(commands):
            seconds, _ = timed(command, arguments.repeats)
            totals[column] += seconds
            cells[column] = f"{seconds:.2f}"
        print(f"| {name} | {len(path.read_text().splitlines()) - 1} | {' | '.join(cells)} |")
    print("| all | |", " | ".join(f"{total:.2f}" if total else "" for total in totals), "|\n")


def large_problems(arguments: argparse.Namespace, output: Path) -> None:
    print("| lifetimes and sizes | gap | s |\n|---|---|---|")
    path = output.with_name("large.csv")
    for name, lifetime, size in LARGE:
        generator = random.Random(1)
        rows = ["id,lower,upper,size"]
        for index in range(COUNT):
            lower = generator.randrange(COUNT)
            rows.append(f"{index},{lower},{lower + lifetime(generator)},{64 * size(generator)}")
        path.write_text("\n".join(rows))
        seconds, text = timed([arguments.program, str(path), "-o", str(output)], arguments.repeats)
        print(f"| {name} | {text.split()[-1]} | {seconds:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=Path, help="a folder of NAME.CAPACITY.csv files")
    parser.add_argument("--minimalloc", help="a MiniMalloc binary to compare with")
    parser.add_argument(
        "--program", default=str(Path(__file__).parents[1] / "build/bin/pack-buffers")
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.problems:
            hard_problems(arguments, Path(folder) / "out.csv")
        large_problems(arguments, Path(folder) / "out.csv")


if __name__ == "__main__":
    main()
