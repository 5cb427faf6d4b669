"""onnx-run as its users call it."""

import contextlib
import json
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from support import ROOT, run

MODEL = """<ir_version: 10, opset_import: ["" : 18]>
g (float[n, 2] x) => (float[n, 2] y) { [first] a = Relu(x)  [wave] b = Sin(a)  [last] y = Neg(b) }
"""
MIXED = ["--device=sim", "--placement=gpu-first", "--pin", "op:Sin=cpu"]


class OnnxRunTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = self.folder / "m.onnxtxt"
        self.model.write_text(MODEL)
        self.x = np.array([[1, -2], [3, 4]], np.float32)
        self.y = -np.sin(np.maximum(self.x, 0))

    def save(self, name, array):
        onnx.save_tensor(numpy_helper.from_array(array), self.folder / name)

    def test_npy_in_gives_npy_out(self):
        np.save(self.folder / "x.npy", np.asfortranarray(self.x))
        out = self.folder / "new" / "out"
        run("onnx-run", self.model, "--input", f"x={self.folder}/x.npy", f"--output-dir={out}")
        np.testing.assert_allclose(np.load(out / "output_0.npy"), self.y, rtol=1e-6)

    def difference(self, *inputs, status=0):
        """Runs a model whose inputs are called "a" and "a=b", and returns what it gives or says."""
        self.model.write_text(
            '<ir_version: 10, opset_import: ["" : 18]>'
            'g (float[2] a, float[2] "a=b") => (float[2] y) { y = Sub(a, "a=b") }'
        )
        flags = [f"--input={text}" for text in inputs]
        with contextlib.chdir(self.folder):
            result = run("onnx-run", self.model, *flags, "--output-dir=out", status=status)
        return result.stderr if status else np.load(self.folder / "out/output_0.npy").tolist()

    def test_an_npz_gives_inputs_by_name(self):
        arrays: dict[str, Any] = {"a=b": np.float32([1, 2]), "a": np.float32([10, 30])}
        np.savez(self.folder / "plain.npz", **arrays)
        np.savez_compressed(self.folder / "a=small.npz", **arrays)
        np.savez(self.folder / "one.npz", np.float32([5, 5]))
        self.assertEqual(self.difference("plain.npz"), [9, 28])
        self.assertEqual(self.difference("a=small.npz"), [9, 28])
        self.assertEqual(self.difference("a=plain.npz", "a=b=a=small.npz"), [9, 28])
        self.assertEqual(self.difference("plain.npz", "a=one.npz"), [4, 3])
        self.assertEqual(self.difference("a=one.npz", "plain.npz"), [9, 28])

    def test_a_bad_npz_is_named(self):
        np.savez(self.folder / "two.npz", p=self.x, q=self.x)
        np.savez(self.folder / "objects.npz", a=np.array([None]))
        np.savez(self.folder / "good.npz", a=np.float32([1, 2]))
        good = (self.folder / "good.npz").read_bytes()
        (self.folder / "cut.npz").write_bytes(good[:-30])
        (self.folder / "flipped.npz").write_bytes(good.replace(b"\x80\x3f", b"\x81\x3f"))
        for text, cause in [
            ("two.npz", "two.npz: the model has no input 'q'"),
            ("a=two.npz", "none of its 2 arrays is called 'a'"),
            ("objects.npz", "array 'a': its element type"),
            ("good.npz", "input 'a=b' is missing"),
            ("cut.npz", "cut off"),
            ("flipped.npz", "array 'a' cannot be unpacked"),
            ("absent.npz", "cannot open"),
        ]:
            self.assertIn(cause, self.difference(text, status=1))

    def test_names_and_files_may_hold_an_equals_sign(self):
        np.save(self.folder / "lr=3.npy", np.float32([3, 3]))
        np.save(self.folder / "v.npy", np.float32([1, 2]))
        self.assertEqual(self.difference("a=lr=3.npy", "a=b=v.npy"), [2, 1])
        self.assertEqual(self.difference("a=v.npy", "a=b=lr=3.npy"), [-2, -1])
        self.assertIn("no input 'c=d'", self.difference("c=d=v.npy", status=1))
        np.save(self.folder / "b=v.npy", np.float32([7, 7]))
        self.assertIn("can mean", self.difference("a=b=v.npy", status=1))
        self.assertEqual(self.difference("a=./b=v.npy", "a=b=./v.npy"), [6, 5])

    def test_check_passes_and_fails(self):
        self.save("input_0.pb", self.x)
        self.save("output_0.pb", self.y)
        command = ["onnx-run", self.model, *MIXED, f"--data={self.folder}", "--check"]
        self.assertIn("all outputs match", run(*command).stdout)
        self.save("output_0.pb", self.y + 0.01)
        self.assertIn("output 'y' differs", run(*command, status=1).stderr)
        run(*command, "--atol=0.1")

    def test_a_wrong_input_is_named(self):
        self.save("input_0.pb", self.x.astype(np.float64))
        error = run("onnx-run", self.model, f"--data={self.folder}", status=1).stderr
        self.assertIn("input 'x' is double[2,2], but the model expects float[n,2]", error)

    def test_seeded_inputs_follow_the_seed_and_the_sizes(self):
        def outputs(seed):
            run(
                "onnx-run",
                self.model,
                "--dim",
                "n=9",
                f"--seed={seed}",
                f"--output-dir={self.folder}",
            )
            return numpy_helper.to_array(onnx.load_tensor(self.folder / "output_0.pb")).tolist()

        self.assertEqual(len(outputs(1)), 9)
        self.assertEqual(outputs(1), outputs(1))
        self.assertNotEqual(outputs(1), outputs(2))

    def test_the_trace_has_every_node_on_its_stream(self):
        run("onnx-run", self.model, *MIXED, f"--trace={self.folder}/t.json")
        events = json.loads((self.folder / "t.json").read_text())["traceEvents"]
        threads = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
        places = {e["args"]["node"]: threads[e["tid"]] for e in events if e["ph"] == "X"}
        self.assertEqual([places[n] for n in ("first", "wave")], ["stream 0", "host"])

    def test_the_profile_lists_so_many_nodes_and_why_one_is_on_the_cpu(self):
        def listed(count):
            return run("onnx-run", self.model, *MIXED, f"--profile={count}").stdout

        self.assertRegex(listed(99), r"[\d.]+ +[\d.]+  node 'wave'.*\n +on the CPU: pinned")
        self.assertEqual(listed(1).count("  node '"), 1)

    def test_compare_names_the_first_node_that_disagrees(self):
        self.assertIn("agree on", run("onnx-run", self.model, *MIXED, "--compare=cpu").stdout)
        self.model.write_text(MODEL.replace("Sin(a)", "RandomUniformLike(a)"))
        error = run("onnx-run", self.model, *MIXED, "--compare=cpu", status=1).stderr
        self.assertIn("first disagree at node 'wave'", error)

    def test_auto_says_which_device_and_gpu_says_why_not(self):
        note = run("onnx-run", self.model).stderr
        if "running on the GPU" in note:
            self.skipTest("this machine has a GPU")
        self.assertIn("running on the CPU", note)
        error = run("onnx-run", self.model, "--device=gpu", status=1).stderr
        self.assertRegex(error, r"no GPU can be used.*\n.*NVIDIA: .+\n.*AMD: .+")

    def test_the_demo_model_is_right_with_its_cpu_node(self):
        demo = ROOT / "examples" / "demo.onnxtxt"
        self.assertIn("agree on", run("onnx-run", demo, *MIXED, "--compare=cpu").stdout)


if __name__ == "__main__":
    unittest.main()
