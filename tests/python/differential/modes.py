"""The ways in which the programs can change a result, each applied to a batch of cases."""

import json
import re
import subprocess
import tempfile
from collections import Counter, deque
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx
from gpu_support import EMULATED
from onnx import numpy_helper
from support import PROGRAMS

from differential import elementwise, movement, network, patterns, views  # noqa: F401
from differential.departures import follow_specification
from differential.draw import OPSETS, TEMPLATES, TYPES, admitted, feeds_of, make_model
from differential.judge import REFUSALS, Case, open_model, prepare

BATCH = 48
BASIC = (
    "Add Sub Mul Div Less Greater Reshape Transpose Unsqueeze Squeeze Expand Slice Concat Abs Exp "
    "Log Sqrt Erf Tanh Sin Cos Floor Ceil MatMul ReduceMean ReduceMax ReduceMin ReduceSum Split "
    "Gather GatherElements Pad Range Flatten"
)
PLAIN_ARG = {"attributes": {"select_last_index": [0]}}
# Between them, these lack every operator that legalize has a cure for.
TARGETS = {
    "narrow": {
        f"{BASIC} Equal": "float int32 int64",
        "Cast Where": "any",
        "ArgMax ArgMin": {"types": "float", **PLAIN_ARG},
    },
    "wide": {
        f"{BASIC} Cast Where GreaterOrEqual LessOrEqual And Pow": "any",
        "ArgMax ArgMin": {"types": "any", **PLAIN_ARG},
    },
}
RUNS = {
    "cpu": ["--device=cpu"],
    "sim": ["--device=sim", "--placement=gpu-first"],
    **{gpu: [f"--device={gpu}", "--placement=gpu-first"] for gpu in ["gpu", *EMULATED]},
}
WRITES = {
    "lower": ["--placement=gpu-first"],
    "fold": ["--passes=simplify"],
    "narrow": ["--passes=legalize", "--target=narrow.json"],
    "wide": ["--passes=legalize", "--target=wide.json"],
    "cuda": ["--target=cuda", "--emit=plain"],
    "webgpu": ["--target=webgpu", "--emit=plain"],
    "opset": ["--passes=legalize", "--target=cpu"],
}
WITHOUT_GPU = [*WRITES, "cpu", "sim"]


class RefusedError(Exception):
    pass


@dataclass
class Tally:
    faults: list[str] = field(default_factory=list)
    compared: Counter = field(default_factory=Counter)  # By mode.
    drawn: set[str] = field(default_factory=set)  # Templates and types that had a result.
    changed: set[tuple[str, str]] = field(default_factory=set)  # Modes, and what they replaced.

    def add(self, other):
        self.faults += other.faults
        self.compared += other.compared
        self.drawn |= other.drawn
        self.changed |= other.changed


def draw_case(index: int, type_name: str, opsets: list[int], seed: int) -> Case | None:
    template = TEMPLATES[index]
    for retry in range(6):
        rng = np.random.default_rng([seed, retry, *f"{template.name}{type_name}".encode()])
        if case := prepare(template, type_name, int(rng.choice(opsets)), seed, retry):
            case.dynamic = bool(rng.integers(2))
            case.destination = int(rng.choice([*OPSETS, *range(13, OPSETS.stop)]))
            return case
    return None


def draw_cases(seed: int, only: str) -> list[Case]:
    """In a process of its own, since some empty tensors crash ONNX Runtime."""
    pending, cases = deque(), []
    for index, template in enumerate(TEMPLATES):
        types = {opset: admitted(template, opset) for opset in OPSETS}
        for name in TYPES:
            opsets = [opset for opset in OPSETS if name in types[opset]]
            if opsets and any(fnmatch(f"{template.name}/{name}", g) for g in only.split(",")):
                pending.append((index, name, opsets, seed))
    while pending:
        with ProcessPoolExecutor(1) as pool, suppress(BrokenProcessPool):
            while pending:
                cases.append(pool.submit(draw_case, *pending.popleft()).result())
    return [case for case in cases if case is not None]


