"""load, lower and simplify give what the commands give."""

import contextlib
import io
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from api.common import CHAIN, Case, X, ops, result, text
from models import collection
from support import MODELS, ROOT, run

import onnxopt
from onnxopt import options

DEMO = ROOT / "examples" / "demo.onnxtxt"


def weighted(elements, fill=1):
    model = onnxopt.load(
        text("g (int64[n] x) => (float[n] y) <float[1] w = {0}> { y = Gather(w, x) }")
    )
    model.value("w").weight = np.full(elements, fill, np.float32)
    return model


class ParityTest(Case):
    def assert_same(self, path, flags, **keywords):
        first, second = (Path(tempfile.mkdtemp(dir=self.folder)) for _ in range(2))
        written, report = first / "a.onnx", first / "a.json"
        printed = run("onnx-opt", path, *flags, "-o", written, f"--report={report}", "--explain")
        lowered = onnxopt.lower(path, **keywords)
        self.assertEqual(lowered.report(), json.loads(report.read_text()))
        self.assertTrue(printed.stdout.startswith(lowered.summary() + "\n" + lowered.explain()))
        lowered.save(second / "a.onnx")
        self.assertEqual((second / "a.onnx").read_bytes(), written.read_bytes())

    def test_keywords_mean_their_flags(self):
        chain = self.file("chain.onnxtxt", CHAIN)
        self.assert_same(DEMO, [])
        self.assert_same(
            DEMO, ["--target=cuda,cpu", "--emit=ort"], target=["cuda", "cpu"], emit="ort"
        )
        self.assert_same(
            DEMO,
            [
                "--placement=gpu-first",
                "--pin=op:Conv=cpu",
                "--io=*=gpu",
                "-O0",
                "--streams=2",
                "--no-reuse",
            ],
            placement="gpu-first",
            pins={"op:Conv": "cpu"},
            io={"*": "gpu"},
            optimize=False,
            streams=2,
            reuse=False,
        )
        self.assert_same(
            DEMO,
            ["--pin=op:Conv=gpu", "--no-reuse", "--gpu-memory=9M"],
            pin="op:Conv=gpu",
            no_reuse=True,
            gpu_memory="9M",
        )
        self.assert_same(
            chain, ["--dim=n=5", "--freeze-dims"], dims={"n": np.int64(5)}, freeze_dims=True
        )
        self.assert_same(chain, ["--shape=x=3x4", "--opset=19"], shapes={"x": (3, 4)}, opset=19)

    def test_each_flag_has_a_keyword(self):
        of_data = "input data output-dir output-format check compare rtol atol benchmark repeat"
        exempt = {"help", "version", "list-passes", "list-targets", "calibrate", "self-test"}
        exempt.update(of_data.split(), ["trace", "profile"])
        for program in ("onnx-opt", "onnx-run"):
            listing = run(program, "--help").stdout.partition("Examples:")[0]
            flags = set(re.findall(r"^\s+(?:-\w,\s+)?--([a-z0-9-]+)", listing, re.MULTILINE))
            self.assertGreater(len(flags), 20)
            for flag in flags - exempt:
                options.canonical({flag.replace("-", "_"): None}, options.SessionOptions)

    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_on_the_collection(self):
        for sample in collection("models"):
            with self.subTest(sample.name):
                dims = [flag.removeprefix("--dim=") for flag in sample.flags]
                self.assert_same(sample.path, sample.flags, dims=dims)

    def test_errors_are_typed_and_have_the_commands_message(self):
        absent, junk = self.folder / "absent.onnx", self.file("junk.onnx", b"PK\x03\x04")
        for kind, path, flags, keywords in [
            (FileNotFoundError, absent, [], {}),
            (ValueError, junk, [], {}),
            (onnxopt.InvalidError, DEMO, ["--target=cdua"], {"target": "cdua"}),
            (onnxopt.Error, DEMO, ["--target=cuda,rocm"], {"target": "cuda,rocm"}),
            (
                onnxopt.RefusedError,
                DEMO,
                ["--placement=gpu-first", "--max-copies=0"],
                {"placement": "gpu-first", "max_copies": 0},
            ),
        ]:
            with self.assertRaises(kind) as caught:
                onnxopt.lower(path, **keywords)
            self.assertIsInstance(pickle.loads(pickle.dumps(caught.exception)), onnxopt.Error)
            said = run("onnx-opt", path, *flags, status=1).stderr
            self.assertIn(f"onnx-opt: error: {caught.exception}\n", said)
        self.assertRaisesRegex(onnxopt.InvalidError, "from 1 to 16", onnxopt.lower, DEMO, streams=0)
        self.assertRaisesRegex(TypeError, "try 'placement'", onnxopt.lower, DEMO, placment="x")
        self.assertRaisesRegex(TypeError, "True or False", onnxopt.lower, DEMO, reuse="no")
        self.assertRaisesRegex(TypeError, "not int", onnxopt.lower, 3)

    def test_it_prints_only_when_asked(self):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            lowered = onnxopt.lower(DEMO)
            self.assertEqual(out.getvalue(), "")
            onnxopt.lower(DEMO, print=True)
        self.assertEqual(out.getvalue(), str(lowered))


