"""Loading, lowering, inspecting and saving models."""

from __future__ import annotations

import contextlib
import html
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack

import onnxopt._native as native
from onnxopt._definitions import Pass, Rule
from onnxopt._native import Graph, ModelHandle, Node, Value
from onnxopt.errors import InvalidError, OnnxOptWarning, StaleError
from onnxopt.extending import Extension, _collect
from onnxopt.options import Options, Path, anchored, canonical, listed, path_of, translate
from onnxopt.plan import Plan

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "Path | bytes | onnx.ModelProto | Model"
Form: TypeAlias = Literal["lowered", "plain", "ort"]
_STAGES = ("plain", "assigned", "copied", "scheduled", "planned")
_PACKAGE = os.path.dirname(__file__)


class Model:
    """An ONNX model, plain or lowered. load(), lower() and simplify() make one.

    A plain one can be edited, through its nodes and values and with a Builder. Shapes follow,
    and it is checked before use. A model remembers the operators and targets it was made with.
    """

    def __init__(self, handle: ModelHandle, extensions: Sequence[Extension] = ()) -> None:
        if not isinstance(handle, ModelHandle):
            raise TypeError("onnxopt.load makes a Model")
        self._handle = handle
        self._extensions = tuple(extensions)
        self._is_result = False  # Of lower(), which leaves it what the reports need.
        self._form: Form = "lowered"
        self._index: dict[tuple[type, str], Any] = {}  # By name, as of the last search.

    @property
    def graph(self) -> Graph:
        """The main graph."""
        return self._handle.graph()

    @property
    def inputs(self) -> tuple[Value, ...]:
        """Those of the main graph, with the weights that a caller may override."""
        return tuple(self.graph.inputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """Those of the main graph."""
        return tuple(self.graph.outputs)

    @property
    def nodes(self) -> list[Node]:
        """A new list of the nodes at any depth: each node, then those of its graphs."""
        return [node for node in _walk(self.graph) if isinstance(node, Node)]

    @property
    def values(self) -> list[Value]:
        """A new list of the inputs, weights and nodes' outputs, at any depth."""
        return [value for value in _walk(self.graph) if isinstance(value, Value)]

    def node(self, name: str) -> Node:
        """The node of that name. Raises KeyError if there is none."""
        node: Node = self._named(Node, name)
        return node

    def value(self, name: str) -> Value:
        """The value of that name. Raises KeyError if there is none."""
        value: Value = self._named(Value, name)
        return value

    def _named(self, kind: type, name: str) -> Any:
        with contextlib.suppress(KeyError, StaleError):
            if self._index[kind, name].name == name:
                return self._index[kind, name]
        self._index = {(type(part), part.name): part for part in reversed([*_walk(self.graph)])}
        if (kind, name) not in self._index:
            raise KeyError(name)
        return self._index[kind, name]

    @property
    def functions(self) -> dict[str, Graph]:
        """The bodies of its local functions, fused kernels among them, by "domain:Name"."""
        return dict(self._handle.functions())

    @property
    def opsets(self) -> dict[str, int]:
        """The version of each domain; ONNX's own is ""."""
        return dict(self._handle.opsets())

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of its metadata_props."""
        return dict(self._handle.metadata())

    def set_metadata(self, key: str, value: str | None) -> None:
        """Sets one of its metadata_props; None removes it."""
        self._handle.set_metadata(key, value)

    @property
    def plan(self) -> Plan | None:
        """None for a plain model. Nodes and values have a `plan` too."""
        stage, targets, vendor, options, estimate, gpus = self._handle.plan()
        return Plan(_STAGES[stage], targets, vendor, options, estimate, gpus) if stage else None

    @property
    def notes(self) -> list[str]:
        """What loading and the passes had to say."""
        return list(self._handle.notes())

    @property
    def statistics(self) -> dict[str, int]:
        """What the passes that made it have counted, by "pass.statistic"."""
        return dict(self._handle.statistics()) if self._is_result else {}

    def summary(self) -> str:
        """The few lines on placement, copies, memory and time that onnx-opt prints."""
        return str(self._reporter().summary())

    def explain(self) -> str:
        """The text of --explain: why nodes are on the CPU, and what would move them."""
        return str(self._reporter().explain())

    def report(self) -> dict[str, Any]:
        """The JSON report, which has the whole plan."""
        return dict(json.loads(self._reporter().json()))

    def html(self) -> str:
        """The report as one page. A notebook shows it for a lowered model."""
        return str(self._reporter().html())

    def save_report(self, path: Path) -> None:
        """Writes the report to a file that ends in .html or .json."""
        name = path_of(path)
        if not name.endswith((".html", ".json")):
            raise InvalidError(f"'{name}' ends in neither .json nor .html")
        reporter = self._reporter()
        reporter.write_report(name, reporter.html() if name.endswith(".html") else reporter.json())

    def save(self, path: Path, *, emit: Form | None = None, external_data: bool = False) -> None:
        """Writes all of it or nothing. `emit` and `external_data` are as the flags."""
        _warn(self._handle.save(path_of(path), emit or self._form, bool(external_data)))

    def to_bytes(self, *, emit: Form | None = None) -> bytes:
        """The serialised ModelProto, with all weights inside. It cannot pass 2 GiB."""
        return bytes(self._handle.serialize(emit or self._form))

    def to_proto(self, *, emit: Form | None = None) -> onnx.ModelProto:
        """The same as an onnx.ModelProto, for which onnx must be installed."""
        import onnx

        return onnx.ModelProto.FromString(self.to_bytes(emit=emit))

    def copy(self) -> Model:
        """Another model, which shares the bytes of the weights."""
        copy = load(self)
        copy._form = self._form
        return copy

    def plain(self) -> Model:
        """A copy with no plan, copies, waits or fused nodes, which can be edited."""
        return lower(self, passes="strip-lowering") if self.plan else self.copy()

    def _reporter(self) -> ModelHandle:
        return self._handle if self._is_result else lower(self, passes="")._handle

    def _repr_html_(self) -> str | None:
        if self.plan is None:
            return None
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        page = html.escape(self.html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def __str__(self) -> str:
        return str(self._handle.text())

    def __repr__(self) -> str:
        plan = self.plan
        state = f"lowered for {', '.join(plan.targets) or 'cpu'}" if plan else "plain"
        return f"<Model {self.graph.name!r}: {len(self.graph.nodes)} nodes, {state}>"

    def __copy__(self) -> Model:
        return self.copy()

    def __deepcopy__(self, _: object) -> Model:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.to_bytes(emit="lowered"), self._extensions), {"_form": self._form}


def _restore(data: bytes, extensions: Sequence[Extension]) -> Model:
    definitions, libraries = translate({}, extensions)[1:]
    return Model(native.load(data, definitions, libraries), extensions)


def _walk(graph: Graph) -> Iterator[Node | Value]:
    yield from dict.fromkeys((*graph.inputs, *graph.weights))
    for node in graph.nodes:
        yield node
        yield from filter(None, node.outputs)
        for inner in node.graphs:
            yield from _walk(inner)


def _warn(messages: Sequence[str]) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, OnnxOptWarning, stacklevel=level)


def _settled(source: Source) -> Model | bytes | str:
    """One of our models, a serialised one that cannot change, or a path."""
    if isinstance(source, Model | bytes):
        return source
    if isinstance(source, str | os.PathLike):
        return path_of(source)
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    if getattr(getattr(source, "DESCRIPTOR", None), "name", "") != "ModelProto":
        kind = type(source).__name__
        raise TypeError(f"a model is a path, bytes, an onnx.ModelProto or a Model, not {kind}")
    try:
        return bytes(source.SerializeToString())
    except Exception as error:
        remedy = "if it passes protobuf's 2 GiB, save it with external data and give the path"
        raise InvalidError(f"cannot serialise the ModelProto; {remedy}") from error


def _opened(source: Source) -> tuple[ModelHandle | bytes | str, tuple[Extension, ...]]:
    """As C++ takes it, and the extensions that it brings."""
    settled = _settled(source)
    return (settled._handle, settled._extensions) if isinstance(settled, Model) else (settled, ())


def _remembered(inherited: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    return [item for item in inherited if item not in given] + list(given)


def load(source: Source, *, extensions: Extension | Sequence[Extension] = ()) -> Model:
    """Reads a model from a path, bytes or an onnx.ModelProto, or copies a Model.

    The weights of bytes and of large files are used where they lie. `extensions` define its custom
    operators, so that their results have shapes.
    """
    opened, inherited = _opened(source)
    given = anchored(extensions)
    _, definitions, libraries = translate({"extensions": given}, inherited)
    return Model(native.load(opened, definitions, libraries), _remembered(inherited, given))


def lower(source: Source, **options: Unpack[Options]) -> Model:
    """Does what the command onnx-opt does, and returns the result. `source` stays as it is.

    Each flag is a keyword: see onnxopt.options.Options.

        lower("model.onnx", target="cuda", placement="gpu-first", dims={"batch": 8})
    """
    return _lower(source, {"quiet": True} | canonical(options, Options))


def _lower(source: Source, options: Mapping[str, Any]) -> Model:
    opened, inherited = _opened(source)
    flags, definitions, _ = translate(options, inherited)
    printed: list[str] = []
    try:
        handle = native.lower(opened, flags, definitions, printed)
    finally:
        for stream, text in zip((sys.stdout, sys.stderr), printed, strict=False):
            if text:
                stream.write(text)
    model = Model(handle, _remembered(inherited, options["extensions"]))
    model._is_result = True
    model._form = options.get("emit", "lowered")
    _warn(handle.warnings())
    return model


def simplify(source: Source, **options: Unpack[Options]) -> Model:
    """Folds constants and removes what is not needed. The result is plain ONNX, with no plan.

    Your rules and passes run too. With `freeze_dims`, `dims` and `shapes` become permanent. With
    `standard_operators`, no operator is left that ONNX does not define.
    """
    given = canonical(options, Options)
    if "passes" in given:
        raise TypeError("simplify chooses its own passes; use apply")
    if "opset" in given:
        raise TypeError("simplify keeps the opset; use lower(source, opset=...).plain()")
    definitions = _collect(given["extensions"])[0]
    has_rules = any(isinstance(each, Rule) for each in definitions)
    # The default pipeline up to placement. Those that do not run still mark a place.
    steps = {"strip-lowering": True, "check-vendors": False, "normalize": True}
    steps |= {"freeze-dims": bool(given.get("freeze_dims")), "simplify": True}
    steps |= {"apply-rules": has_rules, "fold-constants": has_rules}
    steps |= {"standardize": bool(given.get("standard_operators"))}
    steps |= {"legalize": False, "assign-devices": False}
    passes = []
    for step, runs in steps.items():
        passes += [
            each.name for each in definitions if isinstance(each, Pass) and each.before == step
        ]
        passes += [step] if runs else []
    return _lower(source, {"quiet": True, "passes": passes} | given)


def apply(source: Source, *steps: Any, **options: Unpack[Options]) -> Model:
    """Runs just these rules and passes, in order. Each is one of yours or a built-in one's name."""
    passes = [each for step in (*steps, options.get("passes", ())) for each in listed(step)]
    return lower(source, **options | {"passes": passes})
