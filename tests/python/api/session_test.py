"""A session behaves as ONNX Runtime's does."""

import concurrent.futures
import os
import pickle
import threading
import unittest

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from api.common import CHAIN, Case, X, python, text
from models import assert_same, collection, read_tensors
from support import MODELS

import onnxopt
from onnxopt import InvalidError

Y = -np.maximum(X, 0) * [1, 2, 3, 4]


def both(source):
    data = onnxopt.load(source).to_bytes()
    return onnxopt.Session(data, device="cpu"), onnxruntime.InferenceSession(data)


def ports(listed):
    return [(port.name, port.type, port.shape) for port in listed]


def identity(kind):
    return text(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}", opset=21)


class LikeOnnxRuntimeTest(Case):
    def test_inputs_outputs_and_metadata(self):
        model = onnxopt.load(
            text("""g (float[n,?,3] x, int64 k, float[3] w) => (float[n,?,?] y, int64[?] s)
            <float[3] w = {1, 2, 3}> { y = Add(x, w) s = Shape(x) }""")
        ).to_proto()
        model.producer_name, model.model_version, model.doc_string = "maker", 7, "words"
        onnx.helper.set_model_props(model, {"names": "cat"})
        ours, theirs = both(model)
        for ask in ("get_inputs", "get_overridable_initializers", "get_outputs"):
            self.assertEqual(ports(getattr(ours, ask)()), ports(getattr(theirs, ask)()), ask)
        for field, value in vars(ours.get_modelmeta()).items():
            self.assertEqual(value, getattr(theirs.get_modelmeta(), field), field)
        feed = {"x": np.ones((1, 2, 3), np.float32), "k": np.array(1), "w": np.zeros(3, np.float32)}
        for names in (None, [], ["s", "y"], ("y", "y")):
            assert_same(ours.run(names, feed), theirs.run(names, feed), 0, 0)
        self.assertEqual(len(ours.run(output_names=["s"], input_feed=feed, run_options=None)), 1)
        lowered = onnxopt.Session(model, device="sim")
        self.assertEqual(lowered.get_modelmeta(), ours.get_modelmeta())

    def test_strings_sequences_optionals_and_maps(self):
        zip_map = text(
            "g (float[n,2] x) => (seq(map(int64, float)) y)"
            "{ y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(x) }",
            domains=', "ai.onnx.ml" : 1',
        )
        vectorizer = text(
            "g (map(string, float) x) => (float[1,2] y)"
            '{ y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }',
            domains=', "ai.onnx.ml" : 1',
        )
        for source, value in [
            (identity("string[n]"), np.array(["é", "", "a\0b"], object)),
            (identity("string[n]"), np.array(["ab", "c"])),
            (identity("float[n]"), [1, 2.5]),
            (identity("seq(float[?,4])"), [X, X[:1]]),
            (identity("optional(float[2,4])"), X),
            (identity("optional(float[2,4])"), None),
            (zip_map, X[:, :2].copy()),
            (vectorizer, {"b": 2.0}),
        ]:
            ours, theirs = both(source)
            self.assertEqual(
                repr(ours.run(None, {"x": value})), repr(theirs.run(None, {"x": value}))
            )
            self.assertEqual(ours.get_inputs()[0].type, theirs.get_inputs()[0].type)
            self.assertEqual(ours.get_outputs()[0].type, theirs.get_outputs()[0].type)

    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_on_the_collection(self):
        for sample in collection("models"):
            theirs = onnxruntime.InferenceSession(sample.path)
            for device in ("cpu", "sim"):
                with self.subTest(f"{sample.name} on {device}"):
                    ours = onnxopt.Session(sample.path, device=device)
                    self.assertEqual(ports(ours.get_inputs()), ports(theirs.get_inputs()))
                    names = [port.name for port in ours.get_inputs()]
                    for data in sample.data_sets():
                        feed = dict(zip(names, read_tensors(data, "input"), strict=True))
                        expected = read_tensors(data, "output")
                        assert_same(ours.run(None, feed), expected, sample.rtol, sample.atol)