class SourceTest(Case):
    def test_each_kind_of_source_gives_the_same(self):
        model = onnxopt.load(CHAIN)
        data = model.to_bytes()
        path = self.file("m.onnx", data)
        expected = onnxopt.lower(data).to_proto()
        onnx.checker.check_model(expected)
        for source in (
            path,
            str(path),
            bytearray(data),
            onnx.load(path),
            model,
            pickle.loads(pickle.dumps(model)),
        ):
            self.assertEqual(onnxopt.lower(source).to_proto(), expected)
        self.assertEqual((model.plan, model.to_bytes()), (None, data))

    def test_a_stored_plan_reports(self):
        lowered = onnxopt.lower(DEMO, target="hip-nvidia", placement="gpu-first")
        stored = onnxopt.load(lowered.to_bytes())
        self.assertEqual(stored.report()["nodes"], lowered.report()["nodes"])

    def test_simplify_gives_plain_onnx(self):
        source = text("g (float[n] x) => (int64[1] y) { a = Identity(x) y = Shape(a) }")
        self.assertEqual(ops(onnxopt.simplify(source)), ["Shape"])
        frozen = onnxopt.simplify(onnxopt.lower(source), dims={"n": 3}, freeze_dims=True)
        self.assertEqual((frozen.plan, frozen.outputs[0].constant.tolist()), (None, [3]))
        onnx.checker.check_model(frozen.to_proto(), full_check=True)

    def test_the_weights_of_bytes_are_not_copied(self):
        data = weighted(1 << 16).to_bytes()
        weight = onnxopt.lower(data).value("w").weight
        self.assertTrue(np.shares_memory(weight, np.frombuffer(data, np.uint8)))

    def test_a_small_file_may_be_overwritten(self):
        path = self.folder / "m.onnx"
        weighted(1 << 16).save(path, external_data=True)
        model, session = onnxopt.load(path), onnxopt.Session(path, device="cpu")
        for file in self.folder.iterdir():
            file.write_bytes(b"")
        self.assertEqual(session.run(None, {"x": np.array([60_000])})[0], [1])
        self.assertEqual(model.value("w").weight.sum(), 1 << 16)

    def test_a_large_file_that_was_overwritten_raises(self):
        path = self.folder / "m.onnx"
        weighted(9 << 20).save(path)
        model, session = onnxopt.load(path), onnxopt.Session(path, device="cpu")
        weighted(9 << 20, fill=2).save(path)  # It replaces the file, which does no harm.
        self.assertEqual(session.run(None, {"x": np.array([-1])})[0], [1])
        model, session = onnxopt.load(path), onnxopt.Session(path, device="cpu")
        weight = model.value("w")
        path.write_bytes(b"")
        for use in (
            model.to_bytes,
            model.copy,
            lambda: weight.weight,
            lambda: session.run(None, {"x": np.array([-1])}),
        ):
            self.assertRaisesRegex(onnxopt.RefusedError, "m.onnx: it was overwritten", use)

    def test_a_report_is_as_private_as_its_model_and_never_replaces_it(self):
        path = self.file("m.json", onnxopt.load(CHAIN).to_bytes())
        path.chmod(0o600)
        lowered = onnxopt.lower(path)
        lowered.save_report(self.folder / "plan.html")
        self.assertEqual((self.folder / "plan.html").stat().st_mode & 0o077, 0)
        self.assertRaises(onnxopt.InvalidError, lowered.save_report, path)
        self.assert_close(result(path), -np.maximum(X, 0) * [1, 2, 3, 4])


