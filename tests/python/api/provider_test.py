"""The plug-in provider in stock ONNX Runtime, on the simulated GPU."""

import re
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
from api.common import BRANCH, CHAIN, X, python
from api.providing import (
    LEVELS,
    LONG,
    NAME,
    SPLIT,
    SQUARE,
    OnEveryDevice,
    ProviderCase,
    binary,
    captured_log,
    library,
    model,
    on_cpu,
    session_options,
)
from contrib import CASES

import onnxopt.ep

RELEASE = int(ort.__version__.split(".")[1])


class SimTest(OnEveryDevice, ProviderCase):
    pass


class GraphsTest(ProviderCase):
    def test_control_flow_is_inside_the_partition(self):
        feeds = [{"c": np.array(c), "x": X} for c in (True, False)]
        session = self.check(binary(BRANCH), *feeds)
        self.progress(lambda options: session.run(None, feeds[0], options))

    def test_a_value_that_only_nested_graphs_read(self):
        source = model("""g (int64 n, float[2] x, float[2] k) => (float[?] y)
        <bool go = {1}, float[2] w = {1, 2}> {
          start = Mul(x, w)
          y = Loop(n, go, start) <body = b (int64 i, bool c, float[2] v) => (bool d, float[?] u) {
            d = Identity(c)
            odd = Cast<to = 9>(i)
            more = If(odd) <
              then_branch = t () => (float[2] p) <float[2] own = {3, 4}> { p = Mul(k, own) },
              else_branch = e () => (float[2] q) <float[2] own = {5, 6}> { r = Add(w, own)
                                                                           q = Sub(r, k) }>
            u = Concat<axis = 0>(v, more)
          }>
        }""")
        feeds = [{"n": np.array(n), "x": X[0, :2], "k": X[1, :2]} for n in (0, 3)]
        self.check(source, *feeds, partitions=1 if RELEASE >= 27 else None)

    def test_local_functions(self):
        source = model("""g (float[n,4] x) => (float[n,4] y) {
          a = Abs(x)  b = local.Twice(a)  y = Neg(b)
        }
        <domain: "local", opset_import: ["" : 18]> Twice (p) => (q) { q = Add(p, p) }""")
        for level in LEVELS:
            self.check(source, {"x": X}, level=level)

    def test_a_lowered_file_is_planned_again(self):
        self.check(onnxopt.lower(CHAIN, placement="gpu-first").to_bytes(), {"x": X})

    def test_omitted_slots_and_sizes_that_depend_on_data(self):
        source = model("""g (float[n,4] x, float most) => (int64[2,?] at, float[?] u, int64[?] c) {
          low = Clip(x, , most)
          high = Relu(low)
          at = NonZero(high)
          u, , , c = Unique(high)
        }""")
        self.check(source, *[{"x": x, "most": np.array(1, "f")} for x in (X, -abs(X), X[1:])])

    def test_an_output_that_is_an_input_or_a_weight(self):
        source = model("""g (float[4] x, float unread) => (float[4] x, float[4] w, float[4] y,
        float[4] same, float[4] folded) <float[4] w = {1, 2, 3, 4}> {
          y = Mul(x, w)  same = Identity(x)  folded = Neg(w)  dead = Sin(x)
        }""")
        self.check(source, {"x": X[0], "unread": np.array(0, "f")})

    def test_an_initializer_can_be_overridden(self):
        source = model("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }")
        self.check(source, {"x": X[0, :2]}, {"x": X[0, :2], "w": X[1, :2]})

    def test_sequences_and_strings_inside_a_partition(self):
        source = model("""g (float[n,4] x, int64[2] k) => (float[?,4] y, float[2] z) {
          one = SequenceConstruct(x, x)  y = ConcatFromSequence<axis = 0>(one)
          words = Cast<to = 8>(k)  z = Cast<to = 1>(words)
        }""")
        self.check(source, {"x": X, "k": np.array([3, -4])})

    def test_sequences_optionals_and_strings_at_the_edge_are_left(self):
        source = model("""g (seq(float[4]) rows, string[2] words, optional(float[4]) maybe)
        => (seq(float[4]) more, string[2] said, bool absent) <int64 first = {0}> {
          row = SequenceAt(rows, first)  twice = Add(row, row)  more = SequenceInsert(rows, twice)
          k = Cast<to = 7>(words)  m = Neg(k)  said = Cast<to = 8>(m)
          has = OptionalHasElement(maybe)  absent = Not(has)
        }""")
        feed = {"rows": list(X), "words": np.array(["3", "4"], object)}
        left = ["SequenceAt", "SequenceInsert", "Cast", "OptionalHasElement"]
        self.check(source, feed | {"maybe": None}, feed | {"maybe": X[0]}, left=left)

    def test_the_graph_of_a_sequence_map_that_is_left(self):
        source = model("""g (seq(float[4]) rows) => (seq(float[4]) out) {
          out = SequenceMap(rows) <body = b (float[4] row) => (float[4] r) { r = Neg(row) }>
        }""")
        self.check(source, {"rows": list(X)}, partitions=None, left=["Loop"])

    def test_a_stale_size_between_partitions_is_not_believed(self):
        stale = onnx.load_from_string(SPLIT)
        stale.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [1, 1]))
        options = session_options(whole=False)
        options.enable_mem_reuse = False
        y, _ = self.open(stale.SerializeToString(), options).run(None, {"x": SQUARE})
        self.assert_close(y, np.eye(2) + 4 * SQUARE)

    def test_contrib_operators_half_precision_and_packed_weights(self):
        for case in CASES:
            with self.subTest(str(case)):
                source = case.model().SerializeToString()
                case.check(self.open(source).run(None, case.feeds()))


