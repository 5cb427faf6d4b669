"""The CPU kernels on NaN, infinities, empty operands and rare attributes."""

import itertools
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from batch import ML, Batch, BatchTest, Weight, floats, ints, real, reference, results, whole, words
from onnx import TensorProto, helper, numpy_helper

NAN, INF = np.nan, np.inf
PLANS = [["--device=cpu"], ["--device=sim", "--placement=gpu-first"]]


def parse(opset: int, graph: str) -> onnx.ModelProto:
    header = f'<ir_version: 10, opset_import: ["": {opset}, "{ML}": 3]>'
    return onnx.parser.parse_model(header + graph)


class CpuEdgesTest(BatchTest):
    def check_graph(self, model: onnx.ModelProto, **inputs: Any) -> None:
        for flags in PLANS:
            pairs = zip(results(model, inputs, *flags), reference(model, inputs), strict=True)
            for actual, wanted in pairs:
                np.testing.assert_allclose(actual, wanted, 1e-5, 1e-6, strict=True)

    def test_activations_after_a_convolution_keep_what_is_not_finite(self) -> None:
        batch = Batch(20)
        x = real(1, 16, 20, 20)
        x[0, 3, [2, 9, 16], [4, 9, 15]] = NAN, INF, -INF

        def convolve() -> str:
            return batch.add("Conv", x, Weight(real(16, 16, 3, 3) / 8), pads=[1] * 4)

        for op in "Relu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Gelu Clip".split():
            bounds = [Weight(np.float32(b)) for b in (0, 6)] if op == "Clip" else []
            batch.add(op, convolve(), *bounds)
            batch.add(op, batch.add("Add", convolve(), x), *bounds)
            batch.add("Add", batch.add(op, convolve(), *bounds), x)
        self.check(batch)

    def test_zero_times_infinity_is_nan_in_products(self) -> None:
        batch = Batch(20)
        w = real(16, 16, 3, 3)
        w[2, 1, 0, 0] = INF
        x = real(1, 16, 20, 20)
        batch.add("Conv", x, w, pads=[1] * 4)
        y = batch.add("Conv", x, Weight(real(16, 16, 3, 3) / 8), pads=[1] * 4)
        z = batch.add("Conv", y, Weight(w), Weight(real(16)), pads=[1] * 4)
        batch.add("Relu", batch.add("Add", z, y))
        batch.add("Gemm", np.where(real(40, 40) > 2.5, NAN, real(40, 40)), real(40, 40), alpha=0.0)
        batch.add("Einsum", floats([INF, 1]), floats([1, -2], [3, 4]), equation="ij,jk->i")
        batch.add("Det", floats([0, NAN], [0, 1]))
        self.check(batch, atol=1e-4)

    def test_the_greatest_of_a_nan_and_numbers_is_nan(self) -> None:
        batch = Batch(18)
        x = floats([[[1, NAN], [3, 4]]])
        batch.add("MaxPool", x, kernel_shape=[2, 2])
        batch.add("GlobalMaxPool", x)
        batch.add("ReduceMin", x)
        batch.add("MaxRoiPool", x, floats([0, 0, 0, 1, 1]), pooled_shape=[1, 1])
        batch.add("RoiAlign", x, floats([0, 0, 2, 2]), ints(0), mode="max")
        self.check(batch, expected=[floats([[[NAN]]])] * 5)

    def test_an_absent_bound_of_clip_is_finite(self) -> None:
        for opset in [6, 11, 13]:
            batch = Batch(opset)
            for dtype in [np.float32, np.float16, np.float64][: 3 if opset == 13 else 2]:
                x = floats(INF, -INF, NAN, -1, 2).astype(dtype)
                batch.add("Clip", x)
                if opset == 6:
                    batch.add("Clip", x, min=0.0)
                else:
                    batch.add("Clip", x, None, dtype(1))
            self.check(batch, 0, 0)

    def test_the_length_of_a_range_of_floats(self) -> None:
        batch = Batch(18)
        for start, tenths, dtype in itertools.product([1, 2, 7], range(12), ["f4", "f8"]):
            ends = [np.array(value / 10, dtype) for value in (start, start + tenths, 1)]
            batch.add("Range", *ends)
            batch.add("Range", *map(Weight, ends))
        self.check(batch)

    def test_windows_that_skip_pixels(self) -> None:
        batch = Batch(19)
        sizes = itertools.product(["SAME_UPPER", "SAME_LOWER"], [1, 2], range(2, 9))
        for padding, kernel, stride in sizes:
            window: Any = {"auto_pad": padding, "strides": [stride, 5]}
            x = real(1, 2, 16, 14)
            for op in ["MaxPool", "AveragePool", "LpPool"]:
                batch.add(op, x, kernel_shape=[kernel, 2], **window)
            batch.add("Conv", x, real(3, 2, kernel, 2), **window)
        w = Weight(real(64, 64, 1, 1) / 8)
        x = batch.add("Conv", real(1, 64, 48, 48), w)
        x = batch.add("Relu", batch.add("Conv", x, w, auto_pad="SAME_UPPER", strides=[4, 6]))
        batch.add("Conv", x, w)
        batch.add("Conv", real(1, 2, 9), real(3, 2, 2), pads=[-2, -1])
        batch.add("MaxPool", real(1, 2, 9), kernel_shape=[2], pads=[-1, 1])
        self.check(batch)

    def test_the_last_window_of_an_average(self) -> None:
        for opset in [11, 19]:
            batch = Batch(opset)
            for counts, pads in itertools.product([0, 1], [[0, 0], [1, 1]]):
                window: Any = {"kernel_shape": [3], "strides": [2], "pads": pads, "ceil_mode": 1}
                batch.add("AveragePool", real(1, 2, 8), count_include_pad=counts, **window)
            self.check(batch)

    def test_attention_to_nothing(self) -> None:
        batch = Batch(23)
        q, k, v = real(1, 2, 2, 4), real(1, 2, 3, 4), real(1, 2, 3, 4)
        batch.add("Attention", q, k, v, floats([0, -INF, 1], [-INF] * 3))
        batch.add("Attention", q, k, v, ints([0, 1, 1], [0, 0, 0]).astype(bool))
        batch.add("Attention", q, k, v, ints([0, 1, 1], [1, 0, 0]).astype(bool), is_causal=1)
        batch.add("Attention", *(x.astype("f8") for x in (q, k, v, real(2, 1))))
        spoilt = k.copy()
        spoilt[0, 1, 2, 0] = NAN
        batch.add("Attention", q, spoilt, v, is_causal=1)
        batch.add("Attention", q, spoilt, v, ints([1, 1, 0], [0, 0, 0]).astype(bool))
        self.check(batch)

    def test_normalizations_do_not_cancel(self) -> None:
        batch, expected = Batch(18), []
        for dtype, center, axes in [
            ("f4", 3000, (0, 2, 3)),
            ("f8", 1e9, (1, -1)),
            ("f2", 300, (2,)),
        ]:
            x = (real(2, 3, 4, 5) + np.float64(center)).astype(dtype)
            batch.add("MeanVarianceNormalization", x, axes=axes)
            x = x.astype(np.longdouble)
            x = (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-9)
            expected.append(x.astype(dtype))
        for dtype, value in itertools.product(["f4", "f8"], [12345.678, 3e38]):
            x = np.full((1, 1, 777), value, dtype)
            batch.add("LayerNormalization", x, np.ones(777, dtype))
            batch.add("InstanceNormalization", x, np.ones(1, dtype), np.zeros(1, dtype))
            batch.add("MeanVarianceNormalization", x)
            expected += [np.zeros_like(x)] * 3
        for dtype, size in [("f4", 1e30), ("f8", 1e200)]:
            x = np.array([[[size, -size]]], dtype)
            batch.add("LayerNormalization", x, np.ones(2, dtype))
            batch.add("InstanceNormalization", x, np.ones(1, dtype), np.zeros(1, dtype))
            expected += [np.sign(x)] * 2
        self.check(batch, atol=1e-6, expected=expected)

    def test_a_function_body_computes_halves_in_float(self) -> None:
        batch = Batch(18)
        scores, labels = np.full((70000, 2), -2, np.float16), whole(0, 2, 70000)
        batch.add("NegativeLogLikelihoodLoss", scores, labels, ignore_index=7)
        batch.add("SoftmaxCrossEntropyLoss", scores, labels, ignore_index=7)
        self.check(batch, 0, 0, [np.array(value, np.float16) for value in (2, np.log(2))])

    def test_grids_and_window_functions(self) -> None:
        batch = Batch(20)
        sizes = [(1, 1, 1, 3), (2, 1, 49, 41), (1, 2, 2, 1, 3), (3, 1, 2, 3, 4)]
        for size, corners in itertools.product(sizes, [0, 1]):
            theta = real(size[0], len(size) - 2, len(size) - 1)
            batch.add("AffineGrid", theta, ints(*size), align_corners=corners)
        for op, periodic in itertools.product(["Hann", "Hamming", "Blackman"], [0, 1]):
            batch.add(f"{op}Window", np.int64(9), periodic=periodic, output_datatype=11)
        self.check(batch)

    def test_integers_and_conversions(self) -> None:
        batch = Batch(21)
        batch.add("Pow", floats(-1, -1), ints(2**24 + 1, 2**24 + 2))
        batch.add("Pow", ints(2**31 + 1, -3), np.float32(2))
        batch.add("Shrink", np.int32([-4, -1, 0, 2, 9]), lambd=1.5, bias=0.75)
        batch.add("ReduceMean", np.int32([2**31 - 1, 2**31 - 1, 8]))
        batch.add("ReduceMean", real(2, 0), Weight(ints(1)))
        batch.add("ArgMax", real(0, 0), axis=1)
        batch.add("PRelu", real(3), real(2, 3))
        batch.add("ScatterElements", words("a", "b"), ints(1, 1), words("c", "d"), reduction="add")
        for dtype in ["f4", "f8"]:
            batch.add("Cast", np.array([1e5, 1 / 3, 1e-5, 123456789], dtype), to=TensorProto.STRING)
        small = batch.add("Cast", floats(0.5, 1.4, 2.5, -2.5), to=TensorProto.INT4)
        batch.add("Cast", small, to=TensorProto.FLOAT)
        image = whole(0, 255, 1, 2, 4, 5, dtype=np.uint8)
        batch.add("Resize", image, None, floats(1, 1, 2, 4), mode="linear")
        self.check(batch)

    def test_sizes_that_are_data(self) -> None:
        batch = Batch(19)
        for mode in ["nearest", "linear", "cubic"]:
            how: Any = {"mode": mode, "coordinate_transformation_mode": "align_corners"}
            batch.add("Resize", real(1, 2, 5, 7), None, floats(1, 1, 1.7, 0.6), **how)
        pooled = [real(1, 1, 2, 2), ints([[[1, 8], [15, 13]]]), ints(1, 1, 5, 5)]
        batch.add("MaxUnpool", *pooled, kernel_shape=[2, 2], strides=[2, 2])
        self.check(batch)

    def test_the_oldest_opsets(self) -> None:
        batch = Batch(1)
        batch.add("Reshape", real(2, 3, 4), shape=[0, -1])
        batch.add("MeanVarianceNormalization", real(2, 3, 4, 5), across_channels=1)
        batch.add("MeanVarianceNormalization", real(2, 3, 4, 5), normalize_variance=0)
        self.check(batch)

    def test_an_empty_operand_of_concat_may_have_any_other_sizes(self) -> None:
        model = parse(
            18,
            """g (float[a, b] p, float[c, 3] q) => (float[?, ?] y, int64[2] s, float[?, ?] z) {
              y = Concat<axis = 0>(p, q)
              s = Shape(y)
              both = SequenceConstruct(p, q)
              z = ConcatFromSequence<axis = 0>(both)
            }""",
        )
        for p, q in [((0, 0), 2), ((0, 7), 2), ((4, 5), 0), ((0, 5), 0), ((1, 3), 2)]:
            with self.subTest(p=p, q=q):
                self.check_graph(model, p=real(*p), q=real(q, 3))

    def test_scan_of_opset_8(self) -> None:
        graph = """g (int64[3] n, float[3, 2] z, float[3, 4, 2] x, float[3, 4] w)
                    => (float[3, 2] s, float[3, 4, 2] y) {
          s, y = Scan<num_scan_inputs = 2, directions = [1, 0],
                      body = step (float[2] a, float[2] b, float c) => (float[2] d, float[2] e) {
            e = Mul(a, c)
            d = Add(e, b)
          }>(LENGTHS, z, x, w)
        }"""
        inputs = {"n": ints(4, 1, 3), "z": real(3, 2), "x": real(3, 4, 2), "w": real(3, 4)}
        for lengths in ["n", '""']:
            self.check_graph(parse(8, graph.replace("LENGTHS", lengths)), **inputs)

    def test_the_body_of_sequence_map_reads_outer_values(self) -> None:
        graph = """g (float[3, 2] x, float[2] c) => (float[?, 2] y) <float[2] w = {2, 3}> {
          d = Exp(c)
          rows = SplitToSequence(x)
          mapped = SequenceMap<body = each (float[1, 2] row) => (float[1, 2] out) {
            shifted = Add(row, d)
            out = Mul(shifted, w)
          }>(rows)
          y = ConcatFromSequence<axis = 0>(mapped)
        }"""
        self.check_graph(parse(18, graph), x=real(3, 2), c=real(2))

    def test_patterns_in_the_syntax_of_re2(self) -> None:
        batch = Batch(20)
        texts = words("Ωμέγα", "ÉCOLE", "a\nb", "x+y", "42", "")
        for pattern in r"\p{Greek}+ (?i)école (?s)a.b \Qx+y\E \A\PL*\z (?P<n>[[:digit:]]+)".split():
            batch.add("RegexFullMatch", texts, pattern=pattern)
        self.check(batch)
        batch = Batch(20)
        batch.add("RegexFullMatch", texts, pattern=r"(a)\1")
        with tempfile.TemporaryDirectory() as name:
            self.assertIn("not in RE2's syntax", batch.run(Path(name), status=1).stderr)

    def test_case_follows_the_one_to_one_mappings(self) -> None:
        batch = Batch(20)
        texts = words("Grüße", "ΣΑς", "ǅ𐐀", "ÉTÉ")
        batch.add("StringNormalizer", texts, case_change_action="UPPER", stopwords=["été"])
        batch.add("StringNormalizer", texts, case_change_action="LOWER")
        upper, lower = words("GRÜßE", "ΣΑΣ", "Ǆ𐐀"), words("grüße", "σας", "ǆ𐐨", "été")
        self.check(batch, expected=[upper, lower])
        batch = Batch(20)
        batch.add("StringNormalizer", Weight(words(b"caf\xe9")), case_change_action="UPPER")
        batch.add("Neg", real(1))
        with tempfile.TemporaryDirectory() as name:
            self.assertIn("Invalid UTF-8", batch.run(Path(name), status=1).stderr)

    def test_support_vector_machines(self) -> None:
        batch = Batch(18)
        x = real(30, 3)
        for kernel in ["LINEAR", "POLY", "RBF", "SIGMOID"]:
            common: Any = {"domain": ML, "kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
            for count, one_class in itertools.product([0, 4], [0, 1]):
                fit: Any = {"coefficients": real(count or 3), "rho": real(1), "n_supports": count}
                fit |= {"support_vectors": real(count * 3)} if count else {}
                batch.add("SVMRegressor", x, one_class=one_class, **fit, **common)
            forms = ["linear", "votes", "probabilities"]
            for classes, form, transform in itertools.product([2, 4], forms, ["NONE", "LOGISTIC"]):
                pairs = classes * (classes - 1) // 2
                fit = {"coefficients": real(classes * 3), "rho": real(pairs)}
                if form != "linear":
                    fit["coefficients"] = real((classes - 1) * classes * 2)
                    fit |= {
                        "vectors_per_class": [2] * classes,
                        "support_vectors": real(classes * 6),
                    }
                if form == "probabilities":
                    fit |= {"prob_a": real(pairs), "prob_b": real(pairs)}
                fit |= {"classlabels_strings": list("abcd"[:classes]), "post_transform": transform}
                batch.add("SVMClassifier", x, outputs=2, **fit, **common)
        self.check(batch, atol=1e-4)

    def test_maps_become_tensors(self) -> None:
        numbers, texts = {3: 1.5, 0: -2.0, 9: 4.0}, {2: "7", 1: "-3"}
        sparse = {"map_form": "SPARSE", "max_map": 4}
        cases: list[Any] = [
            ("CastMap", numbers, {}, floats(-2, 1.5, 4)),
            ("CastMap", numbers, {**sparse, "cast_to": "TO_INT64"}, ints(-2, 0, 0, 1)),
            ("CastMap", {0: 1.5}, {"cast_to": "TO_STRING"}, words("1.500000")),
            ("CastMap", texts, sparse, floats(0, -3, 7, 0)),
            ("DictVectorizer", numbers, {"int64_vocabulary": [9, 1, 3]}, floats(4, 0, 1.5)),
            ("DictVectorizer", texts, {"int64_vocabulary": [1, 5]}, words("-3", "")),
            ("DictVectorizer", {"b": 2.5}, {"string_vocabulary": ["a", "b"]}, floats(0, 2.5)),
        ]
        kinds = {int: TensorProto.INT64, float: TensorProto.FLOAT, str: TensorProto.STRING}
        for op, given, attributes, wanted in cases:
            key, value = (kinds[type(part)] for part in next(iter(given.items())))
            kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
            graph = helper.make_graph(
                [helper.make_node(op, ["x"], ["y"], domain=ML, **attributes)],
                "g",
                [helper.make_value_info("x", kind)],
                [helper.make_empty_tensor_value_info("y")],
            )
            opsets = [helper.make_opsetid("", 18), helper.make_opsetid(ML, 3)]
            model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
            dtype = helper.tensor_dtype_to_np_dtype(value)
            items = numpy_helper.from_list([np.array(v, dtype) for v in given.values()])
            keys = [k.encode() if isinstance(k, str) else k for k in given]
            with self.subTest(op, **attributes):
                (actual,) = results(model, {"x": helper.make_map("x", key, keys, items)})
                np.testing.assert_array_equal(actual, wanted[None], strict=True)


if __name__ == "__main__":
    unittest.main()
