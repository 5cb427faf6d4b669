"""Models of one node, and where ONNX Runtime places them.

The answer is read from its log. That is written before kernels are made, so a probe's attributes
need only pass shape inference.
"""

import enum
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import onnx
from onnx import helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

from onnxopt._session_log import open_session

_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_CPU = "CPUExecutionProvider"
_LIKELIEST = ("float", "float16", "int64", "int32", "uint8", "int8", "bool")
_NUMBERS = {name.lower(): number for name, number in onnx.TensorProto.DataType.items()}
# Those that a target file can name. Strings stay on the host.
TYPES = tuple(
    name
    for name in dict.fromkeys((*_LIKELIEST, *_NUMBERS))
    if 0 < _NUMBERS[name] <= 26 and name != "string"
)
# The attributes that choose the type of a node's first output.
_TYPE_ATTRIBUTES = ("to", "dtype")
# Where a required attribute cannot just be 1, or the default is known to be declined.
_USUAL: dict[str, Any] = {
    "bits": 4,
    "block_size": 32,
    "border": [0, 0, 0, 0],
    "direction": "forward",
    "BitShift.direction": "LEFT",
    "equation": "i->i",
    "hidden_size": 1,
    "linear_before_reset": 1,
    "pads": [0, 0, 0, 0],
}
_REQUIRED: dict[str, Any] = {"INT": 1, "INTS": [1, 1], "FLOAT": 1.0, "FLOATS": [1.0, 1.0]}
# What to try for an attribute that is no flag.
_CHOICES: dict[str, list[Any]] = {
    "auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
    "clip": [1.0],
    "activation_alpha": [[1.0]],
    "activation_beta": [[1.0]],
    "pads": [[0, 0, 0, 0], [0, 0, 1, 1]],
    "reduction": ["none", "add", "mul", "min", "max"],
    "GRU.activations": [["Sigmoid", "Tanh"], ["Relu", "Relu"]],
    "GridSample.mode": ["linear", "bilinear", "nearest", "cubic", "bicubic"],
    "LSTM.activations": [["Sigmoid", "Tanh", "Tanh"], ["Relu", "Relu", "Relu"]],
    "Pad.mode": ["constant", "reflect", "edge", "wrap"],
    "RNN.activations": [["Tanh"], ["Relu"], ["Sigmoid"]],
    "Resize.mode": ["nearest", "linear", "cubic"],
}


class Verdict(enum.IntEnum):
    INVALID = 0  # The probe is no valid model, so it tells nothing.
    DECLINED = 1
    EXPANDED = 2  # It is replaced by its function's body, which needs the CPU or copies.
    EXPANDED_ON_DEVICE = 3
    KERNEL = 4


def _element(text: str) -> str:
    return text.rstrip(")").rpartition("(")[2]


def _elements(formal: Any) -> list[str]:
    names = {_element(text) for text in formal.types if "map(" not in text}
    return [name for name in TYPES if name in names]


def _declare(name: str, formal: Any, element: str) -> onnx.ValueInfoProto:
    """As a tensor if `formal` may be one, else in the simplest container that it may be."""
    text = min((each for each in formal.types if _element(each) == element), key=len)
    kind = helper.make_tensor_type_proto(_NUMBERS[element], None)
    if "seq(" in text:
        kind = helper.make_sequence_type_proto(kind)
    if "optional(" in text:
        kind = helper.make_optional_type_proto(kind)
    return helper.make_value_info(name, kind)


def _one(element: str) -> onnx.TensorProto:
    size = helper.tensor_dtype_to_np_dtype(_NUMBERS[element]).itemsize
    return onnx.TensorProto(data_type=_NUMBERS[element], dims=[1], raw_data=bytes(size))


def _is_optional(formal: Any) -> bool:
    return bool(formal.option.name == "Optional")


