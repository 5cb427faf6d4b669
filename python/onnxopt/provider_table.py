"""Writes a target file for an execution provider of the installed ONNX Runtime.

    python -m onnxopt.provider_table CUDAExecutionProvider -o my_cuda.json

Python cannot read a provider's kernel registry, and that would not tell which inputs a kernel
reads on the host, or which attributes the provider declines. So this asks the provider itself: for
each operator, version and type it opens a session on one node, and sees where the node goes.
"""

import argparse
import itertools
import json
import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

from onnxopt._probes import TYPES, Operator, Probe, Verdict, operators, require

Rule = dict[str, Any]

# By provider: whose GPU it is, and how its name is written.
_PROVIDERS = {"CUDA": ("NVIDIA", "CUDA"), "ROCM": ("AMD", "ROCm"), "WebGpu": ("WebGPU", "WebGPU")}
_ENDINGS = {"ROCM": ", which ended with release 1.22"}
# Widest first. Each is defined by the names after it. Targets that extend ours use these names.
_GROUPS = {
    "plain": "floats bfloat16 integers bool",
    "integers": "wide_integers int8 int16 uint8 uint16",
    "wide_integers": "int32 int64 uint32 uint64",
    "float8": "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz",
    "floats": "float float16 double",
}
_WEBGPU_GROUPS = {"numbers": "floats int32 uint32", "floats": "float float16"}


def _groups(provider: str) -> dict[str, str]:
    return _WEBGPU_GROUPS if provider == "WebGpuExecutionProvider" else _GROUPS


def _spell(types: Iterable[str], provider: str) -> str:
    groups = _groups(provider)

    def members(name: str) -> set[str]:
        return set().union(*map(members, groups[name].split())) if name in groups else {name}

    left, words = set(types), []
    for name in (*groups, *TYPES):
        if members(name) <= left:
            left -= members(name)
            words.append(name)
    return " ".join(words)


def _type_limits(base: Probe, wanted: Sequence[Verdict]) -> Rule:
    """Varies the type of one slot at a time, and notes the slots where that matters."""
    rule: Rule = {}
    for side, slot, variants in base.other_types():
        verdicts = {name: probe.verdict() for name, probe in variants.items()}
        taken = [name for name, verdict in verdicts.items() if verdict in wanted]
        if set(verdicts.values()) - {*wanted, Verdict.INVALID}:
            rule.setdefault(side, {})[str(slot)] = _spell(taken, base.provider)
    return rule


def _kernel_details(base: Probe) -> Rule:
    """What is taken to hold for all types of a kernel."""
    if base.provider == "CPUExecutionProvider":
        return {}
    host_inputs, host_outputs = base.host_slots()
    rule: Rule = {"host_inputs": host_inputs} if host_inputs or base.operator.has_integers else {}
    if host_outputs:
        rule["host_outputs"] = host_outputs
    for name, default, variants in base.other_attributes():
        verdicts = [(value, probe.verdict()) for value, probe in variants]
        if all(verdict in (Verdict.KERNEL, Verdict.INVALID) for _, verdict in verdicts):
            continue
        taken = [value for value, verdict in verdicts if verdict == Verdict.KERNEL]
        elements = (each for v in taken for each in (v if isinstance(v, list) else [v]))
        limit: Rule = {"symmetric": True} if name == "pads" else {"in": [*dict.fromkeys(elements)]}
        if default is not None and default not in taken:
            limit["default"] = default
        rule.setdefault("attributes", {})[name] = limit
    return rule


def _rules(bases: dict[str, Probe], wanted: Sequence[Verdict]) -> list[Rule]:
    """One rule for each set of first types that go with the same other types."""
    groups: dict[str, list[str]] = {}
    for name, base in bases.items():
        if base.verdict() in wanted:
            groups.setdefault(json.dumps(_type_limits(base, wanted)), []).append(name)
    return [
        {"types": _spell(names, bases[names[0]].provider), **json.loads(limits)}
        for limits, names in groups.items()
    ]


