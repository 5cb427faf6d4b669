"""Stock ONNX Runtime with the provider, and the checks that hold on every device."""

import contextlib
import functools
import itertools
import os
import re
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
from api.common import CHAIN, Case, X, python, text
from layered import Chain
from models import assert_same, collection, read_tensors
from onnx import numpy_helper
from support import MODELS

import onnxopt.ep

NAME = onnxopt.ep.get_ep_name()
LEVELS = list(ort.GraphOptimizationLevel.__members__.values())
AS_IT_IS = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
SQUARE = np.float32([[2, 1], [1, 3]])


def model(graph, opset=18):
    source = text(graph, opset, ', "com.microsoft" : 1, "local" : 1')
    return binary(source)


def binary(source):
    return onnx.parser.parse_model(source.decode()).SerializeToString()


# Only ONNX Runtime has Inverse. `a` also goes around it, so one partition would make a cycle.
SPLIT = model("""g (float[n,n] x) => (float[n,n] y, float[n,n] a) <float two = {2}> {
  a = Mul(x, two)
  [only] b = com.microsoft.Inverse(a)
  c = MatMul(b, x)
  d = Add(c, a)
  y = Mul(d, two)
}""")
# Enough launches to be worth a captured graph.
LONG = model("""g (float[n,4] x) => (float[n,4] y) <int64 across = {1}> {
  a = CumSum(x, across)  b = Softmax(a)  c = CumSum(b, across)
  d = Softmax(c)  y = CumSum(d, across)
}""")
LOOKUP = model("g (float[4] x, int64[n] at) => (float[n] y) { a = Neg(x) y = Gather(a, at) }")


def library():
    """ONNXOPT_PROVIDER names another, such as the archive's."""
    try:
        return os.environ.get("ONNXOPT_PROVIDER") or onnxopt.ep.get_library_path()
    except onnxopt.UnsupportedError as error:
        raise unittest.SkipTest(str(error)) from None


@functools.cache
def device():
    ort.register_execution_provider_library("onnxopt", library())
    return next(each for each in ort.get_ep_devices() if each.ep_name == NAME)


def session_options(level=AS_IT_IS, whole=True):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
    return options


def on_cpu(source, feed):
    return ort.InferenceSession(source, session_options(whole=False)).run(None, feed)


@contextlib.contextmanager
def captured_log():
    """Yields a function that returns what has been logged."""
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.pread(file.fileno(), 1 << 24, 0).decode()
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def write_tables(path, size, **saving):
    """Table k holds k. Nothing is multiplied, since the simulated GPU would repack the weights."""
    names = [f"t{k}" for k in range(8)]
    lookups = " ".join(f"row_{name} = Gather({name}, at)" for name in names)
    total = ", ".join(f"row_{name}" for name in names)
    tables = onnx.load_from_string(
        model(f"g (int64 at) => (float[?] y) {{ {lookups} y = Sum({total}) }}")
    )
    for k, name in enumerate(names):
        tables.graph.initializer.append(
            numpy_helper.from_array(np.full((size, size), k, "f"), name)
        )
    onnx.save(tables, path, **saving)
    return len(names) * size * size * 4


