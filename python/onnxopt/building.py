"""Adding nodes and constants to a graph."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, Token
from functools import partial
from typing import Any, NoReturn

from onnxopt._native import (
    Graph,
    Node,
    Value,
    add_constant,
    add_like,
    add_node,
    opset_at,
    share_type,
)
from onnxopt.errors import InvalidError

_in_force: ContextVar[Builder] = ContextVar("builder")


class Declined(InvalidError):
    """Ends a rule or an expansion that does not apply."""


class Builder:
    """Adds nodes before a node, or at the end of a graph. Rules and expansions get one as `op`.

        with onnxopt.Builder(node) as op:
            node.replace(op.Clip(x * 0.5, 0, 6))

    An input is a Value, None for an omitted one, an array, or Python's numbers and lists. The last
    take the type of the input that they must agree with, or else are int64 or float32. Keywords are
    attributes. Inside `with`, the operators + - * / ** and @ on values add nodes too.
    """

    def __init__(self, place: Node | Graph) -> None:
        if not isinstance(place, Node | Graph):
            raise TypeError(f"a Builder needs a node or a graph, not {type(place).__name__}")
        self._place = place
        self._tokens: list[Token[Builder]] = []

    def __enter__(self) -> Builder:
        self._tokens.append(_in_force.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _in_force.reset(self._tokens.pop())

    def __getattr__(self, op: str) -> Callable[..., Any]:
        """`op.Relu(x)` is `op("Relu", x)`."""
        if not op[:1].isupper():
            raise AttributeError(f"a Builder has no {op}, and an operator starts with a capital")
        return partial(self, op)

    def __call__(self, op: str, /, *inputs: Any, _outputs: int = 1, **attributes: Any) -> Any:
        """Adds "Op" or "domain:Op". Returns its output, or with `_outputs` a tuple of them."""
        given = {name: value for name, value in attributes.items() if value is not None}
        if op == "Split" and len(inputs) == 1 and self.opset >= 18:
            given.setdefault("num_outputs", _outputs)  # Earlier opsets infer it.
        op = op.replace("::", ":")
        node = add_node(self._place, op, self._operands(op, inputs), given, _outputs)
        return node.output if _outputs == 1 else node.outputs

    def like(self, node: Node, *inputs: Any) -> Any:
        """Adds a copy of `node` with other inputs. Returns its output, or a tuple of several."""
        op = f"{node.domain}:{node.op}" if node.domain else node.op
        outputs = add_like(self._place, node, self._operands(op, inputs)).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> Value:
        """Adds a weight. The array is copied, unless it is large and read-only."""
        from onnxopt import _data

        if dtype is not None or not _data.is_array(value):
            value = _data.literal(value, dtype)
        return add_constant(self._place, value, name)

    def decline(self, why: str) -> NoReturn:
        """Ends a rule or an expansion with no change. `explain_rule` shows the reason."""
        raise Declined(why)

    @property
    def root(self) -> Node:
        """The node that new ones go before. In a rule, that is the pattern's outermost."""
        if not isinstance(self._place, Node):
            raise InvalidError("this builder adds to the end of a graph, and has no root")
        return self._place

    @property
    def opset(self) -> int:
        """The version of ONNX's operators that new nodes have."""
        return int(opset_at(self._place))

    def _typed_like(self, value: Any, peer: Value | None) -> Value:
        from onnxopt import _data

        if isinstance(value, Value):
            return value
        if peer is None or _data.is_array(value):
            return self.constant(value)
        if peer.dtype is None:
            self.decline(f"'{peer.name}' has no known element type to give to {value!r:.60}")
        return self.constant(value, peer.dtype)

    def _operands(self, op: str, inputs: tuple[Any, ...]) -> list[Value | None]:
        from onnxopt import _data

        def operand(slot: int, value: Any) -> Value:
            # Pow admits two types, but kernels and older opsets want one.
            peers = [
                peer
                for other, peer in enumerate(inputs)
                if peer is not None and (op == "Pow" or share_type(self._place, op, slot, other))
            ]
            peer = next((peer for peer in peers if isinstance(peer, Value)), None)
            if peer is None and not _data.is_array(value) and any(map(_data.has_fraction, peers)):
                return self.constant(value, "float32")
            return self._typed_like(value, peer)

        return [
            value if value is None or isinstance(value, Value) else operand(slot, value)
            for slot, value in enumerate(inputs)
        ]


def _arithmetic(op: str, *operands: Any) -> Any:
    builder = _in_force.get(None)
    if builder is None:
        raise TypeError("arithmetic on values adds a node; say where, by `with Builder(node):`")
    return builder(op, *operands)
