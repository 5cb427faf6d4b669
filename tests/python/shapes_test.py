"""Shape inference against the truth: ONNX's operator cases, and runs of ONNX Runtime."""

import csv
import itertools
import json
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper
from support import MODELS, PROGRAMS

CASES = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
onnxruntime.set_default_logger_severity(4)

# With one of these, a size may be unknown even though every input is.
DATA_DEPENDENT = {
    *("Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "Unique"),
    *("StringNormalizer", "StringSplit", "If", "Loop", "SequenceMap", "OptionalGetElement"),
}

# Bodies over x[a,b] and y[c,d], each run at every combination of small sizes.
PROLOGUE = """
    s = Shape(x)  t = Shape(y)
    zero = Constant<value_ints=[0]>()  one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()  minus = Constant<value_ints=[-1]>()
    a = Gather(s, zero)  b = Gather(s, one)  c = Gather(t, zero)  d = Gather(t, one)
"""
CORNERS = [
    "z = Add(x, y)",
    "z = Expand(x, t)",
    "z = MatMul(x, y)",
    "z = Reshape(x, t)",
    "z = Reshape<allowzero=1>(x, t)",
    "n = Concat<axis=0>(c, minus)  z = Reshape(x, n)",
    "e = Sub(c, one)  n = Concat<axis=0>(e, d)  z = Reshape(x, n)",
    "e = Sub(c, one)  n = Concat<axis=0>(e, two)  z = Reshape(x, n)",
    "f = Flatten<axis=2>(x)  r = Reshape(f, s)  z = Add(r, x)",
    "z = Slice(x, c, d)",
    "e = Sub(c, two)  f = Sub(one, d)  z = Slice(x, e, f)",
    "e = Neg(c)  f = Sub(d, two)  z = Slice(x, e, f, one, minus)",
    "z = Slice(x, minus, c, zero, minus)  w = Slice(x, one, minus, one, two)",
    "z = Tile(x, t)",
    "e = Sub(c, one)  p = Concat<axis=0>(e, zero, d, one)  z = Pad(x, p)",
    "z, w = Split<num_outputs=2>(x)",
    "z = Squeeze(x)",
    "p = Squeeze(a)  q = Squeeze(c)  k = Constant<value_int=-2>()  z = Range(p, q, k)",
    "e = Sub(a, c)  z = Div(e, two)  w = Mod(e, two)  v = Mod<fmod=1>(e, two)  u = Abs(e)",
    "e = Add(d, one)  f = Mul(a, b)  g = Sub(f, c)  z = Div(g, e)  w = Mod(g, e)",
    "e = Equal(s, t)  l = Less(s, t)  o = Or(e, l)  z = Where(o, s, two)  w = Xor(e, l)",
    "e = Sub(a, c)  z = Cast<to=9>(e)  f = Cast<to=1>(e)  g = Div(f, f)  w = Min(a, b, two)",
    "f = Unsqueeze(x, zero)  z = MaxPool<kernel_shape=[3], strides=[2]>(f)",
    """f = Unsqueeze(x, zero)
       z = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(f)""",
    """f = Unsqueeze(x, one)  k = Constant<value=float[1,1,3] {1,2,3}>()
       z = Conv<strides=[2], pads=[1,0]>(f, k)
       w = Conv<strides=[3], auto_pad="SAME_LOWER">(z, k)""",
    "e = Add(x, y)  n = Shape(e)  f = Flatten<axis=0>(e)  r = Reshape(f, n)  z = Add(r, x)",
    "k = Constant<value_floats=[1.5, 0.7]>()  z = Resize(x, , k)",
    """e = Equal(a, one)  z = If(e) <then_branch = p () => (float[] u) { u = Squeeze(x, zero) },
                                     else_branch = q () => (float[] v) { v = Gather(y, zero) }>""",
    """n = Squeeze(c)  yes = Constant<value=bool {1}>()
       z = Loop(n, yes, x) <body = p (int64 i, bool go, float[?,?] u) => (bool on, float[?,?] v) {
         on = Identity(go)  v = Concat<axis=0>(u, x) }>""",
]


def read_tensors(folder: Path, prefix: str, declared: Any) -> dict[str, onnx.TensorProto]:
    """The tensors of a data set by name. Sequences and optionals are left out."""
    return {
        value.name: onnx.load_tensor(path)
        for i, value in enumerate(declared)
        if value.type.HasField("tensor_type") and (path := folder / f"{prefix}_{i}.pb").exists()
    }


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {weight.name for weight in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def session_with_every_value(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """A session that returns each value that a node of the main graph writes."""
    returned = {value.name for value in model.graph.output}
    for node in model.graph.node:
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in node.output if name and name not in returned
        )
    del model.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_mem_reuse = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def is_exact(ranges: Any) -> bool:
    return ranges is not None and all(low == high for low, high, _ in ranges)


class ShapesTest(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model.onnx"
        self.printer = self.enterContext(
            subprocess.Popen(
                [PROGRAMS / "print-shapes"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def infer(self, path: Path, shapes: dict[str, Any]) -> Any:
        assert self.printer.stdin and self.printer.stdout
        sizes = [f"{name}\t{' '.join(map(str, dims))}" for name, dims in shapes.items()]
        print(path, *sizes, sep="\t", file=self.printer.stdin, flush=True)
        facts = json.loads(self.printer.stdout.readline())
        self.assertNotIsInstance(facts.get("error"), str, facts.get("error"))
        return facts

    def check(self, name: str, facts: Any, array: np.ndarray) -> None:
        """Neither fact is wrong, and what is said to follow from sizes is known once they are."""
        for fact in facts:
            where = f"{name}: {fact} against {array.dtype}{array.shape}"
            self.assertEqual(fact["dtype"], helper.np_dtype_to_tensor_dtype(array.dtype), where)
            for ranges, actual in (fact["shape"], array.shape), (fact["elements"], array.flat):
                if ranges is not None:
                    self.assertEqual(len(ranges), len(actual), where)
                    for (low, high, _), value in zip(ranges, actual, strict=True):
                        self.assertTrue(low <= int(value) <= high, where)
        symbolic, bound = facts
        if symbolic["shape"] is not None and not any(data for _, _, data in symbolic["shape"]):
            self.assertTrue(is_exact(bound["shape"]), f"{name}: {facts}")

    def check_run(self, path: Path, session: Any, feeds: dict[str, Any], results: Any) -> None:
        facts = self.infer(path, {name: array.shape for name, array in feeds.items()})
        for output, result in zip(session.get_outputs(), results, strict=True):
            if output.name in facts and isinstance(result, np.ndarray):
                self.check(output.name, facts[output.name], result)

    def test_operator_cases(self) -> None:
        folders = sorted(CASES.iterdir())
        self.assertGreater(len(folders), 1000)
        for folder in folders:
            with self.subTest(folder.name):
                self.check_operator_case(folder)

    def check_operator_case(self, folder: Path) -> None:
        """Once with every axis dynamic, and once with every input a constant."""
        model = onnx.load(folder / "model.onnx")
        graph = model.graph
        inputs = read_tensors(folder / "test_data_set_0", "input", fed_inputs(model))
        outputs = read_tensors(folder / "test_data_set_0", "output", graph.output)
        expected = {name: numpy_helper.to_array(tensor) for name, tensor in outputs.items()}
        for value in graph.input:
            for dim in value.type.tensor_type.shape.dim:
                dim.ClearField("value")
        onnx.save(model, self.scratch)
        facts = self.infer(self.scratch, {name: tensor.dims for name, tensor in inputs.items()})
        for name, array in expected.items():
            self.check(name, facts[name], array)

        for name, tensor in inputs.items():
            graph.input.remove(next(value for value in graph.input if value.name == name))
            tensor.name = name
            graph.initializer.append(tensor)
        onnx.save(model, self.scratch)
        facts = self.infer(self.scratch, {})
        decided = not DATA_DEPENDENT & {node.op_type for node in graph.node} and not graph.input
        for name, array in expected.items():
            self.check(name, facts[name], array)
            self.assertTrue(not decided or is_exact(facts[name][1]["shape"]), facts[name])

    def test_symbolic_facts_hold_at_small_sizes(self) -> None:
        for body in CORNERS:
            with self.subTest(body):
                model = onnx.parser.parse_model(
                    '<ir_version: 10, opset_import: ["": 19]> g (float[A,B] x, float[C,D] y) => '
                    f"(int64[2] s) {{ {PROLOGUE} {body} }}"
                )
                onnx.save(model, self.scratch)
                session = session_with_every_value(model)
                runs = 0
                for a, b, c, d in itertools.product((0, 1, 2, 5), repeat=4):
                    feeds: dict[str, Any] = {
                        "x": np.ones((a, b), np.float32),
                        "y": np.ones((c, d), np.float32),
                    }
                    try:
                        results = session.run(None, feeds)
                    except Exception:  # ONNX Runtime's errors share no other base class.
                        continue
                    runs += 1
                    self.check_run(self.scratch, session, feeds, results)
                self.assertGreater(runs, 4)

    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_every_value_of_real_models(self) -> None:
        assert MODELS
        for path in sorted(
            [*MODELS.glob("models/*/model.onnx"), *MODELS.glob("public/*/model.onnx")]
        ):
            data_sets = sorted(path.parent.glob("test_data_set_*"))
            with self.subTest(path.parent.name):
                self.infer(path, {})
                if not data_sets:
                    continue
                model = onnx.load(path)
                session = session_with_every_value(model)
                for folder in data_sets:
                    inputs = read_tensors(folder, "input", fed_inputs(model))
                    feeds = {name: numpy_helper.to_array(t) for name, t in inputs.items()}
                    self.check_run(path, session, feeds, session.run(None, feeds))

    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_full_size_graphs_are_sized_unless_data_decides(self) -> None:
        assert MODELS
        manifest = (MODELS / "graphs" / "MANIFEST.tsv").read_text().splitlines()
        for row in csv.DictReader(manifest, delimiter="\t"):
            with self.subTest(row["name"]):
                path = MODELS / "graphs" / f"{row['name']}.onnx"
                model = onnx.load(path, load_external_data=False)
                sizes = dict(pair.split("=") for pair in row["dims"].split(","))
                shapes = {
                    value.name: [
                        sizes[dim.dim_param] if dim.dim_param else dim.dim_value
                        for dim in value.type.tensor_type.shape.dim
                    ]
                    for value in fed_inputs(model)
                }
                facts = self.infer(path, shapes)
                after_data: set[str] = set()
                for node in model.graph.node:
                    if node.op_type in DATA_DEPENDENT or after_data & set(node.input):
                        after_data.update(node.output)
                for name in facts.keys() - after_data:
                    self.assertTrue(is_exact(facts[name][1]["shape"]), f"{name}: {facts[name]}")


if __name__ == "__main__":
    unittest.main()