def _survey(provider: str, operator: Operator) -> tuple[list[Rule], list[Rule]] | None:
    """The kernels and the expansions of one version of an operator; None if no probe is valid."""
    probes = {name: operator.best_probe(provider, name) for name in operator.first_types}
    bases = {name: probe for name, probe in probes.items() if probe}
    if bases and all(base.verdict() == Verdict.INVALID for base in bases.values()):
        return None
    kernels = _rules(bases, (Verdict.KERNEL, Verdict.EXPANDED_ON_DEVICE))
    native = [base for base in bases.values() if base.verdict() == Verdict.KERNEL]
    details = _kernel_details(native[0]) if native else {}
    expansions = _rules(bases, (Verdict.EXPANDED, Verdict.EXPANDED_ON_DEVICE))
    return [rule | details for rule in kernels], expansions


def _over_opsets(versions: Sequence[tuple[Operator, list[Rule]]]) -> list[Rule]:
    """Joins the successive versions of an operator that have the same rules."""
    runs = [(next(run)[0].version, rules) for rules, run in itertools.groupby(versions, _second)]
    joined: list[Rule] = []
    for (first, rules), following in itertools.zip_longest(runs, runs[1:]):
        # Before its first version there is no such node, so the provider sets no limit there.
        start = 1 if first == versions[0][0].version else first
        opsets = [start, following[0] - 1] if following else [start]
        joined += [rule if opsets == [1] else {"opsets": opsets, **rule} for rule in rules]
    return joined


def _second(pair: tuple[Operator, list[Rule]]) -> list[Rule]:
    return pair[1]


def describe(provider: str, only: Sequence[str] = (), jobs: int = 1) -> dict[str, Any]:
    """The contents of a target file for `provider`, or for `only` those of its operators."""
    chosen = [each for each in operators() if not only or each.key in only]
    if unknown := set(only) - {each.key for each in chosen}:
        raise ValueError(f"ONNX Runtime has no operator {', '.join(sorted(unknown))}")
    require(provider)
    with ThreadPoolExecutor(jobs) as pool:
        surveyed = list(zip(chosen, pool.map(partial(_survey, provider), chosen), strict=True))
    tables: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
    unprobed = []
    for key, group in itertools.groupby(surveyed, lambda pair: pair[0].key):
        versions = list(group)
        if versions[-1][1] is None:
            unprobed.append(key)
        for which, table in enumerate(tables):
            rules = _over_opsets([(op, result[which] if result else []) for op, result in versions])
            if rules:
                table[key] = rules if len(rules) > 1 else rules[0]
    short = provider.removesuffix("ExecutionProvider")
    vendor, spelled = _PROVIDERS.get(short, (short, short))
    caveats = [
        "A kernel may still refuse a rank or an attribute when it runs.",
        "The costs are the defaults, not measurements of this provider.",
    ]
    if unprobed:
        caveats.append(f"These could not be asked about, and are left out: {', '.join(unprobed)}.")
    return {
        "format": 1,
        "vendor": vendor,
        "description": f"ONNX Runtime's {spelled} provider{_ENDINGS.get(short, '')}",
        "release": f"ONNX Runtime {onnxruntime.__version__}",
        "source": f"python -m onnxopt.provider_table {provider}",
        "runtime": "onnxruntime",
        "functions": True,
        "caveats": caveats,
        "types": dict(reversed(_groups(provider).items())),
        "ops": tables[0],
        "expands": tables[1],
    }


def _text(table: dict[str, Any]) -> str:
    """JSON with a line for each operator, so that two releases can be compared."""

    def block(value: Any) -> str:
        if isinstance(value, dict) and value:
            lines = [f"    {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items()]
            return "{\n" + ",\n".join(lines) + "\n  }"
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"    {json.dumps(each)}" for each in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {block(each)}' for key, each in table.items()) + "\n}\n"


def main() -> None:
    flags = argparse.ArgumentParser("python -m onnxopt.provider_table", description=__doc__)
    flags.formatter_class = argparse.RawDescriptionHelpFormatter
    flags.add_argument("provider", choices=onnxruntime.get_available_providers())
    flags.add_argument("-o", "--output", type=Path, required=True, help="a file ending in .json")
    flags.add_argument("--ops", nargs="+", default=[], help="only these, as Op or domain:Op")
    flags.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1))
    arguments = flags.parse_args()
    if arguments.output.suffix != ".json" or not arguments.output.parent.is_dir():
        flags.error(f"{arguments.output} must end in .json, and its folder must exist")
    try:
        table = describe(arguments.provider, arguments.ops, arguments.jobs)
    except (ValueError, RuntimeError) as error:
        sys.exit(f"{flags.prog}: error: {error}")
    arguments.output.write_text(_text(table), encoding="utf-8")


if __name__ == "__main__":
    main()
