"""Products, convolutions and attention, fused and not, against ONNX Runtime on the plain model.

All the cases of a family are branches of one model, so a family costs one process. A case is its
operands and its nodes in ONNX's text syntax. Operands with capital names are weights, a name that
starts with `m` is a boolean mask, and every value whose name starts with `y` is checked.
"""

import functools
import re
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from gpu_support import require_gpu
from onnx import TensorProto, helper, numpy_helper
from support import run, stream_every_weight

GELU = "d = Div(p, Root) e = Erf(d) f = Add(e, One) g = Mul(p, f) y = Mul(g, Half)"
PRODUCTS = [
    "a[5,7] b[7,3]: y = MatMul(a, b)",
    "a[9] b[2,9,4] c[9]: y = MatMul(a, b) y1 = MatMul(a, c)",
    "a[2,1,70,40] b[3,40,72]: y = MatMul(a, b)",
    "a[3,0] b[0,4] C[4]: p = MatMul(a, b) y = Add(p, C)",
    "a[1,1000] B[1000,37] C[37]: p = MatMul(a, B) y = Add(C, p)",
    "a[7,13] B[13,16] C[2,13,8]: y = MatMul(a, B) y1 = MatMul(a, C)",
    f"a[2,67,1096] B[1096,136] C[136]: o = MatMul(a, B) p = Add(o, C) {GELU}",
    "a[2,70,256] B[256,200] C[200] r[2,70,200]: p = MatMul(a, B) q = Add(p, C) y = Add(r, q)",
    "a[3,20,64] B[64,32] R[1,20,32]: p = MatMul(a, B) q = Add(p, R) y = Relu(q)",
    "a[20,64] B[64,32] r[20,32]: p = MatMul(a, B) s = Sigmoid(p) q = Mul(s, p) y = Add(q, r)",
    "a[2,33,192] B[192,64] C[64] D[192,8] E[192,136] F[136]:"
    " p = MatMul(a, B) y = Add(p, C) y1 = MatMul(a, D) q = MatMul(a, E) y2 = Add(q, F)",
    "a[24,5] b[9,24] c[5,1]: y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, b, c)",
    "a[3,512] B[40,512] C[40]: p = Gemm<transB=1, alpha=2.0, beta=0.5>(a, B, C) y = Tanh(p)",
    "a[6,16] B[16,8] c[6,8]: p = Gemm(a, B, c) y = LeakyRelu<alpha=0.1>(p)",
    "a[6,16] B[16,8]: p = Gemm(a, B) y = HardSigmoid(p) q = Gemm(a, B) y1 = Sigmoid(q)",
    'a[6,16] B[16,8]: p = Gemm(a, B) y = Gelu<approximate="tanh">(p)',
]
# A leading Neg lets choose-layout give a convolution a channels-last input, and a trailing pair
# of a pointwise filter and a residual does so for its output.
ONWARD = "y = Conv(o, Z)"
CONVOLUTIONS = [
    f"x[2,3,19,23] W[16,3,7,7] B[16] Z[8,16,1,1]: p = Conv<strides=[2,2], pads=[3,3,3,3]>(x, W, B)"
    f" q = Relu(p) o = MaxPool<kernel_shape=[3,3], strides=[2,2]>(q) {ONWARD}",
    "x[1,3,32,48] W[24,3,16,16]: y = Conv<strides=[16,16]>(x, W)",
    f"x[3,64,9,7] W[72,64,3,3] B[72] r[3,72,9,7] Z[8,72,1,1]: i = Neg(x) s = Neg(r)"
    f" p = Conv<pads=[1,1,1,1]>(i, W, B) q = Add(p, s) o = Relu(q) {ONWARD}",
    f"x[2,128,11,14] W[40,128,3,2] Z[8,40,1,1]: i = Neg(x)"
    f" o = Conv<strides=[2,3], pads=[2,0,1,1], dilations=[1,2]>(i, W) {ONWARD}",
    "x[2,24,9,10] W[16,24,1,1]: i = Neg(x) p = Conv<strides=[2,2]>(i, W) y = GlobalAveragePool(p)",
    'x[1,24,6,5] W[10,24,3,3] B[10]: i = Neg(x) p = Conv<auto_pad="SAME_LOWER">(i, W, B)'
    " y = HardSwish(p)",
    # A stride beyond the filter makes SAME padding negative.
    'x[2,64,12,12] W[16,64,1,1]: i = Neg(x) y = Conv<auto_pad="SAME_UPPER", strides=[4,4]>(i, W)',
    f"x[2,32,6,6] W[48,16,3,3] B[48] Z[8,48,1,1]: i = Neg(x) o = Conv<group=2>(i, W, B) {ONWARD}",
    "x[2,6,5,5] w[9,2,2,3] b[9]: y = Conv<group=3, pads=[1,0,0,2]>(x, w, b)",
    f"x[2,16,9,8] W[16,1,3,3] B[16] Z[8,16,1,1]: i = Neg(x)"
    f" p = Conv<group=16, pads=[1,1,1,1], strides=[2,1]>(i, W, B) o = Clip(p, Zero, One) {ONWARD}",
    "x[2,3,9,8] W[6,1,5,4] r[2,6,5,2]: p = Conv<group=3, dilations=[1,2]>(x, W) y = Add(p, r)",
    "x[2,16,1,1] W[8,16,1,1] B[8]: p = Conv(x, W, B) y = Sigmoid(p)",
    f"x[2,64,21] W[16,64,3] Z[4,16,1]: i = Neg(x) o = Conv<strides=[2], pads=[1,1]>(i, W) {ONWARD}",
    "x[1,4,30] W[4,1,11]: y = Conv<group=4, pads=[5,5]>(x, W)",
    f"x[1,8,4,5,6] W[8,8,2,3,2] Z[2,8,1,1,1]: o = Conv<pads=[1,0,1,0,1,0]>(x, W) {ONWARD}",
    "x[2,4,5,4] W[4,3,3,2] B[6]: y = ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,1],"
    " dilations=[2,1], output_padding=[1,0]>(x, W, B)",
    "x[1,3,6] w[3,2,4]: y = ConvTranspose<strides=[2]>(x, w)",
]
HEADS = "Transpose<perm=[0,2,1,3]>"
SCORES = f"a = {HEADS}(q) b = Transpose<perm=[0,2,3,1]>(k) c = {HEADS}(v) s = MatMul(a, b)"
WEIGHTED = f"o = MatMul(p, c) y = {HEADS}(o)"
ATTENTION = [
    f"q[1,37,2,64] k[1,300,2,64] v[1,300,2,64] n[1,1,1,300]: {SCORES}"
    f" t = Mul(s, Tenth) u = Add(t, n) p = Softmax(u) {WEIGHTED}",
    f"q[6,70,6,24] k[6,135,6,24] v[6,135,6,16] mask[70,135]: {SCORES}"
    f" t = Mul(Tenth, s) u = Where(mask, t, Low) p = Softmax(u) {WEIGHTED}",
    f"q[2,5,3,6] k[2,2,1,6] v[1,2,3,70] mask[2,1,5,2]: {SCORES} n = Where(mask, Zero, Never)"
    f" u = Add(s, n) w = Softmax(u) i = IsNaN(w) p = Where(i, Zero, w) {WEIGHTED}",
    "q[3,9,80] k[3,80,11] v[3,11,8]: a = Mul(q, Tenth) s = MatMul(a, k) p = Softmax(s)"
    " y = MatMul(p, v)",
    "q[2,4,70,128] k[2,2,70,128] v[2,2,70,128]: y = Attention<is_causal=1>(q, k, v)",
    "q[2,3,32] k[2,3,16] v[2,3,16] n[3,8] j[2,2,5,8] u[2,2,5,8]:"
    " y, y1, y2 = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v, n, j, u)",
]
NORMS = [
    "x[3,5,48] r[3,5,48] C[48] G[48] B[48]: a = Add(C, x) s = Add(a, r)"
    " y = LayerNormalization(s, G, B)",
    "x[4,20] G[20] B[20]: u = ReduceMean(x, Last) d = Sub(x, u) e = Mul(d, d)"
    " v = ReduceMean(e, Last) w = Add(v, Tenth) s = Sqrt(w) n = Div(d, s) g = Mul(n, G)"
    " y = Add(g, B)",
    "x[4,20] G[20]: e = Mul(x, x) v = ReduceMean(e, Last) w = Add(v, Tenth) s = Sqrt(w)"
    " i = Reciprocal(s) n = Mul(x, i) y = Mul(G, n)",
    "a[4,6] b[6,4] c[4]: t = Transpose(a) s = Add(t, b) u = Tanh(s) v = Mul(u, s) y = Sub(v, c)",
]
# Each multiprocessor takes several tiles, with ragged edges. Only a real GPU is quick enough.
LARGE = [
    f"a[9001,200] B[200,{columns}] C[{columns}] r[9001,{columns}]:"
    " p = MatMul(a, B) q = Add(p, C) s = Add(q, r) y = Relu(s)"
    for columns in (56, 96, 376, 1000)
]
LARGE += [
    "x[9,72,45,47] W[136,72,3,3] B[136] Z[8,136,1,1]: i = Neg(x)"
    f" p = Conv<pads=[1,1,1,1]>(i, W, B) o = HardSwish(p) {ONWARD}",
    "q[2,16,333,64] k[2,4,520,64] v[2,4,520,64] n[333,520]: y = Attention(q, k, v, n)",
]
FAMILIES = {"products": PRODUCTS, "convs": CONVOLUTIONS, "attention": ATTENTION, "norms": NORMS}
SCALARS = {"Zero": 0, "Tenth": 0.125, "Half": 0.5, "One": 1, "Root": 2**0.5, "Low": -1e4}
SCALARS["Never"] = -np.inf

