"""A model written as text reads back bit for bit, or is refused."""

import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, parser
from support import run

FORMATS = ("onnxtxt", "textproto")
HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1, "a.b" : 1]>\n'
UNDER_A_BYTE = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


def base_model() -> onnx.ModelProto:
    return parser.parse_model(HEADER + "g (float[1] x) => (float[1] y) { y = a.b.Op(x) }")


def reals(dtype: type) -> np.ndarray:
    """Edge values, and random bits at every exponent."""
    info: np.finfo = np.finfo(dtype)
    edges = [0, 1, 1 / 3, 16777216, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan]
    noise = np.frombuffer(np.random.default_rng(0).bytes(1 << 14), dtype)
    subnormals = np.nextafter(info.tiny, dtype(0)) / np.arange(1, 50, dtype=dtype)
    values = np.concatenate([np.array(edges, dtype), noise[~np.isnan(noise)], subnormals])
    return np.concatenate([values, -values])


def contents(model: onnx.ModelProto) -> bytes:
    """The model's bytes, whichever field holds a tensor's numbers and with no empty field."""

    def settle(message):
        if isinstance(message, TensorProto) and message.data_type != TensorProto.STRING:
            message.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(message), message.name))
        for field, value in message.ListFields():
            if field.message_type:
                for item in [value] if hasattr(value, "ListFields") else value:
                    settle(item)
            elif value in ("", b""):
                message.ClearField(field.name)

    copy = onnx.ModelProto.FromString(model.SerializeToString())
    settle(copy)
    return copy.SerializeToString()


class TextOutputTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.input = self.folder / "in.onnx"

    def assert_survives(self, model: onnx.ModelProto, formats=FORMATS, *flags: str):
        self.input.write_bytes(model.SerializeToString())
        for extension in formats:
            text, back = self.folder / f"text.{extension}", self.folder / "back.onnx"
            run("onnx-opt", self.input, "--passes=", "-o", text, *flags)
            run("onnx-opt", text, "--passes=", "-o", text)
            run("onnx-opt", text, "--passes=", "-o", back)
            self.assertEqual(contents(onnx.load(back)), contents(model), extension)

    def assert_refused(self, model: onnx.ModelProto, extension: str, field: str):
        # A file is known by its contents, so this is a save in place.
        path = self.folder / f"refused.{extension}"
        path.write_bytes(model.SerializeToString())
        self.assertIn(field, run("onnx-opt", path, "--passes=", "-o", path, status=1).stderr)
        self.assertEqual(path.read_bytes(), model.SerializeToString())

    def test_every_element_type(self):
        model = base_model()
        every_half = np.arange(1 << 16, dtype="<u2").tobytes()
        for name, code in TensorProto.DataType.items():
            if name in ("UNDEFINED", "STRING"):
                continue
            dtype = helper.tensor_dtype_to_np_dtype(code)
            data = every_half if dtype.itemsize == 2 else bytes(range(256)) + b"\0" * 7 + b"\x80"
            if name in ("FLOAT", "COMPLEX64", "DOUBLE", "COMPLEX128"):
                data = reals(np.float32 if name in ("FLOAT", "COMPLEX64") else np.float64).tobytes()
            if name == "BOOL":
                data = b"\0\1"
            count = len(data) * 8 // UNDER_A_BYTE.get(name, dtype.itemsize * 8)
            model.graph.initializer.add(name=name, data_type=code, dims=[count], raw_data=data)
            model.graph.initializer.add(name="no " + name, data_type=code, dims=[2, 0])
        self.assert_survives(model)
        self.assert_survives(model, FORMATS, "--external-data")

    def test_reals_outside_raw_data(self):
        model = base_model()
        floats = reals(np.float32)
        for dtype, values in [(TensorProto.FLOAT, floats), (TensorProto.DOUBLE, reals(np.float64))]:
            values = values[~np.isnan(values)]
            model.graph.initializer.append(
                helper.make_tensor(f"w{dtype}", dtype, values.shape, values)
            )
        attributes = model.graph.node[0].attribute
        attributes.append(helper.make_attribute("all", floats.tolist()))
        for index, value in enumerate([*floats[:9], *-floats[:9]]):
            attributes.append(helper.make_attribute(f"f{index}", float(value)))
        self.assert_survives(model)

    def test_onnx_itself_reads_the_text(self):
        model = base_model()
        for dtype in (np.float16, np.int8):
            model.graph.initializer.append(
                numpy_helper.from_array(np.array([-3, 0, 100], dtype), dtype.__name__)
            )
        model.graph.initializer.append(numpy_helper.from_array(np.float32([1 / 3, -0.0]), "w"))
        self.assert_survives(model)
        for extension in FORMATS:
            self.assertEqual(
                contents(onnx.load(self.folder / f"text.{extension}")), contents(model)
            )

    def test_names_strings_graphs_and_functions(self):
        model = parser.parse_model(r"""
            <ir_version: 10, opset_import: ["" : 21, "local" : 1, "a.b" : 1], model_version: 7,
             producer_name: "p", producer_version: "1", domain: "d", metadata_props: ["k" : "#("]>
            "main graph" (float["past + 1", ?, -1, seq] "x:0", bool "float", float[] any, "map",
                          seq(map(string, int8[2])) s, optional(float) o, float[1] d = {1.5},
                          sparse_tensor(float[3]) sparse) => ("/y \"1\"\\") <int64[n] unused> {
              ["0"] a, "", b = local.F:two <k = 2.0> ("x:0", "", d)
              = a.b.Op <t = int64 named {-9223372036854775808}, u = string[2] {"", "}"},
                        none: ints = [], kind = seq(float[]), words = ["a", ""]> ()
              "/y \"1\"\\" = If("float") <
                then_branch = t () => (p) <double w = {0.1}> { p = Add(a, w) },
                else_branch = e () => (float[1] q) { q = Neg(b) }>
            }
            <domain: "local", overload: "two", opset_import: ["" : 21], doc_string: "about">
            F <k, unused: float = 0.1> (float[1] i, j, l) => (r, m, n) {
              r = LeakyRelu <alpha: float = @k> (i)  m = Neg(l)  n = Abs(l)
            }""")
        model.doc_string = "\x1b[1m é\r\n" + "mustard " * 50
        odd = bytes(range(1, 256))
        model.graph.node[1].attribute.append(helper.make_attribute("odd", odd))
        model.graph.initializer.add(name="é", data_type=TensorProto.STRING, string_data=[odd])
        self.assert_survives(model)

    def test_what_only_a_textproto_holds(self):
        def changed(edit) -> onnx.ModelProto:
            model = base_model()
            edit(model.graph)
            return model

        def attribute(value):
            return lambda graph: graph.node[0].attribute.append(helper.make_attribute("a", value))

        payload = numpy_helper.from_array(np.uint32([0x7FA00001]).view(np.float32), "w")
        # The same bits as float_data, which is field 4.
        typed = TensorProto.FromString(b"\x08\x01\x10\x01\x22\x04\x01\x00\xc0\x7f\x42\x01w")
        one = numpy_helper.from_array(np.float32([1]), "w")
        sparse = helper.make_sparse_tensor(one, numpy_helper.from_array(np.int64([0])), [2])
        for edit, field in [
            (lambda graph: graph.initializer.append(payload), "initializer[0]('w').raw_data"),
            (lambda graph: graph.initializer.append(typed), "initializer[0]('w').raw_data"),
            (lambda graph: graph.sparse_initializer.append(sparse), "sparse_initializer"),
            (lambda graph: setattr(graph.node[0], "doc_string", "d"), "node[0].doc_string"),
            (lambda graph: graph.node[0].metadata_props.add(key="k"), "metadata_props"),
            (lambda graph: setattr(graph.node[0], "op_type", "Op-2"), "op_type"),
            (lambda graph: setattr(graph.input[0].type, "denotation", "TEXT"), "denotation"),
            (attribute(b"a\0b"), "attribute[0]('a').s"),
            (attribute([one]), "tensors"),
            (attribute(sparse), "attribute[0]('a')"),
            (attribute(helper.make_graph([], "a-b", [], [])), "g('a-b').name"),
        ]:
            with self.subTest(field):
                self.assert_refused(changed(edit), "onnxtxt", field)
                self.assert_survives(changed(edit), ["textproto"])

    def test_what_no_text_holds(self):
        later = base_model()
        later.graph.node[0].MergeFromString(b"\xa2\x06\x03new")  # Field 100.
        payload = base_model()
        payload.graph.node[0].attribute.add(name="a", type=onnx.AttributeProto.FLOAT)
        payload.graph.node[0].attribute[0].MergeFromString(b"\x15\x01\x00\xc0\x7f")  # Its f.
        for extension in FORMATS:
            self.assert_refused(later, extension, "node[0].100, a field of a later ONNX")
            self.assert_refused(payload, extension, "attribute[0]('a').f")


if __name__ == "__main__":
    unittest.main()
