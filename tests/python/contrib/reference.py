"""ONNX Runtime as a reference that gives the same results on every processor."""

import numpy as np
import onnx
from differential.judge import open_model
from onnx import TensorProto, helper, numpy_helper

# The input slots of each weight and of its zero point.
INTEGER_PRODUCTS = {
    "ConvInteger": [(1, 3)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}


def make_unsigned(graph: onnx.GraphProto, signed: str, nodes: list) -> str:
    """A uint8 value that is 128 above `signed`. An omitted zero point counts as 0."""
    name = f"unsigned{len(graph.initializer)}"
    if not signed:
        graph.initializer.append(numpy_helper.from_array(np.array(128, np.uint8), name))
        return name
    graph.initializer.append(numpy_helper.from_array(np.array(128, np.int32), f"{name}_offset"))
    nodes += [
        helper.make_node("Cast", [signed], [f"{name}_wide"], to=TensorProto.INT32),
        helper.make_node("Add", [f"{name}_wide", f"{name}_offset"], [f"{name}_sum"]),
        helper.make_node("Cast", [f"{name}_sum"], [name], to=TensorProto.UINT8),
    ]
    return name


def without_saturation(model: onnx.ModelProto) -> onnx.ModelProto:
    """On x86 without VNNI, ONNX Runtime clips pairs of uint8 × int8 products to 16 bits.

    Its uint8 × uint8 products are exact. Adding 128 to a weight and to its zero point selects
    them, and leaves the model's meaning as it is.
    """
    typed = onnx.shape_inference.infer_shapes(model).graph
    values = [*typed.input, *typed.value_info, *typed.output]
    signed = {each.name for each in values if each.type.tensor_type.elem_type == TensorProto.INT8}
    signed |= {each.name for each in typed.initializer if each.data_type == TensorProto.INT8}
    result = onnx.ModelProto()
    result.CopyFrom(model)
    nodes = []
    for node in typed.node:
        for weight, zero in INTEGER_PRODUCTS.get(node.op_type, []):
            if node.input[weight] in signed and node.input[0] not in signed:
                node.input.extend([""] * (zero + 1 - len(node.input)))
                for slot in (weight, zero):
                    node.input[slot] = make_unsigned(result.graph, node.input[slot], nodes)
        nodes.append(node)
    result.graph.ClearField("node")
    result.graph.node.extend(nodes)
    return result


def run_reference(model: onnx.ModelProto, feeds: dict) -> list[np.ndarray]:
    return open_model(without_saturation(model)).run(None, feeds)
