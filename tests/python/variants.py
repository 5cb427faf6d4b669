"""Puts a model through ONNX Runtime's optimisers and quantisers."""

import logging
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

logging.disable(logging.CRITICAL)
onnxruntime.set_default_logger_severity(4)

# It is given the model, the path for the result, and inputs to calibrate with.
Tool = Callable[[Path, Path, list[dict]], None]
# The transformer optimiser's shape inference may leave types unknown.
AS_FLOAT = {"DefaultTensorType": onnx.TensorProto.FLOAT}


def saved_graph(source, result, _):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(result)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def transformer(kind: str) -> Tool:
    def optimize(source, result, _):
        # On a convolutional network it takes minutes, and finds nothing.
        if sum(node.op_type == "Conv" for node in onnx.load(source).graph.node) > 8:
            raise ValueError("it is no transformer")
        optimize_model(str(source), kind, opt_level=0).save_model_to_file(str(result))

    return optimize


def dynamic(**options) -> Tool:
    return lambda source, result, _: quantization.quantize_dynamic(
        source, result, extra_options=AS_FLOAT, **options
    )


def static(**options) -> Tool:
    class Reader(quantization.CalibrationDataReader):
        def __init__(self, feeds):
            self.feeds = iter(feeds)

        def get_next(self):
            return next(self.feeds, None)

    def quantize(source, result, feeds):
        more = AS_FLOAT | options.get("extra_options", {})
        quantization.quantize_static(
            source, result, Reader(feeds), **options | {"extra_options": more}
        )

    return quantize


def packing(quantizer, opset=0, **options) -> Tool:
    """With 4-bit types, the quantiser would relabel a model as opset 21 without converting it."""

    def quantize(source, result, _):
        model = onnx.load(source)
        if model.opset_import[0].version < opset:
            model = onnx.version_converter.convert_version(model, opset)
            model.ir_version = max(model.ir_version, 10)
        job = quantizer(model, **options)
        job.process()
        job.model.save_model_to_file(str(result))

    return quantize


def chain(first: Tool, second: Tool) -> Tool:
    def both(source, result, feeds):
        first(source, result.with_suffix(".first.onnx"), feeds)
        second(result.with_suffix(".first.onnx"), result, feeds)

    return both


QLINEAR = static(
    quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8, per_channel=True
)
EXACT: dict[str, Tool] = {
    "saved": saved_graph,
    "bert": transformer("bert"),
    "gpt2": transformer("gpt2"),
    "4-bit": packing(MatMulNBitsQuantizer, block_size=16),
    "4-bit-rows": packing(
        MatMulNBitsQuantizer, 21, block_size=16, op_types_to_quantize=("MatMul", "Gather")
    ),
    "4-bit-qdq": packing(MatMulNBitsQuantizer, 21, block_size=16, quant_format=QuantFormat.QDQ),
    "8-bit": packing(MatMulNBitsQuantizer, bits=8, block_size=32, is_symmetric=True),
    "nf4": packing(MatMulBnb4Quantizer, quant_type=1, block_size=64),
}
# These round activations too, so a last bit that differs can change a result by a whole step.
ROUNDING: dict[str, Tool] = {
    "dynamic": dynamic(weight_type=QuantType.QUInt8),
    "dynamic-saved": chain(dynamic(per_channel=True), saved_graph),
    "bert-dynamic": chain(transformer("bert"), dynamic()),
    "qdq": static(per_channel=True),
    "qdq-saved": chain(static(activation_type=QuantType.QUInt8), saved_graph),
    "qdq-contrib": static(
        activation_type=QuantType.QUInt16, extra_options={"UseQDQContribOps": True}
    ),
    "qlinear": QLINEAR,
}