class ArrayTest(Case):
    def test_any_layout_gives_the_same(self):
        session = onnxopt.Session(CHAIN, device="cpu")
        frozen = X.copy()
        frozen.flags.writeable = False
        odd = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 4)
        strided = np.repeat(X, 2, axis=1)[:, ::2]
        for x in (
            frozen,
            odd,
            strided,
            np.asfortranarray(X),
            X.astype(">f4"),
            np.ma.array(X),
            X.tolist(),
        ):
            self.assert_close(session.run(None, {"x": x})[0], Y)
        self.assertEqual(session.run(None, {"x": X[:0]})[0].shape, (0, 4))

    def test_each_element_type_comes_back(self):
        exotic = "bfloat16 float8e4m3fn:float8_e4m3fn int4 uint4".split()
        for name in "double:float64 float16 int8 uint16 uint64 bool complex64".split() + exotic:
            onnx_name, numpy_name = name.split(":")[0], name.split(":")[-1]
            x = np.array([0, 1, 3, -2, 5]).astype(getattr(ml_dtypes, numpy_name, numpy_name))
            for shape, given in (("[n]", x), ("", x[2])):
                (y,) = onnxopt.Session(identity(onnx_name + shape), device="cpu").run(
                    None, {"x": given}
                )
                self.assertEqual((y.dtype, y.tolist()), (x.dtype, np.asarray(given).tolist()), name)

    def test_outputs_are_the_callers_own(self):
        source = text(
            "g (float[n,4] x) => (float[n,4] y, float[1] z) <float[1] w = {1}>"
            "{ y = Identity(x) z = Identity(w) }"
        )
        for device in ("cpu", "sim"):
            session = onnxopt.Session(source, device=device)
            x = X.copy()
            first = session.run(None, {"x": x})
            for output in first:
                output += 1
            second = session.run(None, {"x": x})
            del session
            assert_same([x, *second], [X, X, np.ones(1, np.float32)], 0, 0)
            self.assert_close(first[0], X + 1)

    def test_wrong_inputs_are_named(self):
        session = onnxopt.Session(CHAIN, device="cpu")
        for names, feed, cause in [
            (None, {}, "input 'x' is missing"),
            (None, {"x": X, "xx": X}, "no input 'xx'"),
            (
                None,
                {"x": X.astype(np.float64)},
                r"is double\[2,4\], but the model expects float\[n,4\]",
            ),
            (None, {"x": X.T}, "expects"),
            (None, {"x": [[1], [1, 2]]}, "input 'x'"),
            (None, {"x": None}, "input 'x'"),
            (None, {"x": "text"}, "input 'x'"),
            (None, {"x": np.array([object()])}, "input 'x'"),
            (None, {"x": np.zeros(2, "M8[s]")}, "input 'x'"),
            (["z"], {"x": X}, "no output 'z'"),
        ]:
            self.assertRaisesRegex(InvalidError, cause, session.run, names, feed)
        self.assertRaisesRegex(TypeError, "list of names", session.run, "y", {"x": X})
        self.assertRaisesRegex(TypeError, "try 'device'", onnxopt.Session, CHAIN, providers=[])
        self.assert_close(session.run(None, {"x": X})[0], Y)


class ResidentTest(Case):
    """On the simulated GPU, whose arrays go through DLPack as a real one's do."""

    def test_an_output_on_the_gpu_is_the_next_input(self):
        session = onnxopt.Session(CHAIN, device="sim", io={"*": "gpu"}, placement="gpu-first")
        (first,) = session.run(None, {"x": -X})
        self.assertEqual(
            (type(first), first.shape, first.dtype), (onnxopt.GpuArray, (2, 4), np.float32)
        )
        (second,) = session.run(None, {"x": first})
        del session
        self.assert_close(first, -np.maximum(-X, 0) * [1, 2, 3, 4])
        self.assert_close(second.numpy(), 0)

    def test_one_that_the_plan_has_on_the_host_is_downloaded(self):
        session = onnxopt.Session(identity("float[n,4]"), device="sim", io={"y": "gpu"})
        (first,) = session.run(None, {"x": X})
        self.assert_close(session.run(None, {"x": first})[0], X)
        with self.assertRaisesRegex(InvalidError, "another device than the session's, cpu"):
            onnxopt.Session(CHAIN, device="cpu").run(None, {"x": first})


