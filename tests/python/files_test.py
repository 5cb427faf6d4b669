"""Reading and writing model files: nothing is lost, and bad files are refused with their cause."""

import resource
import subprocess
import tempfile
import unittest
import zipfile
from pathlib import Path

import numpy as np
import onnx
from models import open_session
from onnx import TensorProto, helper, numpy_helper, parser
from support import PROGRAMS, run

HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>\n'
WEIGHT = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


def weighted_model() -> onnx.ModelProto:
    model = parser.parse_model(
        HEADER + "g (float[1,64] x) => (float[1,64] y) { t = Transpose(w)\n y = MatMul(x, t) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


def exotic_model() -> onnx.ModelProto:
    model = parser.parse_model("""
        <ir_version: 11, opset_import: ["" : 21, "local" : 1, "custom" : 3, "" : 21],
         producer_name: "p", doc_string: "about", metadata_props: ["k" : "v"]>
        g (float[n,-1] x, seq(int64[2]) s, map(string, float[]) m, optional(float[1]) o, float[1] d)
            => (float[a,b] y, float[c,?] y, float[other,3] x, float[1] d)
            <float[1] d = {1.5}, float[9] nobody, float[n,q] h> {
          h = local.F <k = 2.0> (x)
          y, , z = custom.Odd <ints = [1, 2], names = ["a", ""], t = int64[2] {-1, 7}> (h, , s)
        }
        <domain: "local", opset_import: ["" : 21], doc_string: "f">
        F <k, unused: int = 3> (a) => (b) { b = LeakyRelu <alpha: float = @k> (a) }
    """)
    graph = model.graph
    for name, dtype, values in [
        ("text", TensorProto.STRING, [b"\xff\x00", b"", b"c"]),
        ("nibbles", TensorProto.INT4, [-8, 7, 1]),
        ("halves", TensorProto.FLOAT16, [1.0, -2.5, 0.0]),
        ("wide", TensorProto.UINT64, [2**64 - 1, 0, 1]),
        ("doubles", TensorProto.DOUBLE, [1e300, 0, -1]),
    ]:
        graph.initializer.append(helper.make_tensor(name, dtype, [3], values))
    graph.initializer[-1].doc_string = "a weight"
    graph.initializer[-1].metadata_props.add(key="k", value="v")
    values = numpy_helper.from_array(np.float32([1, 2]), "sparse")
    indices = numpy_helper.from_array(np.int64([[0, 1], [2, 2]]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 3]))
    graph.quantization_annotation.add(tensor_name="h")
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].metadata_props.add(key="unit", value="metre")
    graph.output[1].doc_string = "again"
    node = graph.node[1]
    node.name = ""
    node.metadata_props.add(key="source", value="line 3")
    node.device_configurations.add(configuration_id="pair", pipeline_stage=1)
    node.attribute.add(name="zero", type=onnx.AttributeProto.INT, doc_string="")
    node.attribute.append(helper.make_attribute("type", graph.input[1].type))
    model.configuration.add(name="pair", num_devices=2)
    model.opset_import[0].ClearField("domain")
    return model


class FilesTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.input = self.folder / "in.onnx"
        self.output = self.folder / "out.onnx"

    def listing(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def save_external(self, location="weights.bin"):
        onnx.save(weighted_model(), self.input, save_as_external_data=True, location=location)

    def assert_runs(self, path: Path):
        x = np.ones((1, 64), np.float32)
        np.testing.assert_array_equal(open_session(path).run(None, {"x": x})[0], x @ WEIGHT.T)

    def assert_refused(self, contents: bytes | onnx.ModelProto | None, cause: str):
        if contents is not None:
            is_bytes = isinstance(contents, bytes)
            self.input.write_bytes(contents if is_bytes else contents.SerializeToString())
        message = run("onnx-opt", self.input, "-o", self.output, status=1).stderr
        self.assertIn(cause, message)
        self.assertIn(self.input.name, message)
        self.assertFalse(self.output.exists())

    def test_nothing_is_lost(self):
        model = exotic_model()
        onnx.save(model, self.input)
        run("onnx-opt", self.input, "--passes=", "-o", self.output)
        self.assertEqual(onnx.load(self.output), model)
        text = self.folder / "model.textproto"
        run("onnx-opt", self.output, "--passes=", "-o", text)
        run("onnx-opt", text, "--passes=", "-o", self.input)
        self.assertEqual(self.input.read_bytes(), self.output.read_bytes())

    def test_fields_of_a_later_onnx_survive(self):
        unknown = b"\xa2\x06\x03new"  # Field 100.
        model = weighted_model()
        graph = model.graph
        for part in (model, graph, graph.node[0], graph.input[0], graph.initializer[0]):
            part.MergeFromString(unknown)
        onnx.save(model, self.input)
        run("onnx-opt", self.input, "--passes=", "-o", self.output)
        self.assertEqual(self.output.read_bytes().count(unknown), 5)

    def test_a_graph_may_be_the_default_of_an_attribute(self):
        function = """<domain: "local", opset_import: ["" : 21]>
            F <b: graph = t () => (float[1] p) { p = Constant <value = float[1] {3}> () }>
                (c) => (r) {
              r = If(c) <then_branch: graph = @b, else_branch = e () => (float[1] q) {
                q = Constant <value = float[1] {0}> () }>
            }"""
        given = "<b = o () => (float[1] k) { k = Constant <value = float[1] {40}> () }>"
        for first, second, total in [("", "", 6), (given, "", 43), (given, given, 80)]:
            calls = f"u = local.F {first} (c)  v = local.F {second} (c)  y = Add(u, v)"
            text = f"{HEADER}g (bool c) => (float[1] y) {{ {calls} }}\n{function}"
            onnx.save(parser.parse_model(text), self.input)
            run("onnx-opt", self.input, "-o", self.output)
            for path in (self.input, self.output):
                self.assertEqual(open_session(path).run(None, {"c": np.array(True)})[0], total)

    def test_external_data_moves_to_another_folder(self):
        self.save_external()
        output = self.folder / "there" / "out.onnx"
        output.parent.mkdir()
        run("onnx-opt", self.input, "-o", output)
        (self.folder / "weights.bin").unlink()
        self.assertLess(output.stat().st_size, WEIGHT.nbytes)
        self.assert_runs(output)

    def test_saving_in_place_leaves_the_weight_file_alone(self):
        for flags in (["-O0"], []):
            self.save_external("in.onnx.data")
            before = (self.folder / "in.onnx.data").read_bytes()
            run("onnx-opt", self.input, "-o", self.input, *flags)
            self.assertEqual((self.folder / "in.onnx.data").read_bytes(), before)
            self.assert_runs(self.input)
            if flags:
                self.assertEqual(self.listing(), ["in.onnx", "in.onnx.data"])

    def test_the_output_never_replaces_the_weights_of_the_input(self):
        self.save_external("out.onnx.data")
        run("onnx-opt", self.input, "-o", self.output)
        run("onnx-opt", self.input, "-o", self.folder / "out.onnx.data", status=1)
        self.assert_runs(self.input)
        self.assert_runs(self.output)

    def test_links_into_a_download_cache_open(self):
        self.save_external()
        snapshot = self.folder / "snapshot"
        snapshot.mkdir()
        for name, blob in (("in.onnx", "1f2e"), ("weights.bin", "9a8b")):
            (self.folder / name).rename(self.folder / blob)
            (snapshot / name).symlink_to(f"../{blob}")
        run("onnx-opt", snapshot / "in.onnx", "-o", self.output)
        self.assert_runs(self.output)

    def test_a_model_without_its_weight_file_is_planned(self):
        self.save_external()
        (self.folder / "weights.bin").rename(self.folder / "aside")
        result = run("onnx-opt", self.input, "-o", self.output)
        self.assertIn("weights.bin is absent", result.stdout + result.stderr)
        (self.folder / "aside").rename(self.folder / "weights.bin")
        self.assert_runs(self.output)

    def test_a_full_disk_leaves_the_old_output(self):
        self.save_external()
        self.output.write_text("old")
        result = subprocess.run(
            [PROGRAMS / "onnx-opt", self.input, "-o", self.output],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)),
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, 1)
        self.assertIn("free some space", result.stderr)
        self.assertEqual(self.output.read_text(), "old")
        self.assertEqual(self.listing(), ["in.onnx", "out.onnx", "weights.bin"])

    def test_what_is_no_model_is_named(self):
        self.assert_refused(b"", "empty")
        self.assert_refused(weighted_model().SerializeToString()[:5000], "cut off")
        self.assert_refused(b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS")
        self.assert_refused(b"\n<!DOCTYPE html><title>404</title>", "HTML")
        self.assert_refused(b"\x80\x02\x8a\x0a", "PyTorch")
        self.assert_refused(b"Entry not found", "Entry not found")
        with zipfile.ZipFile(self.input, "w") as archive:
            archive.writestr("archive/data.pkl", "")
        self.assert_refused(None, "zip")

    def test_bad_weights_are_refused(self):
        for dims, cause in [
            ([64, 65], "bytes"),
            ([2**62, 8], "overflows"),
            ([-64, 64], "negative"),
        ]:
            model = weighted_model()
            model.graph.initializer[0].dims[:] = dims
            self.assert_refused(model, cause)

    def test_bad_external_data_is_refused(self):
        self.save_external()
        original = onnx.load(self.input, load_external_data=False)
        for key, value, cause in [
            ("location", "../weights.bin", "outside the model's folder"),
            ("location", "a/../../weights.bin", "outside the model's folder"),
            ("location", str(self.folder / "weights.bin"), "outside the model's folder"),
            ("location", ".", "not a regular file"),
            ("offset", "8", "cut off"),
            ("offset", "-1", "not a size"),
            ("length", "12", "bytes"),
        ]:
            model = onnx.ModelProto.FromString(original.SerializeToString())
            next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
            self.assert_refused(model, cause)

    def test_limits(self):
        def calls(depth: int, width: int) -> bytes:
            text = HEADER + "g (float[1] x) => (float[1] y) { y = local.F0(x) }\n"
            for level in range(depth):
                op = f"local.F{level + 1}" if level + 1 < depth else "Neg"
                body = "\n".join(f"v{i + 1} = {op}(v{i})" for i in range(width))
                text += '<domain: "local", opset_import: ["" : 21, "local" : 1]>\n'
                text += f"F{level} (v0) => (v{width}) {{ {body} }}\n"
            return text.encode()

        def branches(depth: int) -> bytes:
            body = "y0 = Neg(x)"
            for level in range(depth):
                then = f"t{level} () => (float[1] y{level}) {{ {body} }}"
                other = f"e{level} () => (float[1] z{level}) {{ z{level} = Abs(x) }}"
                body = f"y{level + 1} = If(c) <then_branch = {then}, else_branch = {other}>"
            return f"{HEADER}g (float[1] x, bool c) => (float[1] y{depth}) {{ {body} }}".encode()

        self.assert_refused(calls(40, 2), "expand to more than")
        self.assert_refused(calls(200, 1), "nested more than 128")
        self.assert_refused(branches(65), "nested more than 64")
        self.assert_refused(branches(1000), "nested more than")
        for contents in (calls(100, 1), branches(64)):
            self.input.write_bytes(contents)
            run("onnx-opt", self.input, "-o", self.output)
            run("onnx-opt", self.output)


if __name__ == "__main__":
    unittest.main()