class Round:
    """One case of each template at each of its types."""

    def __init__(self, seed: int, only: str = "*", keep: Path | None = None):
        self.seed, self.keep = seed, keep
        self.tally = Tally()
        self.cases = sorted(draw_cases(seed, only), key=lambda c: (c.draw.opset, c.native))
        self.tally.drawn = {case.draw.name for case in self.cases}

    def run(self, modes) -> Tally:
        for mode in modes:
            cases = [case for case in self.cases if self._applies(mode, case)]
            for _, group in groupby(cases, lambda case: (case.draw.opset, case.native)):
                alike, step = list(group), 1 if mode == "opset" else BATCH
                for first in range(0, len(alike), step):
                    self._try(mode, alike[first : first + step])
        return self.tally

    def _applies(self, mode: str, case: Case) -> bool:
        if mode in RUNS:
            return not case.draw.undefined
        if mode == "opset":  # A move is the same for most types, and takes a process a case.
            return case.native and (case.draw.dtype == np.float32 or case.destination % 4 == 0)
        return case.native or mode in ("fold", "narrow")

    def _try(self, mode: str, batch: list[Case]):
        try:
            with tempfile.TemporaryDirectory() as folder:
                outcomes = self._outcomes(mode, batch, Path(folder))
        except RefusedError as error:
            failure = " ".join(str(error).split())
            blamed = re.search(r"\bc(\d+)_", failure)
            if len(batch) > 1:
                cut = int(blamed[1]) if blamed else len(batch) // 2
                for part in filter(None, ([batch[cut]], batch[:cut], batch[cut + 1 :])):
                    self._try(mode, part)
            elif not (mode == "opset" and "cannot move from opset" in failure and blamed):
                self._report(mode, batch[0], failure[:400])
            return
        for case, results in outcomes:
            self.tally.compared[mode] += 1
            fault = case.check(results)
            # A fold must keep ONNX Runtime's result. An expansion serves data that nobody has seen.
            if fault and (mode != "fold" or not case.native):
                specified = follow_specification(case)
                fault = fault if specified is None else specified.check(results)
            if fault:
                self._report(mode, case, fault)

    def _outcomes(self, mode, batch, folder):
        """The cases that the mode touched, each with its results."""
        model = self._model(mode, batch)
        feeds = {} if mode == "fold" else feeds_of([case.draw for case in batch])
        onnx.save(model, folder / "model.onnx")
        if mode in RUNS:
            return list(by_case(batch, run_model(folder, model, feeds, RUNS[mode])))
        if mode in TARGETS:
            table = {"vendor": "test", "ops": TARGETS[mode]}
            (folder / f"{mode}.json").write_text(json.dumps(table))
        flags = [f"--opset={batch[0].destination}"] if mode == "opset" else []
        call(folder, "onnx-opt", "model.onnx", "-o", "model.onnx", *WRITES[mode], *flags)
        written = onnx.load(folder / "model.onnx")
        left = {node.name: node for node in written.graph.node}
        gone = [node for node in model.graph.node if left.get(node.name) != node]
        self.tally.changed |= {(mode, node.op_type) for node in gone}
        touched = {int(node.name[1:].partition("_")[0]) for node in gone}
        if not touched and mode != "opset":
            return []
        results = None
        try:
            results = run_apart(written, feeds) if batch[0].native else None
        except RefusedError as error:
            # That ONNX Runtime lacks a kernel at an opset that the user chose is no wrong result.
            if mode != "opset" or "NOT_IMPLEMENTED" not in str(error):
                raise
            if batch[0].draw.undefined:
                return []
        results = results or run_model(folder, written, feeds, ["--device=cpu", "-O0"])
        return [
            outcome
            for index, outcome in enumerate(by_case(batch, results))
            if index in touched or mode == "opset"
        ]

    @staticmethod
    def _model(mode, batch):
        return make_model(
            [case.draw for case in batch],
            [case.expected for case in batch],
            constant=mode == "fold",
            dynamic=[case.dynamic for case in batch],
        )

    def _report(self, mode: str, case: Case, fault: str):
        label = f"{mode} to {case.destination}" if mode == "opset" else mode
        self.tally.faults.append(f"{label}: {case}: {fault}")
        if self.keep:
            folder = self.keep / f"{mode}-{case.draw.name.replace('/', '-')}-{self.seed}"
            folder.mkdir(parents=True, exist_ok=True)
            onnx.save(self._model(mode, [case]), folder / "model.onnx")
            save_tensors(folder, "input", case.draw.inputs.values() if mode != "fold" else [])
            save_tensors(folder, "output", case.expected)


def run_in_onnx_runtime(model, feeds) -> list[np.ndarray]:
    try:
        return open_model(model).run(None, feeds)
    except REFUSALS as error:
        raise RefusedError(str(error)) from None


def run_apart(model, feeds) -> list[np.ndarray]:
    """In a process of its own, so that a written model which crashes ONNX Runtime is named."""
    with ProcessPoolExecutor(1) as pool, suppress(BrokenProcessPool):
        return pool.submit(run_in_onnx_runtime, model, feeds).result()
    raise RefusedError("ONNX Runtime crashed")


def by_case(batch, results):
    results = iter(results)
    return ((case, [next(results) for _ in case.expected]) for case in batch)


def call(folder: Path, program: str, *arguments):
    command = [PROGRAMS / program, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, check=False, timeout=600)
    if result.returncode != 0:
        message = result.stderr.decode(errors="replace").rpartition("error:")[2]
        raise RefusedError(f"status {result.returncode}:{message}")


def save_tensors(folder: Path, kind: str, arrays):
    for index, array in enumerate(arrays):
        onnx.save_tensor(numpy_helper.from_array(np.asarray(array)), folder / f"{kind}_{index}.pb")


def run_model(folder: Path, model, feeds, flags) -> list[np.ndarray]:
    save_tensors(folder, "input", feeds.values())
    given = ["--data=."] if feeds else []
    call(folder, "onnx-run", "model.onnx", *given, "--output-dir=out", "--threads=1", *flags)
    paths = (folder / "out" / f"output_{i}.pb" for i in range(len(model.graph.output)))
    return [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]