class ProcessTest(Case):
    def test_a_recipe_pickles_with_paths_that_hold_anywhere(self):
        self.file("m.onnxtxt", CHAIN)
        self.file("t.json", '{"format": 1, "name": "t", "extends": "hip-amd"}')
        self.file(
            "r.py",
            "import onnxopt\nsame = onnxopt.rule(lambda op, x: -x, name='n')(lambda op, x: x)",
        )
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder)
        session = onnxopt.Session("m.onnxtxt", device="sim", target="t.json", extensions="r.py")
        os.chdir("/")
        self.assertLess(len(pickle.dumps(session)), 1000)
        for copy in (
            pickle.loads(pickle.dumps(session)),
            pickle.loads(pickle.dumps(session.recipe)).open(),
        ):
            self.assertEqual(copy.device, "sim")
            self.assert_close(copy.run(None, {"x": X})[0], -Y)

    def test_a_recipe_holds_its_model_as_it_was(self):
        model = onnxopt.load(CHAIN)
        recipe = onnxopt.Recipe(model, device="cpu")
        model.graph.outputs = [model.value("a")]
        self.assert_close(pickle.loads(pickle.dumps(recipe)).open().run(None, {"x": X})[0], Y)

    def test_it_takes_the_keywords_of_lower(self):
        keywords = {"device": "sim", "placement": "gpu-first", "pins": {"op:Mul": "cpu"}}
        session = onnxopt.Session(CHAIN, report=self.folder / "r.json", dims={"n": 2}, **keywords)
        self.assertIn("MemcpyToHost", (self.folder / "r.json").read_text())
        self.assert_close(session.run(None, {"x": X})[0], Y)
        self.assertRaises(onnxopt.RefusedError, onnxopt.Session, CHAIN, max_copies=0, **keywords)

    def test_threads_are_inside_one_session_at_once(self):
        meeting = threading.Barrier(2, timeout=60)

        @onnxopt.kernel("Relu")
        def relu(x):
            meeting.wait()
            return np.maximum(x, 0)

        session = onnxopt.Session(CHAIN, device="cpu", extensions=relu)
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            results = pool.map(lambda k: session.run(None, {"x": X * k})[0], range(200))
            self.assert_close(list(results), [Y * k for k in range(200)])

    def test_a_forked_child_runs_after_its_parent_has(self):
        printed = python("""
            import multiprocessing, numpy as np, onnxopt
            from api.common import text
            source = text("g (float[n,n] x) => (float[n,n] y) { y = MatMul(x, x) }")
            session = onnxopt.Session(source, device="cpu", threads=2)
            def corner(_):
                return float(session.run(None, {"x": np.ones((512, 512), np.float32)})[0][0, 0])
            corner(0)
            with multiprocessing.get_context("fork").Pool(2) as pool:
                print(pool.map_async(corner, range(2)).get(100), corner(0))
        """)
        self.assertEqual(printed, "[512.0, 512.0] 512.0\n")

    def test_python_exits_while_daemon_threads_run(self):
        printed = python("""
            import threading, time, numpy as np, onnxopt
            from api.common import CHAIN, ENDLESS, X
            slow = onnxopt.kernel("Relu")(lambda x: time.sleep(0.01) or x)
            def forever(source, feed, **options):
                while True:
                    onnxopt.Session(source, device="cpu", **options).run(None, feed)
            jobs = [(ENDLESS, {"trips": np.array(2**62), "x": X[0, :1]}), (CHAIN, {"x": X})]
            for job, options in zip(jobs + jobs[1:], [{}, {}, {"extensions": slow}]):
                threading.Thread(target=forever, args=job, kwargs=options, daemon=True).start()
            time.sleep(0.5)
            print("done")
        """)
        self.assertEqual(printed, "done\n")