class ProcessTest(ProviderCase):
    def test_a_session_outlives_the_registration(self):
        script = """
            import sys, numpy as np, onnxruntime as ort
            path, name, source = sys.argv[1:]
            x = np.float32([[2, 1], [1, 3]])
            for _ in range(2):
                ort.register_execution_provider_library("onnxopt", path)
                session = ort.InferenceSession(source, providers=[(name, {"device": "sim"})])
                before = session.run(None, {"x": x})
                ort.unregister_execution_provider_library("onnxopt")
                assert name not in [device.ep_name for device in ort.get_ep_devices()]
                assert (session.run(None, {"x": x})[0] == before[0]).all()
                print(session.get_providers()[0])
        """
        printed = python(script, library(), NAME, self.file("split.onnx", SPLIT))
        self.assertEqual(printed.split(), [NAME] * 2)

    def test_a_build_without_it_says_so(self):
        with mock.patch.object(onnxopt.ep, "_LIBRARY", "absent.so"):
            with self.assertRaisesRegex(onnxopt.UnsupportedError, "without ONNX Runtime's headers"):
                onnxopt.ep.get_library_path()


class OptionsTest(ProviderCase):
    def test_a_bad_one_is_an_error_even_where_python_would_fall_back(self):
        for options, message in [
            ({"devise": "sim"}, "unknown option 'devise'.*device"),
            ({"help": "1"}, "unknown option 'help'"),
            ({"device": "tpu"}, "'tpu' is none of"),
            ({"device": "gpu:99"}, "no GPU can be used"),
            ({"streams": "many"}, "--streams: 'many' is not an integer"),
            ({"tf32": "perhaps"}, "tf32: 'perhaps' is none of"),
            ({"dim": "m=3"}, "no input has an axis called 'm'"),
            ({"target": "nowhere"}, "nowhere"),
            ({"state": "x=y"}, "state needs a session"),
            ({"extension": "absent.so"}, "absent.so"),
            ({"user_compute_stream": "first"}, "is not a stream's address"),
        ]:
            with (
                self.subTest(**options),
                self.assertRaisesRegex(Exception, f"onnx-opt: .*{message}"),
            ):
                providers = [(NAME, {"device": "sim"} | options)]
                ort.InferenceSession(binary(CHAIN), session_options(whole=False), providers)

    def test_they_are_the_flags(self):
        for options in {"graph_capture": False}, {"no-graph-capture": 1}:
            session = self.open(LONG, O=0, streams=2, dim="n=2", **options)
            for _ in range(4):
                self.assert_close(session.run(None, {"x": X})[0], on_cpu(LONG, {"x": X})[0])
            last = self.progress(lambda run, session=session: session.run(None, {"x": X}, run))
            self.assertEqual(last[0], 0)
        with self.assertRaisesRegex(Exception, "onnx-opt: .*limit"):
            self.open(binary(CHAIN), max_dim="n=1").run(None, {"x": X})
        settings = session_options()
        settings.log_severity_level = 2
        with captured_log() as log:
            self.open(LONG, settings, pin="op:Sin=cpu;op:Cos=cpu")
            self.assertEqual(re.findall(r"op:(\w+)=cpu matches no node", log()), ["Sin", "Cos"])

    def test_sizes_are_given_for_the_whole_model(self):
        self.check(SPLIT, {"x": SQUARE}, partitions=2, left=["Inverse"], shape="x=2x2", dim="n=2")

    def test_running_on_the_cpu_is_never_quiet(self):
        if self.has_gpu:
            self.skipTest("this machine has a GPU")
        ort.set_default_logger_severity(2)
        self.addCleanup(ort.set_default_logger_severity, 4)
        with captured_log() as log:
            session = ort.InferenceSession(LONG, providers=[NAME])
            self.assertIn("running on the CPU, since no GPU can be used", log())
        self.assert_close(session.run(None, {"x": X})[0], on_cpu(LONG, {"x": X})[0])
