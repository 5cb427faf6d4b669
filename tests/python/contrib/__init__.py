"""One-node models of ONNX Runtime's own operators, and of quantised products, with seeded data."""

from . import attention, layers, quantized
from .case import Case

CASES: list[Case] = [*attention.cases(), *layers.cases(), *quantized.cases()]
