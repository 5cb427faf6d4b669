"""Draws small models: what a template of cases is written with."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import ml_dtypes
import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TYPES = {
    "float": np.dtype("f4"),
    "float16": np.dtype("f2"),
    "bfloat16": BFLOAT16,
    "double": np.dtype("f8"),
    **{f"{u}int{bits}": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": np.dtype("?"),
    "string": np.dtype(object),
}
FLOATS = "float float16 bfloat16 double"
NUMBERS = " ".join(name for name in TYPES if name != "string")
OPSETS = range(7, 27)
WRAPPING = ("Add", "Sub", "Mul", "Abs")
WORDS = ["", "a", "A", "ab", "a b", " a  b ", "größe", "ÉTÉ", "日本", "12", "a,b,,c"]


class Kind(Enum):
    """How much a right result may differ."""

    EXACT = 0  # It moves, compares or selects.
    ROUNDS = 1  # An element follows from one element of each operand.
    SUMS = 2  # It sums, in an order of its own.


@dataclass
class Template:
    name: str
    build: Callable
    kind: Kind
    types: str | None  # By default, those that the schema admits in `slot`.
    slot: int
    opsets: range
    # Of the absolute error that the operator's definition has by cancelling, in roundings of 1.
    floor: float


TEMPLATES: list[Template] = []


def cases(names, kind=Kind.EXACT, *, types=None, slot=0, since=7, until=26, floor=0.0):
    """Registers a template for each name. One that starts in lower case is no operator's."""

    def register(build):
        for name in names.split():
            opsets = range(since, until + 1)
            TEMPLATES.append(Template(name, build, kind, types, slot, opsets, floor))
        return build

    return register


