"""What lowering has decided, for the model, a node and a value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxopt._native import Node, Value


@dataclass(frozen=True)
class Plan:
    """Of a model. `stage` is "assigned", "copied", "scheduled", or in the end "planned"."""

    stage: str
    targets: list[str]
    vendor: str
    options: str
    estimated_us: float | None
    gpus: int


@dataclass(frozen=True)
class NodePlan:
    """`side` is "cpu" or "gpu". `stream` is None on the host. `waits` are on other streams."""

    side: str
    target: str
    reason: str
    stream: int | None
    waits: list[Node]
    gpu: int  # Which one, from zero.


@dataclass(frozen=True)
class ValuePlan:
    """`offset` and `bytes` are its place in the arena, at the sizes that it was lowered for.

    With `alias_of`, it takes over the bytes of that input of its writer.
    """

    side: str
    layout: str
    offset: int | None
    bytes: int | None
    alias_of: Value | None
    gpu: int