@dataclass(frozen=True)
class Operator:
    """One version of an operator."""

    schema: Any

    @cached_property
    def key(self) -> str:
        return str(f"{self.schema.domain}:{self.schema.name}".removeprefix(":"))

    @cached_property
    def version(self) -> int:
        return int(self.schema.since_version)

    @cached_property
    def opset(self) -> int:
        """A late one at which this version holds, since some providers refuse early opsets."""
        later = [
            op.version for op in operators() if op.key == self.key and op.version > self.version
        ]
        return (
            self.version
            if self.schema.domain
            else min(later, default=max(self.version + 1, 18)) - 1
        )

    @cached_property
    def inputs(self) -> list[Any]:
        return list(self.schema.inputs)

    @property
    def has_integers(self) -> bool:
        """Whether an input might be taken for a size, unless the table says otherwise."""
        return len(self.inputs) > 1 and any("int64" in _elements(f) for f in self.inputs[1:])

    @cached_property
    def typed_by(self) -> str | None:
        if self.key == "ConstantOfShape":
            return "value"
        if self.schema.name == "LabelEncoder" and self.version > 1:
            return "values"
        return next((name for name in _TYPE_ATTRIBUTES if name in self.schema.attributes), None)

    @property
    def first(self) -> Any:
        return (self.inputs or self.schema.outputs)[0]

    @property
    def first_types(self) -> list[str]:
        return [] if self.schema.deprecated else _elements(self.first)

    def setting(self, table: dict[str, Any], name: str) -> Any:
        return table.get(f"{self.schema.name}.{name}", table.get(name))

    def best_probe(self, provider: str, first_type: str) -> "Probe | None":
        """Looks among likely types of the other slots for some that the provider takes."""
        formals = [*self.inputs, *self.schema.outputs[: bool(self.typed_by)]]
        needed = {self.first.typeStr} | {f.typeStr for f in formals if not _is_optional(f)}
        choices = {
            f.typeStr: sorted(_elements(f), key=lambda name: name != first_type)[
                : 3 if f.typeStr in needed else 1
            ]
            for f in formals
        } | {self.first.typeStr: [first_type]}
        slots = frozenset(i for i, f in enumerate(self.inputs) if i == 0 or not _is_optional(f))
        probes = [
            Probe(provider, self, dict(zip(choices, types, strict=True)), slots)
            for types in itertools.islice(itertools.product(*choices.values()), 27)
        ]
        if not probes:  # It needs strings or maps.
            return None
        # Some operators insist on slots that they call optional.
        every = frozenset(range(len(self.inputs)))
        if all(probe.verdict() == Verdict.INVALID for probe in probes[:3]):
            probes += [replace(p, slots=every, outputs=len(self.schema.outputs)) for p in probes]
        best = probes[0]
        for probe in probes:
            best = max(best, probe, key=Probe.verdict)
            if best.verdict() >= Verdict.EXPANDED_ON_DEVICE:
                break
        return best


@cache
def operators() -> list[Operator]:
    """Sorted by name, then by version."""
    schemas = (s for s in get_all_operator_schema() if s.domain in _DOMAINS and s.outputs)
    kept = (Operator(s) for s in schemas if not re.fullmatch("Memcpy.*|Constant", s.name))
    return sorted(kept, key=lambda each: (each.schema.domain, each.key, each.version))


@cache
def _op_names() -> set[str]:
    return {each.schema.name for each in operators()}


def _host_reader(value: str, index: int) -> onnx.NodeProto:
    """Only the CPU has this operator, and it is the same at every opset."""
    return helper.make_node(
        "ExpandDims", [value, "axis"], [f"seen{index}"], f"host{index}", domain="com.microsoft"
    )


def require(provider: str) -> None:
    """Else a provider that cannot start would seem to have no kernels."""
    relu = next(each for each in operators() if (each.key, each.version) == ("Relu", 14))
    probe = Probe(provider, relu, {"T": "float"}, frozenset([0]))
    log, error = probe.open()
    if error:
        reasons = re.findall(r"\[[EW]:onnxruntime[^\]]*\] (.*)", log)
        raise RuntimeError(f"{provider} does not start here: {' '.join(reasons) or error}")
    if "placed on [" not in log:
        raise RuntimeError("this ONNX Runtime does not log where it places nodes")
    if probe.verdict() != Verdict.KERNEL:
        raise RuntimeError(f"{provider} takes no lone Relu, so single nodes tell nothing of it")