def is_float(dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def schema_at(op: str, opset: int):
    schema = defs.get_schema(op, opset) if defs.has(op, opset) else None
    return None if schema is None or schema.deprecated else schema


def admitted(template: Template, opset: int) -> list[str]:
    """The element types that the template takes at this opset."""
    op = template.name.partition(".")[0]
    schema = schema_at(op, opset) if op[0].isupper() else None
    if opset not in template.opsets or (op[0].isupper() and schema is None):
        return []
    if schema is None:
        return [name for name in template.types.split() if name != "bfloat16" or opset >= 22]
    allowed = schema.inputs[template.slot].types
    wanted = template.types.split() if template.types else TYPES
    return [name for name in wanted if f"tensor({name})" in allowed]


class Draw:
    """Builds one case. Equal arguments give equal numbers, whatever their `storage` type."""

    def __init__(self, template, type_name, opset, seed, storage=None, tame=False):
        self.name = f"{template.name}/{type_name}"
        self.op = template.name.partition(".")[0]
        self.kind = template.kind
        self.opset = opset
        self.dtype = TYPES[type_name]
        self.storage = self.dtype if storage is None else np.dtype(storage)
        self.rng = np.random.default_rng([zlib.crc32(self.name.encode()), *seed])
        self.tame = tame  # Keeps to values that a float holds, far from its limits.
        self.undefined = False  # No result is right, so only rewrites are tried: they must keep it.
        self.steady = False  # The nodes are exact on these inputs, so shaking them excuses nothing.
        self.flavours = []
        self.nodes, self.inputs, self.constants = [], {}, {}
        results = template.build(self)
        self.outputs = [results] if isinstance(results, str) else list(results)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flip(self) -> int:
        return int(self.rng.integers(2))

    def size(self, least=0) -> int:
        return max(least, self.pick(0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 7, 7, 8, 8, 9, 16, 17))

    def shape(self, least_rank=0, most_rank=4, least=0) -> list[int]:
        rank = self.rng.integers(least_rank, most_rank + 1)
        return [min(self.size(least), 17 if rank < 4 else 5) for _ in range(rank)]

    def axis(self, rank: int) -> int:
        return int(self.rng.integers(-rank if self.opset >= 11 else 0, rank))

    def axes(self, rank: int, least=1) -> list[int]:
        chosen = self.rng.permutation(rank)[: self.rng.integers(least, rank + 1)]
        return [int(a) - rank * (self.opset >= 11 and self.flip()) for a in chosen]

    def narrowed(self, shape) -> list[int]:
        """A shape that broadcasts to `shape`."""
        kept = shape[self.pick(0, 0, self.rng.integers(len(shape) + 1)) :]
        return [self.pick(size, size, size, 1) for size in kept]

    def values(self, shape, flavour=None, dtype=None) -> np.ndarray:
        own = dtype is None
        dtype = self.dtype if own else np.dtype(dtype)
        if dtype.kind == "O":
            return np.array(self.rng.choice(WORDS, shape), dtype=object)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < self.pick(0, 0.5, 0.5, 0.5, 1))
        flavour = flavour or self.pick(*FLAVOURS[self.kind])
        self.flavours.append(flavour)
        draw = self._reals if is_float(dtype) else self._integers
        with np.errstate(all="ignore"):
            array = np.asarray(draw(shape, flavour, dtype)).astype(dtype)
            return array.astype(self.storage) if own else array

    def _reals(self, shape, flavour, dtype):
        info = ml_dtypes.finfo(dtype)
        half = dtype == np.float16
        normal = np.asarray(self.rng.normal(0, 2, shape))
        far = 1.0 if self.tame else 250.0 if half else float(info.max) ** 0.51
        special = [0, -0.0, np.nan, np.inf, -np.inf]
        if flavour == "edges":
            sizes = [1, 0.5, 1.5, 2.5, 3, 6, 0.49999997, 1e-9, 1e-4, 0.01, 9, 17, 20, 40]
            if not self.tame:
                sizes += [88, 89, 104, 8388609, 1e10, far, 1 / far]
                sizes += [float(x) for x in (info.max, info.tiny, info.smallest_subnormal)]
            pool = np.array([*special, *special, *sizes, *(-size for size in sizes)])
            normal = np.where(self.rng.random(shape) < 0.8, self.rng.choice(pool, shape), normal)
        elif flavour == "spotted" and normal.size:
            spots = self.rng.integers(normal.size, size=self.pick(1, 1, 2))
            normal.flat[spots] = self.rng.choice(special[1:], len(spots))
        elif flavour == "constant" and normal.size:
            normal[...] = self.pick(1, 0.1, -3.3, 1000.7, normal[..., :1] if shape else 7)
        elif flavour == "subnormal" and not self.tame:
            normal = normal * float(info.tiny) / 16
        elif flavour == "offset":
            normal = normal + (1000 if info.bits > 16 else 30)
        elif flavour == "positive":
            normal = np.abs(normal) + 0.1
        else:
            normal = normal * {"tiny": far**-0.6, "huge": far, "zeros": 0}.get(flavour, 1)
        return np.asarray(normal, "f4" if self.tame else "f8")

    def _integers(self, shape, flavour, dtype):
        info = np.iinfo(dtype)
        least = 1 if flavour == "positive" else max(info.min, -9)
        small = self.rng.integers(least, 10, shape).astype(dtype)
        if flavour in ("zeros", "constant"):
            return np.full(shape, 0 if flavour == "zeros" else 7)
        if flavour not in ("edges", "huge"):
            return small
        pool = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, 0, 1, -1]
        pool += [2**24 + 1, 2**31 + 5, 2**32 + 5, 2**53 + 1, -(2**53) - 1, 46341]
        edges = np.array([x for x in pool if info.min <= x <= info.max], dtype)
        wide = self.rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        choice = self.rng.integers(4, size=shape)
        return np.where(
            choice < 2, self.rng.choice(edges, shape), np.where(choice == 2, wide, small)
        )

    def input(self, array, *, decides_sizes=False) -> str:
        name = f"{'s' if decides_sizes else 'x'}{len(self.inputs)}"
        self.inputs[name] = np.asarray(array)
        return name

    def data(self, shape, flavour=None, dtype=None) -> str:
        return self.input(self.values(shape, flavour, dtype))

    def weight(self, shape, flavour="normal"):
        """Mostly a constant, and sometimes an input."""
        array = self.values(shape, flavour)
        return array if self.rng.random() < 0.7 else self.input(array)

    def typed(self, value) -> np.ndarray:
        return np.asarray(value).astype(self.dtype).astype(self.storage)

    def _operand(self, value) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, list):
            value = np.array(value, "i8")
        name = f"w{len(self.constants)}"
        self.constants[name] = value if isinstance(value, np.ndarray) else self.typed(value)
        return name

    def node(self, op, *operands, outputs=1, **named):
        """Adds a node. A number is a constant of the case's type, and a list one of int64.

        A keyword is an attribute or an input, as the opset has it, and is dropped if it is neither.
        """
        schema = schema_at(op, self.opset)
        slots = [formal.name for formal in schema.inputs] if schema else []
        operands, attributes = list(operands), {}
        for key, value in named.items():
            if value is not None and key in slots:
                operands += [None] * (slots.index(key) + 1 - len(operands))
                operands[slots.index(key)] = value
            elif value is not None and (schema is None or key in schema.attributes):
                attributes[key] = value
        while operands and operands[-1] is None:
            operands.pop()
        names = [f"v{len(self.nodes)}_{slot}" for slot in range(outputs)]
        node = helper.make_node(op, [self._operand(operand) for operand in operands], names)
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                value = numpy_helper.from_array(value)
            kind = schema.attributes[key].type.value if schema else None
            value = float(value) if kind == onnx.AttributeProto.FLOAT else value
            node.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        self.nodes.append(node)
        if self.dtype.kind in "iu" and self.storage != self.dtype and op in WRAPPING:
            wrapped = self.node("Cast", names[0], to=enum_of(self.dtype))
            return self.node("Cast", wrapped, to=enum_of(self.storage))
        return names[0] if outputs == 1 else names

    def __call__(self, *operands, **named):
        """Adds a node of the template's own operator."""
        return self.node(self.op, *operands, **named)