class ProviderCase(Case):
    OPTIONS = {"device": "sim", "placement": "gpu-first"}

    def setUp(self):
        super().setUp()
        self.device = device()
        self.has_gpu = self.device.device.type == ort.OrtHardwareDeviceType.GPU

    def open(self, source, settings=None, **options):
        settings = settings or session_options()
        given = {name: str(value) for name, value in (self.OPTIONS | options).items()}
        settings.add_provider_for_devices([self.device], given)
        return ort.InferenceSession(source, settings)

    def check(self, source, *feeds, partitions=1, left=(), level=AS_IT_IS, **options):
        """Against ONNX Runtime's own kernels. `left` are the operators that it must keep."""
        settings = session_options(level, whole=not left)
        settings.log_severity_level = 1
        with captured_log() as log:
            session = self.open(source, settings, **options)
            results = [session.run(None, feed) for feed in feeds * 3]
            if partitions is not None:
                self.assertEqual(len(re.findall(r"partition \d+ has", log())), partitions)
            named = re.findall(r"^  (?:the |node '.*?' \()(\w+)", log(), re.MULTILINE)
        self.assertLessEqual(set(left), set(named))
        for result, feed in zip(results, feeds * 3, strict=True):
            for got, wanted in zip(result, on_cpu(source, feed), strict=True):
                if isinstance(wanted, np.ndarray):
                    got, wanted = [got], [wanted]
                assert_same(got, wanted, 1e-5, 1e-6)
        return session

    def on_device(self, array):
        vendor = self.device.memory_info(ort.OrtDeviceMemoryType.DEFAULT).device_vendor_id
        return ort.OrtValue.ortvalue_from_numpy(array, "gpu", 0, vendor)

    def progress(self, run):
        """Calls `run` with options: how many earlier runs were replayed, and slow outputs."""
        options = ort.RunOptions()
        options.log_severity_level = 0
        with captured_log() as log:
            run(options)
            (found,) = re.findall(r"(\d+) were replayed; (\d+) outputs take", log())
        return tuple(map(int, found))