@dataclass
class Probe:
    provider: str
    operator: Operator
    types: dict[str, str]  # By type parameter.
    slots: frozenset[int]  # The inputs that are present.
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 0  # At least this many.

    def _attributes(self) -> dict[str, Any]:
        operator, chosen = self.operator, {}
        for name, attribute in operator.schema.attributes.items():
            usual = operator.setting(_USUAL, name)
            if attribute.required or name in ("hidden_size", "linear_before_reset"):
                chosen[name] = usual or _REQUIRED.get(attribute.type.name, "")
        if operator.typed_by:
            result = self.types[operator.schema.outputs[0].typeStr]
            if operator.typed_by == "values":
                for table, name in (("keys", self.types["T1"]), ("values", result)):
                    listed = {"float": [0.0], "int64": [0]}.get(name)
                    chosen[f"{table}_{name}s" if listed else f"{table}_tensor"] = listed or _one(
                        name
                    )
            else:
                is_tensor = operator.typed_by == "value"
                chosen[operator.typed_by] = _one(result) if is_tensor else _NUMBERS[result]
        return chosen | self._graphs() | self.attributes

    def _graphs(self) -> dict[str, onnx.GraphProto]:
        """Bodies that hand their inputs on."""
        name = self.operator.key
        if name not in ("If", "Loop", "Scan"):
            return {}
        element = _NUMBERS[self.types.get("V", "float")]
        kinds = [onnx.TensorProto.INT64, onnx.TensorProto.BOOL] * (name == "Loop") + [element]
        values = [helper.make_tensor_value_info(f"b{i}", k, None) for i, k in enumerate(kinds)]
        if name != "If":
            return {"body": helper.make_graph([], "body", values, values[name == "Loop" :])}
        weight = onnx.TensorProto(name="b0", data_type=element, dims=[0])
        branch = helper.make_graph([], "branch", [], values, [weight])
        return {"then_branch": branch, "else_branch": branch}

    def _names(self) -> tuple[list[str], list[str]]:
        inputs = [f"x{i}" * (i in self.slots) for i in range(max(self.slots, default=-1) + 1)]
        count = max(1, self.operator.schema.min_output, self.outputs)
        return inputs, [f"y{i}" for i in range(count)]

    def open(self, *watched: str) -> tuple[str, str]:
        """The log and the error. A node on the CPU reads each `watched` value. One is always
        there, since the log names nodes only if two providers have some."""
        schema = self.operator.schema
        inputs, outputs = self._names()
        node = helper.make_node(schema.name, inputs, outputs, "probe", domain=schema.domain)
        node.attribute.extend(helper.make_attribute(*pair) for pair in self._attributes().items())
        readers = [_host_reader(value, i) for i, value in enumerate(("axis", *watched))]
        declared = [helper.make_tensor_value_info("axis", onnx.TensorProto.INT32, None)] + [
            _declare(name, formal, self.types[formal.typeStr])
            for name, formal in zip(inputs, self.operator.inputs, strict=False)
            if name
        ]
        results = [*outputs, *(reader.output[0] for reader in readers)]
        graph = helper.make_graph(
            [node, *readers], "probe", declared, [onnx.ValueInfoProto(name=n) for n in results]
        )
        opsets = {"": 17, "com.microsoft": 1, schema.domain: self.operator.opset}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=8)
        return open_session(model.SerializeToString(), self.provider)

    @cached_property
    def _verdict(self) -> Verdict:
        log, error = self.open()
        if "placed on [" not in log:
            unplaced = re.search("Could not find an implementation|Provider type for", error)
            return Verdict.DECLINED if unplaced else Verdict.INVALID
        if self.provider == _CPU:  # More than the probe and its companion are casts or a body.
            alone = re.search(r"placed on .* Number of nodes: 2\b", log)
            return Verdict.KERNEL if alone else Verdict.DECLINED
        sides: dict[str, set[str]] = {self.provider: set(), _CPU: set()}
        for provider, lines in re.findall(r"(?s)placed on \[(\w+)\](.*?)(?=placed on \[|\Z)", log):
            nodes = re.findall(r"\]   (\S+) \((.*)\)", lines)
            sides[provider] |= {op for op, name in nodes if not name.startswith(("host", "Memcpy"))}
        on_device, on_cpu = sides[self.provider], sides[_CPU]
        if self.operator.schema.name in on_cpu or not on_device | on_cpu:
            return Verdict.DECLINED
        # A provider that compiles gives its nodes names of its own.
        if self.operator.schema.name in on_device or on_device - _op_names():
            return Verdict.KERNEL
        stays = on_device and "Add Memcpy" not in log
        return Verdict.EXPANDED_ON_DEVICE if stays else Verdict.EXPANDED

    def verdict(self) -> Verdict:
        return self._verdict

    def other_types(self) -> Iterator[tuple[str, int, dict[str, "Probe"]]]:
        """For each slot that brings a new type parameter, or may be left out: a probe by type."""
        operator, seen = self.operator, {self.operator.first.typeStr}
        formals = [("inputs", i, formal) for i, formal in enumerate(operator.inputs)]
        formals += [("outputs", 0, operator.schema.outputs[0])] * bool(operator.typed_by)
        for side, slot, formal in formals:
            slots = self.slots | {slot} if side == "inputs" else self.slots
            is_new = formal.typeStr not in seen
            if is_new or slots != self.slots:
                names = _elements(formal) if is_new else [self.types[formal.typeStr]]
                types = {name: self.types | {formal.typeStr: name} for name in names}
                yield side, slot, {n: replace(self, types=types[n], slots=slots) for n in names}
            if slots == self.slots:
                seen.add(formal.typeStr)

    def other_attributes(self) -> Iterator[tuple[str, Any, list[tuple[Any, "Probe"]]]]:
        """For each attribute with a few likely values: its default, and a probe by value."""
        for name, attribute in sorted(self.operator.schema.attributes.items()):
            stored = onnx.AttributeProto.FromString(attribute._default_value)
            default = stored.i if stored.type == onnx.AttributeProto.INT else None
            is_flag = default in (0, 1) and not name.endswith(("type", "precision", "axis"))
            values = self.operator.setting(_CHOICES, name) or [0, 1] * is_flag
            yield name, default, [(v, replace(self, attributes={name: v})) for v in values]

    def host_slots(self) -> tuple[list[int], list[int]]:
        """The inputs and outputs that the CPU shares with the kernel without a copy."""
        every = frozenset(range(len(self.operator.inputs)))
        tries = {
            f"x{slot}": [replace(self, slots=self.slots | {slot}), replace(self, slots=every)]
            for slot in sorted(every)
        } | {
            f"y{slot}": [replace(self, outputs=max(self.outputs, slot + 1))]
            for slot in range(len(self.operator.schema.outputs))
        }
        shared: dict[str, list[int]] = {"x": [], "y": []}
        for name, probes in tries.items():
            for probe in (each for each in probes if each.verdict() == Verdict.KERNEL):
                log, _ = probe.open(name)
                if "placed on [" in log and "Add Memcpy" not in log:
                    shared[name[0]].append(int(name[1:]))
                break
        return shared["x"], shared["y"]