class WrittenAfterEditsTest(Case):
    """What is written after an edit, in a pass or outside one, is right in ONNX Runtime."""

    def check(self, graph, edit, x, expected):
        source = onnx.shape_inference.infer_shapes(onnxopt.load(text(graph)).to_proto())
        direct = onnxopt.load(source)
        edit(direct)
        for model in (direct, onnxopt.apply(source, onnxopt.model_pass(name="edit")(edit))):
            onnx.checker.check_model(model.to_proto(), full_check=True)
            session = onnxruntime.InferenceSession(model.to_bytes())
            self.assert_close(session.run(None, {"x": x})[0], expected)

    def test_an_axis_that_becomes_dynamic(self):
        graph = """g (float[1,4] x) => (float[1,4] y) {
            a = Relu(x) s = Shape<end = 1>(a) f = Cast<to = 1>(s) y = Div(a, f) }"""
        self.check(graph, lambda m: m.inputs[0].declare("float32", ["n", 4]), X, X.clip(0) / 2)

    def test_another_element_type(self):
        def edit(model):
            for value in model.inputs + model.outputs:
                value.declare(onnx.TensorProto.DOUBLE, value.shape)

        self.check(
            "g (float[n,4] x) => (float[n,4] y) { a = Abs(x) y = Neg(a) }",
            edit,
            X.astype(float),
            -abs(X),
        )

    def test_a_node_after_an_output(self):
        def edit(model):
            last = onnxopt.Builder(model.graph).Abs(model.outputs[0])
            model.outputs[0].replace_uses(last, but=[last.producer])

        self.check("g (float[n,4] x) => (float[n,4] y) { y = Neg(x) }", edit, X, abs(X))

    def test_a_branch_that_returns_an_outer_value(self):
        def edit(model):
            model.nodes[0].attribute("then_branch").outputs = model.inputs

        graph = """g (float[n,4] x) => (float[n,4] y) <bool c = {1}> { y = If(c) <
            then_branch = a () => (float[n,4] t) { t = Neg(x) },
            else_branch = b () => (float[n,4] e) { e = Sin(x) }> }"""
        self.check(graph, edit, X, X)


class InterruptTest(Case):
    def interrupted(self, script):
        """Sends Ctrl-C once the script says that it has begun, and returns its later output."""
        command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            child.stdout.readline()
            os.kill(child.pid, signal.SIGINT)
            try:
                return child.communicate(timeout=120)[0]
            finally:
                child.kill()

    def test_ctrl_c_stops_a_lowering_before_its_later_passes(self):
        printed = self.interrupted("""
            import signal, threading, onnxopt
            from api.common import text
            signal.signal(signal.SIGINT, signal.default_int_handler)
            body = " ".join(f"v{i + 1} = Sin(v{i})" for i in range(100_000))
            model = onnxopt.load(text(f"g (float[8] v0) => (float[8] v100000) {{ {body} }}"))
            @onnxopt.model_pass
            def begin(model):
                threading.Timer(0.2, print, ["go"], {"flush": True}).start()
            try:
                onnxopt.apply(model, begin, *["simplify"] * 10_000)
            except KeyboardInterrupt:
                print("stopped", len(model.nodes))
        """)
        self.assertEqual(printed, "stopped 100000\n")

    def test_ctrl_c_stops_a_run_and_the_session_goes_on(self):
        for device in ("cpu", "sim"):
            printed = self.interrupted(f"""
                import signal, threading, numpy as np, onnxopt
                from api.common import ENDLESS
                signal.signal(signal.SIGINT, signal.default_int_handler)
                session = onnxopt.Session(ENDLESS, device="{device}", placement="gpu-first")
                x = np.zeros(1, np.float32)
                try:
                    threading.Timer(0.2, print, ["go"], {{"flush": True}}).start()
                    session.run(None, {{"trips": np.array(2**62), "x": x}})
                except KeyboardInterrupt:
                    print("stopped", session.run(None, {{"trips": np.array(2), "x": x}})[0])
            """)
            self.assertEqual(printed, "stopped [0.]\n")