class OnEveryDevice:
    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_every_model_runs_wholly_on_the_provider(self):
        samples = list(collection("models"))
        self.assertTrue(samples)
        for sample in samples:
            for level in LEVELS:
                with self.subTest(sample.name, level=level):
                    options = {"device": self.OPTIONS["device"]}
                    session = ort.InferenceSession(
                        sample.path, session_options(level), [(NAME, options)]
                    )
                    self.assertEqual(session.get_providers()[0], NAME)
                    names = [port.name for port in session.get_inputs()]
                    for folder in sample.data_sets() * 3:
                        feed = dict(zip(names, read_tensors(folder, "input"), strict=True))
                        expected = read_tensors(folder, "output")
                        assert_same(session.run(None, feed), expected, sample.rtol, sample.atol)

    def test_a_model_is_split_around_what_only_onnx_runtime_has(self):
        feeds = {"x": SQUARE}, {"x": np.eye(3, dtype=np.float32)}
        for level in LEVELS:
            self.check(SPLIT, *feeds, partitions=2, left=["Inverse"], level=level)
        with self.assertRaisesRegex(Exception, "fallback to CPU EP has been explicitly disabled"):
            self.open(SPLIT)

    def test_a_loop_is_split_around_it_too(self):
        source = model("""g (int64 n, float[2,2] x, float[2,2] k)
        => (float[2,2] y, float[?,2,2] all) <bool go = {1}> {
          y, all = Loop(n, go, x) <body = b (int64 i, bool c, float[2,2] v)
              => (bool d, float[2,2] w, float[2,2] each) {
            d = Identity(c)
            a = Add(v, k)
            t = com.microsoft.Inverse(a)
            w = Abs(t)
            each = Neg(w)
          }>
        }""")
        feeds = [{"n": np.array(n), "x": SQUARE, "k": SQUARE * 2} for n in (3, 1)]
        self.check(source, *feeds, partitions=2, left=["Loop"])

    def test_runs_are_replayed_and_their_results_last(self):
        session = self.open(LONG)
        feeds = [{"x": X * k} for k in range(10)]
        for got, feed in [(session.run(None, feed), feed) for feed in feeds]:
            assert_same(got, on_cpu(LONG, feed), 1e-5, 1e-6)
        replays, slow = self.progress(lambda options: session.run(None, feeds[0], options))
        self.assertGreaterEqual(replays, 8)
        self.assertEqual(slow, int(self.has_gpu and self.OPTIONS["device"] == "sim"))

    def test_empty_and_large_tensors(self):
        self.check(binary(CHAIN), {"x": X[:0]}, {"x": np.tile(X, (1 << 16, 1))})

    def test_an_output_stays_on_the_device_for_the_next_run(self):
        session = self.open(model("g (float[n] x) => (float[n] y) { y = Add(x, x) }"))
        value = self.on_device(np.float32([1, 2]))
        for _ in range(4):
            binding = session.io_binding()
            binding.bind_ortvalue_input("x", value)
            binding.bind_ortvalue_output("y", self.on_device(np.float32([0, 0])))
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
        self.assertNotEqual(value.device_name(), "cpu")
        self.assert_close(value.numpy(), [16, 32])

    def test_an_output_may_be_bound_to_its_input(self):
        session = self.open(model("g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }"))
        value, binding = self.on_device(SQUARE), session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_ortvalue_output("y", value)
        for _ in range(2):
            session.run_with_iobinding(binding)
        self.assert_close(value.numpy(), np.linalg.matrix_power(SQUARE, 4))

    def test_many_threads(self):
        modes = ort.ExecutionMode.ORT_SEQUENTIAL, ort.ExecutionMode.ORT_PARALLEL
        cases = [(LONG, X, {}), (LONG, X, {"io": "*=cpu"}), (SPLIT, SQUARE, {})]
        for (source, x, options), mode in itertools.product(cases, modes):
            settings = session_options(whole=source is LONG)
            settings.execution_mode = mode
            settings.inter_op_num_threads = 3
            session = self.open(source, settings, **options)
            feeds = [{"x": x * (k + 1)} for k in range(20)]
            expected = [on_cpu(source, feed) for feed in feeds]
            with ThreadPoolExecutor(8) as pool:
                results = pool.map(functools.partial(session.run, None), feeds * 20)
                for got, wanted in zip(results, expected * 20, strict=True):
                    assert_same(got, wanted, 1e-5, 1e-5)

    def test_a_bad_input_is_an_error_and_the_session_stays_on_the_provider(self):
        session = ort.InferenceSession(LOOKUP, session_options(whole=False), [(NAME, self.OPTIONS)])
        for at in [1, 2], [1, 7], [3, 0], [9, 0], [1, 2]:
            feed = {"x": X[0], "at": np.array(at)}
            if max(at) < 4:
                self.assert_close(session.run(None, feed)[0], -X[0][at])
            else:
                with self.assertRaisesRegex(Exception, "onnx-opt: .*Gather.* (outside|range)"):
                    session.run(None, feed)
        self.assertEqual(session.get_providers()[0], NAME)

    def test_weights_are_held_once(self):
        script = """
            import ctypes, sys, numpy as np, onnxruntime as ort
            def resident():
                ctypes.CDLL(None).malloc_trim(0)
                return int(open("/proc/self/statm").read().split()[1]) * 4096
            def load(path):
                options = {"device": sys.argv[5], "placement": "gpu-first"}
                session = ort.InferenceSession(path, providers=[(sys.argv[2], options)])
                assert (session.run(None, {"at": np.array(9)})[0] == 28).all()
                return session
            ort.register_execution_provider_library("onnxopt", sys.argv[1])
            load(sys.argv[3])
            before = resident()
            session = load(sys.argv[4])
            print(resident() - before)
        """
        small, large = self.folder / "small.onnx", self.folder / "large.onnx"
        write_tables(small, 256)
        place = self.OPTIONS["device"]
        for external in (False, True):
            size = write_tables(large, 2048, save_as_external_data=external)
            # The simulated GPU's memory is the process's too.
            expected = int(place == "sim")
            share = int(python(script, library(), NAME, small, large, place)) / size
            self.assertAlmostEqual(share, expected, delta=0.25, msg=f"{external=}")

    def test_streamed_weights_and_two_simulated_gpus(self):
        chain = Chain("y = MatMul(x, a)", (4, 64), [(64, 64)])
        options = {"device": "sim", "gpus": 2, "gpu_memory": "50K"}
        self.check(chain.model.SerializeToString(), {"x0": chain.make(4, 64)}, **options)

    def test_other_devices_and_sides(self):
        for options in {"device": "cpu"}, {"device": "sim", "seed": 5}, {"io": "x=cpu;y=cpu"}:
            with self.subTest(**options):
                self.check(binary(CHAIN), {"x": X}, {"x": X[:0]}, **options)
                self.check(SPLIT, {"x": SQUARE}, partitions=2, left=["Inverse"], **options)