SHARED = ("normal", "spotted", "constant", "zeros")
FLAVOURS = {
    Kind.EXACT: ("edges",) * 6 + SHARED,
    Kind.ROUNDS: ("edges",) * 8 + ("normal", "tiny", "huge"),
    # With both signs of the largest number in one sum, the order would decide the result.
    Kind.SUMS: (*SHARED, "normal", "spotted", "spotted", "tiny", "huge", "offset", "subnormal"),
}


def enum_of(dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(draws, results=None, *, constant=False, dynamic=()) -> onnx.ModelProto:
    """The cases side by side. With `constant` their inputs are weights."""
    graph = onnx.GraphProto(name="cases")
    for index, draw in enumerate(draws):

        def own(name, index=index):
            return name and f"c{index}_{name}"

        for position, node in enumerate(draw.nodes):
            copy = graph.node.add()
            copy.CopyFrom(node)
            copy.name = own(f"n{position}")
            copy.input[:] = map(own, node.input)
            copy.output[:] = map(own, node.output)
        for name, array in {**draw.constants, **(draw.inputs if constant else {})}.items():
            graph.initializer.append(numpy_helper.from_array(array, own(name)))
        for name, array in ({} if constant else draw.inputs).items():
            free = dynamic and dynamic[index]
            shape = [f"{own(name)}_{a}" if free else n for a, n in enumerate(array.shape)]
            kind = enum_of(array.dtype)
            graph.input.append(helper.make_tensor_value_info(own(name), kind, shape))
        for position, name in enumerate(draw.outputs):
            output = graph.output.add(name=own(name))
            if results:
                output.type.tensor_type.elem_type = enum_of(results[index][position].dtype)
    opsets = [helper.make_opsetid("", draws[0].opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def feeds_of(draws) -> dict[str, np.ndarray]:
    return {f"c{i}_{name}": a for i, draw in enumerate(draws) for name, a in draw.inputs.items()}