# The element type, further flags, and the error allowed against the largest expected element.
PRECISIONS = {
    "float": (TensorProto.FLOAT, [], 2e-5),
    "tf32": (TensorProto.FLOAT, ["--tf32"], 2e-3),
    "float16": (TensorProto.FLOAT16, [], 3e-3),
    "bfloat16": (TensorProto.BFLOAT16, [], 2e-2),
}


def build(cases: list[str], dtype: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A model that computes in `dtype` between float inputs and outputs, and inputs for it."""
    random = np.random.default_rng(0)
    element = helper.tensor_dtype_to_np_dtype(dtype)
    graph = helper.make_graph([], "cases", [], [])
    weights = {name: np.array(value).astype(element) for name, value in SCALARS.items()}
    weights["Last"] = np.array([-1])
    shared = {*weights, ""}
    feeds = {}
    for index, case in enumerate(cases):
        operands, body = case.split(":")
        for name, sizes in re.findall(r"(\w+)\[([\d,]+)\]", operands):
            dims = [int(size) for size in sizes.split(",")]
            data = random.standard_normal(dims)
            full = f"{name}_{index}"
            if name.isupper():
                weights[full] = (data / np.sqrt(max(dims[0], data.size // dims[0]))).astype(element)
            elif name.startswith("m"):
                feeds[full] = data > 0
            else:
                feeds[f"in_{full}"] = data.astype(np.float32)
                graph.node.append(helper.make_node("Cast", [f"in_{full}"], [full], to=dtype))
        for node in onnx.parser.parse_graph(f"g () => () {{ {body} }}").node:
            for names in (node.input, node.output):
                names[:] = [name if name in shared else f"{name}_{index}" for name in names]
            graph.node.append(node)
            for name in (name for name in node.output if name.startswith("y")):
                graph.node.append(helper.make_node("Cast", [name], [f"out_{name}"], to=1))
                graph.output.append(helper.make_tensor_value_info(f"out_{name}", 1, None))
    for name, data in feeds.items():
        kind = helper.np_dtype_to_tensor_dtype(data.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, data.shape))
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(numpy_helper.from_array(w, n) for n, w in weights.items() if n in used)
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)])
    return onnx.shape_inference.infer_shapes(model), feeds


def run_reference(model: bytes, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


@functools.cache
def expected_outputs(*cases: str) -> list[np.ndarray]:
    model, feeds = build(list(cases), TensorProto.FLOAT)
    return run_reference(model.SerializeToString(), feeds)


class RunsFamilies(unittest.TestCase):
    families = FAMILIES
    cache = "--cache-dir="
    streams = False

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = self.folder / "model.onnx"

    def compare(self, family: str, outputs: dict[str, np.ndarray], tolerance: float) -> None:
        cases = self.families[family]
        for (name, actual), expected in zip(outputs.items(), expected_outputs(*cases), strict=True):
            with self.subTest(output=name, case=cases[int(name.split("_")[-1])]):
                allowed = tolerance * np.abs(expected).max()
                np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, equal_nan=False)

    def check_device(self, device: str, precision: str, *more: str) -> None:
        dtype, flags, tolerance = PRECISIONS[precision]
        flags = [*flags, *more]
        for family, cases in self.families.items():
            with self.subTest(family=family):
                model, feeds = build(cases, dtype)
                onnx.save(model, self.model)
                if self.streams:
                    stream_every_weight(self.model, device.partition("=")[2])
                for index, data in enumerate(feeds.values()):
                    tensor = numpy_helper.from_array(data)
                    onnx.save_tensor(tensor, self.folder / f"input_{index}.pb")
                places = [f"--data={self.folder}", f"--output-dir={self.folder}", self.cache]
                run("onnx-run", self.model, device, "--placement=gpu-first", *places, *flags)
                outputs = {
                    output.name: numpy_helper.to_array(
                        onnx.load_tensor(self.folder / f"output_{index}.pb")
                    )
                    for index, output in enumerate(model.graph.output)
                }
                self.compare(family, outputs, tolerance)


class FusionTest(RunsFamilies):
    def check_gpu(self, precision: str, *flags: str) -> None:
        require_gpu()
        self.check_device("--device=gpu", precision, *flags)

    def test_fused_models_run_in_onnx_runtime(self) -> None:
        for family, cases in FAMILIES.items():
            model, feeds = build(cases, TensorProto.FLOAT)
            onnx.save(model, self.model)
            path = self.folder / "lowered.onnx"
            run("onnx-opt", self.model, "--placement=gpu-first", "-o", path)
            lowered = onnx.load(path)
            onnx.checker.check_model(lowered, full_check=True)
            self.assertTrue(any(node.op_type.startswith("Fused") for node in lowered.graph.node))
            names = [output.name for output in model.graph.output]
            outputs = run_reference(lowered.SerializeToString(), feeds)
            self.compare(family, dict(zip(names, outputs, strict=True)), PRECISIONS["float"][2])

    def test_cpu(self) -> None:
        for precision in ("float", "float16", "bfloat16"):
            self.check_device("--device=cpu", precision)

    def test_sim(self) -> None:
        self.check_device("--device=sim", "float")

    def test_gpu_float(self) -> None:
        self.check_gpu("float")

    def test_gpu_tf32(self) -> None:
        self.check_gpu("tf32")

    def test_gpu_float16(self) -> None:
        self.check_gpu("float16")

    def test_gpu_large_products(self) -> None:
        self.families = {"large": LARGE}
        self.check_gpu("float16", "--no-vendor-libs")

    def test_gpu_with_only_what_amd_has(self) -> None:
        for precision in PRECISIONS:
            self.check_gpu(precision, "--portable-kernels")

    def test_gpu_float16_by_multiply_adds(self) -> None:
        self.check_gpu("float16", "--no-tensor-cores")

    def test_gpu_with_streamed_weights(self) -> None:
        self.streams = True
        for precision in ("float", "float16"):
            self.check_gpu(precision)

    def test_gpu_bfloat16(self) -> None:
        self.check_gpu("bfloat16")


if __name__ == "__main__":
    unittest.main()
