"""A small model costs little to lower: limits on memory, processor time and bytes written."""

import json
import re
import resource
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser
from support import PROGRAMS, run

HEADER = '<ir_version: 10, opset_import: ["" : 22, "local" : 1]>'
LOCAL = '<domain: "local", opset_import: ["" : 22, "local" : 1]>'


def filled(name: str, *dims: int, dtype: str = "float") -> str:
    """Nodes that make a constant of ones."""
    sizes = ",".join(map(str, dims))
    return (
        f"{name}_dims = Constant<value_ints = [{sizes}]>() "
        f"{name} = ConstantOfShape<value = {dtype}[1] {{1}}>({name}_dims) "
    )


def evaluate(model: Path | bytes, **inputs: np.ndarray) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return list(onnxruntime.InferenceSession(model, options).run(None, inputs))


class Growth(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.source, self.result = self.folder / "model.onnx", self.folder / "lowered.onnx"

    def lower(self, model: onnx.ModelProto | str, *flags: str) -> onnx.ModelProto:
        onnx.save(parser.parse_model(model) if isinstance(model, str) else model, self.source)

        def limit() -> None:  # Only so that a failure ends; the tests assert what was done.
            resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
            resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))

        command = [PROGRAMS / "onnx-opt", self.source, "-q", "-o", self.result, *flags]
        subprocess.run(command, check=True, preexec_fn=limit)
        return onnx.load(self.result)

    def assert_same(self, **inputs: np.ndarray) -> None:
        onnx.checker.check_model(self.result, full_check=True)
        expected = evaluate(self.source, **inputs)
        np.testing.assert_allclose(evaluate(self.result, **inputs), expected, 1e-4, 1e-5)
        data = self.folder / "data"
        data.mkdir(exist_ok=True)
        for kind, values in (("input", inputs.values()), ("output", expected)):
            for index, value in enumerate(values):
                onnx.save_tensor(numpy_helper.from_array(value), data / f"{kind}_{index}.pb")
        run("onnx-run", self.result, "--device=sim", "--data", data, "--check")


