"""Runs rounds of the differential test, and prints each fault."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import differential
from differential.modes import WITHOUT_GPU, Round, Tally


def run_round(arguments, seed: int) -> Tally:
    return Round(seed, arguments.only, arguments.keep).run(arguments.modes.split(","))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=differential.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", default="0", help="SEED or FIRST:END; each is one round")
    parser.add_argument(
        "--modes", default=",".join(WITHOUT_GPU), help="of %(default)s, gpu and emu:ARCH"
    )
    parser.add_argument("--only", default="*", help="globs over OPERATOR/TYPE, with commas between")
    parser.add_argument("--keep", type=Path, help="a folder for the models and data that fail")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    first, _, end = arguments.seeds.partition(":")
    seeds = range(int(first), int(end or int(first) + 1))
    total = Tally()
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for tally in pool.map(partial(run_round, arguments), seeds):
            total.add(tally)
            for fault in tally.faults:
                print(fault, flush=True)
    print(f"{len(total.faults)} faults in {total.compared.total()} results: {dict(total.compared)}")
    return 1 if total.faults else 0


if __name__ == "__main__":
    sys.exit(main())
