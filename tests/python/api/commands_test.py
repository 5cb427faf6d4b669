"""The commands that pip installs, which load extensions in Python."""

import subprocess
import sys
import tomllib

from api.common import CHAIN, Case
from support import PROGRAMS, ROOT, run

RULES = """
    import onnxopt

    @onnxopt.rule(lambda op, x: op.Relu(x))
    def as_max(op, x):
        "Says Relu as Max."
        return op.Max(x, FLOOR)

    FLOOR = 0
"""


class CommandsTest(Case):
    def setUp(self):
        super().setUp()
        self.file("m.onnxtxt", CHAIN)
        self.file("rules.py", RULES)
        scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
        for name, entry in scripts.items():
            module, function = entry.split(":")
            self.file(name, f"#!{sys.executable} -B\nimport {module}\n{module}.{function}()").chmod(
                0o755
            )

    def command(self, line, status=0):
        done = subprocess.run(
            "./" + line,
            shell=True,
            cwd=self.folder,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.assertEqual(done.returncode, status, done.stdout)
        return done.stdout

    def test_they_print_what_the_programs_do(self):
        model = self.folder / "m.onnxtxt"
        self.assertEqual(
            self.command(f"onnx-opt {model} --print -q"),
            run("onnx-opt", model, "--print", "-q").stdout,
        )
        self.assertEqual(
            self.command("onnx-run --wrong", 2), run("onnx-run", "--wrong", status=2).stderr
        )

    def test_an_extension_in_python(self):
        self.assertIn(
            "Max(x", self.command("onnx-opt m.onnxtxt --extension=rules.py --passes=as-max --print")
        )
        self.assertRegex(
            self.command("onnx-opt --extension=rules.py --list-passes"), "as-max +Says Relu as Max"
        )
        compare = "onnx-run m.onnxtxt --extension=rules.py --device=sim --compare=cpu"
        self.assertIn("agree", self.command(compare))
        self.file("rules.py", RULES.replace("FLOOR = 0", "FLOOR = 100"))
        self.command(compare, status=1)

    def test_one_in_cpp(self):
        library = PROGRAMS.parent / "lib" / "libsample_extension.so"
        flags = [f"--extension={library}", "--list-passes"]
        self.assertEqual(
            self.command(f"onnx-opt {' '.join(flags)}"), run("onnx-opt", *flags).stdout
        )

    def test_golden_tests(self):
        test = self.file("a.test", "$ onnx-opt $TEST_DIR/m.onnxtxt -q --passes=as-max --stats\n")
        self.command("onnx-golden --extension=rules.py a.test", status=1)
        self.command("onnx-golden --extension=rules.py --update a.test")
        self.assertIn("1  as-max.as-max", test.read_text())
        self.assertIn("1 passed", self.command("onnx-golden --extension=rules.py a.test"))

    def test_a_fault_in_an_extension_has_its_traceback_and_writes_nothing(self):
        self.file("rules.py", RULES.replace("FLOOR = 0", ""))
        said = self.command(
            "onnx-opt m.onnxtxt --extension=rules.py -o out.onnx --reproducer=r.onnx", 1
        )
        self.assertRegex(said, "(?s)error: .*rule 'as-max' at node 'relu'.*rules.py\", line 7")
        self.assertEqual([path.name for path in self.folder.glob("*.onnx")], ["r.onnx"])
        said = self.command("onnx-opt m.onnxtxt --extension=absent.py", status=1)
        self.assertRegex(said, r"\Aonnx-opt: error: absent.py: cannot open: [\w ]*\n\Z")

    def test_the_programs_say_that_they_load_no_python(self):
        said = run("onnx-opt", "--extension=rules.py", "--list-passes", status=1).stderr
        self.assertIn("needs the commands that pip installs", said)