class FoldTest(Growth):
    def ops_after(self, body: str) -> list[str]:
        model = f"{HEADER} g () => (float[] y) {{ {body} y = Cast<to = 1>(r) }}"
        return [node.op_type for node in self.lower(model, "--passes=simplify").graph.node]

    def test_costly_nodes_stay_and_cheap_ones_fold(self) -> None:
        def pool(n: int) -> str:
            pads = [n - 1, n - 1, 0, 0]
            return filled("a", 1, 1, n, n) + f"r = MaxPool<kernel_shape={[n, n]}, pads={pads}>(a)"

        cases = {
            "Conv": lambda n: filled("a", 1, 1, n, n) + 'r = Conv<auto_pad="SAME_UPPER">(a, a)',
            "ConvTranspose": lambda n: (
                filled("a", 1, 1, n // 2, n // 2) + "r = ConvTranspose(a, a)"
            ),
            "MaxPool": pool,
            "Einsum": lambda n: (
                filled("a", n, n) + 'r = Einsum<equation="ab,cd,ac,bd->ad">(a, a, a, a)'
            ),
            "DFT": lambda n: filled("a", 1, n * n // 2 + 1, 1) + "r = DFT(a)",
            "LRN": lambda n: filled("a", 1, n * n, 1, 1) + f"r = LRN<size={n * n + 1}>(a)",
            "RNN": lambda n: (
                filled("a", n * n, 1, 1)
                + filled("w", 1, n, 1)
                + filled("h", 1, n, n)
                + f'"", r = RNN<hidden_size={n}>(a, w, h)'
            ),
        }
        for op, body in cases.items():
            with self.subTest(op):
                self.assertIn(op, self.ops_after(body(240)))
                self.assertNotIn(op, self.ops_after(body(4)))

    def test_folds_share_a_budget(self) -> None:
        steps = "".join(f"a{i + 1} = MatMul(a{i}, a{i}) " for i in range(400))
        ops = self.ops_after(filled("a0", 180, 180, dtype="double") + steps + "r = Neg(a400)")
        self.assertIn(ops.count("MatMul"), range(200, 400))

    def test_strings_count_by_their_text(self) -> None:
        doubling = "".join(f"s{i + 1} = StringConcat(s{i}, s{i}) " for i in range(40))
        long = f's = Constant<value_strings = ["{"1" * 50_000}"]>() '
        for body in (
            's0 = Constant<value_string = "1">() ' + doubling + "r = Identity(s40)",
            long + "n = Constant<value_ints = [4000]>() r = Tile(s, n)",
            long + "n = Constant<value_ints = [4000]>() r = Expand(s, n)",
            long + filled("a", 4000, dtype="int64") + "i = Sub(a, a) r = Gather(s, i)",
        ):
            self.lower(f"{HEADER} g () => (string[] r) {{ {body} }}", "--passes=simplify")
            self.assertLess(self.result.stat().st_size, 1 << 20)


class FunctionConstantTest(Growth):
    SIDE = 96
    CALLS = 40

    def setUp(self) -> None:
        super().setUp()
        random = np.random.default_rng(0)
        matrix = np.linalg.qr(random.normal(size=(self.SIDE, self.SIDE)))[0].astype(np.float32)
        self.numbers = ",".join(f"{number:.6f}" for number in matrix.ravel())
        self.tensor = f"float[{self.SIDE},{self.SIDE}] {{{self.numbers}}}"
        self.x = random.normal(size=(1, self.SIDE)).astype(np.float32)

    def check(self, functions: str, call: str = "{y} = local.F({x})", copies: int = 1) -> None:
        calls = " ".join(call.format(x=f"v{i}", y=f"v{i + 1}") for i in range(self.CALLS))
        row = f"float[1,{self.SIDE}]"
        graph = f"g ({row} v0, bool c) => ({row} v{self.CALLS}) {{ {calls} }}"
        lowered = self.lower(f"{HEADER} {graph} {functions}", "--target=cpu")
        self.assertEqual(len(lowered.functions), 0)
        self.assertLess(self.result.stat().st_size, (copies + 1) * self.SIDE**2 * 4)
        self.assert_same(v0=self.x, c=np.array(True))

    def product(self, name: str = "F") -> str:
        body = f"k = Constant<value = {self.tensor}>() q = MatMul(p, k)"
        return f"{LOCAL} {name} (p) => (q) {{ {body} }}"

    def test_direct_and_nested_calls(self) -> None:
        self.check(self.product())
        outer = f"{LOCAL} F (p) => (q) {{ t = local.G(p) q = local.G(t) }}"
        self.check(outer + self.product("G"))

    def test_calls_from_branches(self) -> None:
        branch = "{y}_SIDE () => (float[1,96] {y}_SIDE) {{ {y}_SIDE = local.F({x}) }}"
        then, otherwise = branch.replace("SIDE", "t"), branch.replace("SIDE", "e")
        call = f"{{y}} = If(c) <then_branch = {then}, else_branch = {otherwise}>"
        self.check(self.product(), call, copies=2)  # The second stands for the branches' text.

    def test_a_list_by_reference_and_what_follows_from_it(self) -> None:
        self.check(
            f"{LOCAL} F <w: floats = [{self.numbers}]> (p) => (q) {{"
            "k = Constant<value_floats: floats = @w>()"
            f"s = Constant<value_ints = [{self.SIDE}, {self.SIDE}]>()"
            "m = Reshape(k, s) t = Transpose(m) q = MatMul(p, t) }"
        )

    def test_a_table_in_attributes_is_not_copied_without_limit(self) -> None:
        keys = list(range(100_000))
        values = [*keys[1:], 0]
        function = (
            '<domain: "local", opset_import: ["ai.onnx.ml" : 2]> F (p) => (q) {'
            f"q = ai.onnx.ml.LabelEncoder<keys_int64s = {keys}, values_int64s = {values}>(p)"
            "}"
        )
        calls = " ".join(f"v{i + 1} = local.F(v{i})" for i in range(self.CALLS))
        header = HEADER.replace('"local"', '"ai.onnx.ml" : 2, "local"')
        self.lower(f"{header} g (int64[2] v0) => (int64[2] v{self.CALLS}) {{{calls}}} {function}")
        self.assertLess(self.result.stat().st_size, 8 << 20)
        self.assert_same(v0=np.int64([0, 99_999]))


class SparseTest(Growth):
    def model(self, side: int, as_node: bool) -> onnx.ModelProto:
        row = f"float[1,{side}]"
        model = parser.parse_model(f"{HEADER} g ({row} x) => ({row} y) {{ y = MatMul(x, k) }}")
        values = numpy_helper.from_array(np.float32([2, 3]), "k")
        indices = numpy_helper.from_array(np.int64([[0, 5], [7, 1]]), "positions")
        sparse = helper.make_sparse_tensor(values, indices, [side, side])
        if as_node:
            model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
        else:
            model.graph.sparse_initializer.append(sparse)
        return model

    def test_it_is_never_made_dense(self) -> None:
        for as_node in (True, False):
            self.lower(self.model(1 << 20, as_node))  # Four terabytes.
            self.assertLess(self.result.stat().st_size, 4096)

    def test_it_runs_and_lowers_again(self) -> None:
        for flags in (["--placement=gpu-first"], ["-O0"], ["--emit=plain"]):
            self.lower(self.model(300, as_node=True), *flags)
            self.assert_same(x=np.arange(300, dtype=np.float32)[None])
            again = self.folder / "again.onnx"
            run("onnx-opt", self.result, "--placement=gpu-first", "--streams=2", "-o", again)
            onnx.checker.check_model(again, full_check=True)
            self.assertLess(again.stat().st_size, 4096)


class MemoryLimitTest(Growth):
    def test_a_larger_model_gets_fewer_trials(self) -> None:
        lowered_nodes = []
        for count in (500, 5000):
            branches = "".join(
                f"a{i} = Elu<alpha = {i + 1}.0>(x) b{i} = LogSoftmax(a{i}) " for i in range(count)
            )
            results = ",".join(f"b{i}" for i in range(count))
            graph = (
                f"g (float[8,32] x) => (float[] y) {{ {branches} y = Concat<axis=1>({results}) }}"
            )
            onnx.save(parser.parse_model(HEADER + graph), self.source)
            report = self.folder / "report.json"
            flags = ["--placement=gpu-first", "--gpu-memory=200K", "--stats", f"--report={report}"]
            result = run("onnx-opt", self.source, *flags)
            trials = re.search(r"(\d+)\s+assign-devices.trials", result.stdout + result.stderr)
            assert trials is not None
            lowered_nodes.append(int(trials[1]) * count)
            plan = json.loads(report.read_text())
            self.assertLessEqual(plan["memory"]["gpu"]["arena_bytes"], 200 << 10)
        self.assertLessEqual(lowered_nodes[1], 10 * lowered_nodes[0])
        self.assertLessEqual(lowered_nodes[1], 10 * 5000)


if __name__ == "__main__":
    unittest.main()
