"""No command changes a file other than those that it was told to write."""

import fnmatch
import itertools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from support import PROGRAMS, ROOT, run

MODEL = """<ir_version: 10, opset_import: ["" : 18]>
g (float[batch,32] x) => (float[batch,32] y, bfloat16[batch,32] z) {
  y = MatMul(x, w)
  z = Cast <to = 16> (y)
}"""


def snapshot(folder: Path) -> dict[str, tuple[int, int, bytes]]:
    """The identity, mode and contents of everything under `folder`."""
    entries = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        contents = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
        entries[str(path.relative_to(folder))] = (status.st_ino, status.st_mode, contents)
    return entries


class PathsTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(self.folder)
        model = parser.parse_model(MODEL)
        model.graph.initializer.append(numpy_helper.from_array(np.eye(32, dtype=np.float32), "w"))
        onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.json")
        x = np.ones((1, 32), np.float32)
        np.save("x.npy", x)
        np.savez("inputs.npz", x=x)
        Path("test_data_set_0").mkdir()
        onnx.save_tensor(numpy_helper.from_array(x), "test_data_set_0/input_0.pb")
        run("onnx-run", "model.onnx", "--data=test_data_set_0", "--output-dir=test_data_set_0")
        Path("boards").mkdir()
        Path("boards/base.json").write_text('{"extends": "cuda"}')
        Path("boards/edge.json").write_text('{"extends": "base.json"}')
        Path("pinned.json").write_text('{"extends": "cuda"}')
        Path("buffers.csv").write_text("id,lower,upper,size\na,0,2,8\n")

    def assert_refused(self, command: str, cause: str):
        before = snapshot(self.folder)
        result = run(*command.split(), status=1)
        self.assertIn(cause, result.stderr, command)
        self.assertEqual(result.stdout, "", "it began its work: " + command)
        self.assertEqual(snapshot(self.folder), before, command)

    def spellings(self, path: str, suffix: str) -> list[str]:
        """Names that end in `suffix` for the file `path`, which need not exist."""
        shutil.rmtree("links", ignore_errors=True)
        Path("links").mkdir()
        Path("links/up").symlink_to("..")
        Path("links/soft" + suffix).symlink_to(Path("..") / path)
        names = ["links/soft" + suffix]
        if Path(path).is_file():
            os.link(path, "links/hard" + suffix)
            names.append("links/hard" + suffix)
        if path.endswith(suffix):
            names += [path, f"./links/../{path}", f"links/up/{path}", str(self.folder / path)]
        return names

    def test_no_output_replaces_an_input(self):
        targets = "--target=boards/edge.json --pin op:MatMul=pinned.json"
        shared = ["model.onnx", "weights.json", "boards/edge.json", "boards/base.json"]
        shared.append("pinned.json")
        checked = [f"test_data_set_0/{name}.pb" for name in ("input_0", "output_0", "output_1")]
        running = f"onnx-run model.onnx {targets}"
        for command, flags, inputs in [
            (f"onnx-opt model.onnx {targets}", ["-o", "--report", "--reproducer"], shared),
            (f"{running} --input x=x.npy", ["--trace", "--calibrate"], [*shared, "x.npy"]),
            (f"{running} --input inputs.npz", ["--trace"], ["inputs.npz"]),
            (f"{running} --data=test_data_set_0 --check", ["--trace"], checked),
            ("pack-buffers buffers.csv", ["-o"], ["buffers.csv"]),
        ]:
            for flag, path in itertools.product(flags, inputs):
                if (flag, path) == ("-o", "model.onnx"):
                    continue
                for name in self.spellings(path, ".json" if flag == "--report" else ""):
                    self.assert_refused(f"{command} {flag} {name}", "this run reads that file")

    def test_no_output_replaces_another(self):
        for command, path, flag in [
            ("onnx-opt model.onnx -o new.json", "new.json", "--report"),
            ("onnx-opt model.onnx -o new.onnx", "new.onnx", "--reproducer"),
            ("onnx-opt model.onnx -o new.onnx", "new.onnx.data", "--reproducer"),
            ("onnx-opt model.onnx -o new.onnx", "new.onnx.data", "--report"),
            ("onnx-opt model.onnx --report=new.json", "new.json", "--report"),
            ("onnx-run model.onnx --output-dir=out/deep", "out/deep/output_1.pb", "--trace"),
            ("onnx-run model.onnx --output-dir=out/deep", "out", "--trace"),
            ("onnx-run --trace=new.json", "new.json", "--calibrate"),
        ]:
            for name in self.spellings(path, ".json" if flag == "--report" else ""):
                self.assert_refused(f"{command} {flag} {name}", "would both go to that file")

    def test_the_output_folder_spares_what_is_read(self):
        Path("link").symlink_to("test_data_set_0")
        command = "onnx-run model.onnx --data=test_data_set_0 --check --output-dir="
        for folder in ["test_data_set_0", "link/", "new/../test_data_set_0", "new/../link"]:
            self.assert_refused(command + folder, "this run reads that file")
        shutil.copy("x.npy", "output_0.npy")
        self.assert_refused("onnx-run model.onnx --input x=output_0.npy --output-dir=.", "reads")

    def test_an_absent_weight_file_keeps_its_name(self):
        Path("weights.json").unlink()
        self.assert_refused("onnx-opt model.onnx --report=weights.json", "data of model.onnx")

    def test_calibrate_is_no_switch(self):
        self.assert_refused("onnx-run --calibrate model.onnx", "ends in .json")

    def test_an_output_that_cannot_be_written_is_found_first(self):
        Path("folder.json").mkdir()
        for command in [
            "onnx-opt model.onnx --report=fine.json -o",
            "onnx-opt model.onnx -o fine.onnx --report",
            "onnx-opt model.onnx --reproducer",
            "onnx-run model.onnx --output-dir=fine --trace",
            "onnx-run --calibrate",
            "pack-buffers buffers.csv -o",
        ]:
            for path in ["absent/a.json", "x.npy/a.json", "folder.json", "a" * 300 + ".json"]:
                self.assert_refused(f"{command} {path}", "cannot write")
        for folder in ["x.npy", "x.npy/below"]:
            self.assert_refused(f"onnx-run model.onnx --output-dir={folder}", "cannot write")

    def test_what_is_harmless_is_allowed(self):
        run("onnx-opt", "model.onnx", "-o", "/dev/null", "--reproducer=/dev/null")
        run("onnx-opt", "model.onnx", "-o", "boards/../model.onnx")
        run("onnx-run", "model.onnx", "--output-dir=new/out/", "--trace=new/out/./trace.json")
        self.assertEqual(len(list(Path("new/out").iterdir())), 3)

    def test_a_model_on_standard_output_comes_alone(self):
        command = [PROGRAMS / "onnx-opt", "model.onnx", "-o", "/dev/stdout"]
        for emit in ("--emit=lowered", "--emit=ort"):
            written = subprocess.check_output([*command, emit])
            self.assertEqual(written, subprocess.check_output([*command, emit, "-q"]))

    def test_outputs_are_written_all_or_none(self):
        Path("output_0.npy").write_text("earlier")
        before = snapshot(self.folder)
        command = ["onnx-run", "model.onnx", "--input", "x=x.npy", "--output-dir=."]
        self.assertIn("NumPy has no type bfloat16", run(*command, status=1).stderr)
        self.assertEqual(snapshot(self.folder), before)

    def test_a_golden_test_is_updated_where_it_is(self):
        Path("a.test").write_text("$ echo new\nold\n")
        Path("boards/link.test").symlink_to("../a.test")
        run("onnx-golden", "--update", "boards", "boards/link.test")
        self.assertEqual(Path("a.test").read_text(), "$ echo new\nnew\n")
        self.assertTrue(Path("boards/link.test").is_symlink())

    def test_the_commands_of_the_manual(self):
        run("onnx-opt", "model.onnx", "-o", "lowered.onnx")
        shutil.copytree(ROOT / "examples", "examples")
        Path("tests/golden").mkdir(parents=True)
        Path("tests/golden/a.test").write_text("$ echo new > file; cat file\nold\n")
        Path("temporary").mkdir()
        # Compiled kernels are the one thing that is kept unasked.
        cache = self.enterContext(tempfile.TemporaryDirectory())
        environment = {**os.environ, "XDG_CACHE_HOME": cache}
        environment["HOME"] = environment["TMPDIR"] = str(self.folder / "temporary")
        pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
        pattern = r"^(?:\$ )?((?:onnx-opt|onnx-run|onnx-golden|pack-buffers) .*)"
        code = "".join(re.findall(r"```\w*\n(.*?)```", pages, re.DOTALL))
        writers = set()
        for line in re.findall(pattern, code, re.MULTILINE):
            typed = line.replace("$TEST_DIR", ".").replace(" ...", "").partition(" | ")[0]
            program, *arguments = shlex.split(typed, comments=True)
            flags = "-o|--report|--reproducer|--trace|--calibrate|--output-dir|--update"
            told = re.findall(rf" (?:{flags})[= ](\S+)", line)
            before = snapshot(self.folder)
            command = [PROGRAMS / program, *arguments]
            result = subprocess.run(command, env=environment, capture_output=True, check=False)
            self.assertIn(result.returncode, (0, 1), line)
            after = snapshot(self.folder)
            for path in {path for path, _ in before.items() ^ after.items()}:
                globs = [name + rest for name in told for rest in ("", ".*data", "/*")]
                self.assertTrue(any(fnmatch.fnmatch(path, g) for g in globs), f"{line}: {path}")
                writers.add(program)
        self.assertEqual(len(writers), 4)


if __name__ == "__main__":
    unittest.main()
