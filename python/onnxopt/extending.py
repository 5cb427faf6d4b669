"""Rules, passes, operators and targets of your own.

Each decorator marks its function and returns it. Give the functions, or their module or file, to
`extensions=`, or the file to a command's --extension.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

from onnxopt._definitions import Operator, Pass, Rule
from onnxopt._definitions import PassContext as PassContext
from onnxopt._native import Registrar
from onnxopt.errors import InvalidError, NotFoundError

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "__onnxopt__"


class Target:
    """A device, by the operators that it has kernels for. The keywords are those of a target file.

    board = onnxopt.Target("board", vendor="Example", ops={"Conv Relu": "float"})
    """

    def __init__(self, name: str, **fields: Any) -> None:
        self.name = name
        self.fields = fields

    def __repr__(self) -> str:
        return f"<Target {self.name!r}>"

    def _add_to(self, registrar: Registrar) -> None:
        description = {"format": 1, "name": self.name, **self.fields}
        registrar.add_target(json.dumps(description, default=os.fspath))


Definition: TypeAlias = Rule | Pass | Operator | Target
Extension: TypeAlias = Callable[..., Any] | Target | ModuleType | str | os.PathLike[str]


class Traits(TypedDict, total=False):
    """What the compiler may assume of an operator."""

    elementwise: bool  # It maps broadcast inputs of one type to a result of that type.
    commutative: bool  # Patterns match its two inputs in either order.
    random: bool  # Two nodes on the same inputs may differ, so none is merged or folded.
    expression: str  # One element as C++, from which GPU kernels are made: "$cap * tanh($0)".
    flops: float  # For each element, for placement.
    opset: int  # The version of ONNX's operators that the expansion is written for.


def _mark(function: F, definition: Definition) -> F:
    def role(each: Definition) -> object:
        return type(each), each.name, set(each.parts) if isinstance(each, Operator) else None

    others = [each for each in vars(function).get(_MARK, ()) if role(each) != role(definition)]
    vars(function)[_MARK] = [*others, definition]
    return function


def _name_of(function: Callable[..., Any], name: str | None) -> str:
    own = getattr(function, "__name__", "")
    if name is None and not own.isidentifier():
        raise TypeError("this function has no name of its own; give name=")
    return name or own.strip("_").replace("_", "-")


def rule(
    pattern: Callable[..., Any], *, name: str | None = None, shared: bool = False
) -> Callable[[F], F]:
    """Makes a function the replacement of `pattern`.

        @onnxopt.rule(lambda op, x: op.Neg(op.Neg(x)))
        def double_negation(op, x):
            return x

    The pattern gets a PatternBuilder, and the function a Builder and what the pattern's parameters
    have matched, by name. It returns the new value, or a tuple for several outputs; None to leave
    the nodes; or True after an edit of its own. Unless `shared`, a match is passed over if anything
    else reads its inner nodes. The rule is called after the function, with hyphens.
    """

    def decorate(action: F) -> F:
        definition = Rule(_name_of(action, name), pattern, action, shared)
        definition.trace()  # So that a mistake shows at its line.
        return _mark(action, definition)

    return decorate


@overload
def model_pass(function: F, /) -> F: ...
@overload
def model_pass(*, name: str | None = ..., before: str | None = ...) -> Callable[[F], F]: ...
def model_pass(
    function: Any = None, /, *, name: str | None = None, before: str | None = "legalize"
) -> Any:
    """Makes `function(model)` or `function(model, context)` a pass, which edits its model in place.

    The default pipeline runs it before the pass `before`; with None, it runs only where it is
    named. From assign-devices on, it can read the plan but not edit. Keyword-only parameters are
    its options, as in `passes="my-pass{limit=3}"`.
    """

    def decorate(run: F) -> F:
        return _mark(run, Pass(_name_of(run, name), run, before))

    return decorate if function is None else decorate(function)


def _part(part: str, name: str, traits: Mapping[str, Any]) -> Callable[[F], F]:
    if not isinstance(name, str):
        raise TypeError('name the operator, as in @onnxopt.operator("com.example:MyOp")')
    for unknown in traits.keys() - Traits.__annotations__.keys():
        raise TypeError(f"{unknown} is none of {', '.join(Traits.__annotations__)}")
    return lambda function: _mark(
        function, Operator(name.replace("::", ":"), {part: function}, dict(traits))
    )


def operator(name: str, **traits: Unpack[Traits]) -> Callable[[F], F]:
    """Defines the operator "domain:Op" by its expansion into others.

        @onnxopt.operator("com.example:SoftCap")
        def soft_cap(op, x, *, cap=1.0):
            return op.Tanh(x / cap) * cap

    Parameters after `op` are its inputs, and keyword-only ones its attributes. The expansion gives
    its shapes, and stands for it on each device that has no kernel for it.
    """
    return _part("expand", name, traits)


def shape_rule(name: str, **traits: Unpack[Traits]) -> Callable[[F], F]:
    """Gives an operator a function from its inputs' Facts and its attributes to its outputs' Facts.

    Any input's type or rank may be unknown. Raise InvalidError for operands that do not fit.
    """
    return _part("infer", name, traits)


def kernel(name: str, **traits: Unpack[Traits]) -> Callable[[F], F]:
    """Runs an operator on the CPU with a function from NumPy arrays and attributes to arrays."""
    return _part("kernel", name, traits)


def _definitions_in(item: object) -> list[Definition]:
    if isinstance(item, Target):
        return [item]
    return list(getattr(item, "__dict__", {}).get(_MARK, ())) if callable(item) else []


def _scan(module: ModuleType, where: str) -> list[Definition]:
    found = [
        definition
        for member in list(vars(module).values())
        for item in (member if type(member) in (list, tuple) else [member])
        for definition in _definitions_in(item)
    ]
    if not found:
        raise InvalidError(f"{where}: it defines no rule, pass, operator or target")
    return found


def _run_file(path: str) -> list[Definition]:
    """Runs it as Python runs a script, with its folder on the path, but not as __main__."""
    if not os.path.isfile(path):
        raise NotFoundError(f"{path}: cannot open: No such file")
    module = ModuleType(f"_onnxopt_extension_{Path(path).stem}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    folder = str(Path(path).resolve().parent)
    sys.path.insert(0, folder)
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(folder)
    return _merged(_scan(module, path))


def _merged(definitions: Iterable[Definition]) -> list[Definition]:
    """With each one once, and the parts of an operator together."""
    merged: dict[tuple[type, str], Definition] = {}
    for definition in {id(each): each for each in definitions}.values():
        key = type(definition), definition.name
        earlier = merged.get(key)
        if (
            isinstance(earlier, Operator)
            and isinstance(definition, Operator)
            and earlier.parts.keys().isdisjoint(definition.parts)
        ):
            parts, traits = earlier.parts | definition.parts, earlier.traits | definition.traits
            definition = Operator(definition.name, parts, traits)
        elif earlier is not None:
            raise InvalidError(f"'{definition.name}' is defined twice; give each its own name")
        merged[key] = definition
    return list(merged.values())


@dataclass(frozen=True)
class Bundle:
    """The definitions of a Python file, which runs once, or of a module. It pickles as its name."""

    name: str
    is_file: bool

    @cached_property
    def definitions(self) -> list[Definition]:
        if self.is_file:
            return _run_file(self.name)
        return _scan(importlib.import_module(self.name), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundle, (self.name, self.is_file)


def _settled(item: Any) -> Any:
    """An extension in a form that pickles, and means the same in any working folder."""
    if isinstance(item, ModuleType):
        bundle = Bundle(item.__name__, is_file=False)
        vars(bundle)["definitions"] = _scan(item, item.__name__)
        return bundle
    if isinstance(item, str | os.PathLike):
        path = os.path.abspath(item)
        return Bundle(path, is_file=True) if path.endswith(".py") else path
    if not isinstance(item, Bundle) and not _definitions_in(item):
        raise TypeError(f"{item!r} is no rule, pass, operator or target; decorate it")
    return item


def _collect(extensions: Iterable[Any]) -> tuple[list[Definition], list[str]]:
    """Of settled extensions, the definitions in Python and the paths of C++ libraries."""
    items = list(dict.fromkeys(extensions))
    definitions = [
        definition
        for item in items
        for definition in (item.definitions if isinstance(item, Bundle) else _definitions_in(item))
    ]
    return _merged(definitions), [item for item in items if isinstance(item, str)]
