"""Saving spares the weights of other models, and lets nobody new read a private one."""

import os
import shutil
import stat
import struct
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from models import open_session
from onnx import numpy_helper, parser
from support import run

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
g (float[1,32] x) => (float[1,32] y) { t = Transpose(w)  y = MatMul(x, t) }"""


def scale_of(path: str) -> float:
    """Which model this is, as ONNX Runtime sees it."""
    return open_session(Path(path)).run(None, {"x": np.ones((1, 32), np.float32)})[0][0, 0]


def mode_of(path: str) -> int:
    return stat.S_IMODE(Path(path).stat().st_mode)


class InFolder(unittest.TestCase):
    def setUp(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.addCleanup(os.chdir, Path.cwd())
        self.addCleanup(os.umask, os.umask(0o022))
        (folder / "work").mkdir()
        os.chdir(folder / "work")

    def save(self, scale: int, output="model.onnx", *flags: str) -> str:
        """Saves a model that multiplies by `scale`, and returns what onnx-opt had to say."""
        model = parser.parse_model(MODEL)
        weight = np.eye(32, dtype=np.float32) * scale
        model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
        onnx.save(model, "../in.onnx")
        flags = flags or ("--passes=",)
        return run("onnx-opt", "../in.onnx", "--external-data", "-q", "-o", output, *flags).stderr

    def listing(self) -> list[str]:
        return sorted(path.name for path in Path().iterdir())


class OwnershipTest(InFolder):
    def test_running_again_replaces_the_models_own_file(self):
        Path("latest.onnx").symlink_to("model.onnx")
        for scale in (2, 3, 4):
            self.assertEqual(self.save(scale), "")
        self.assertEqual(self.listing(), ["latest.onnx", "model.onnx", "model.onnx.data"])
        self.assertEqual(scale_of("model.onnx"), 4)

    def test_a_model_without_weights_does_not_adopt_those_of_another(self):
        self.save(2)
        shutil.move("model.onnx", "../bare.onnx")
        Path("model.onnx.data").unlink()
        self.save(3)
        refusal = run("onnx-opt", "../bare.onnx", "-o", "other.onnx", status=1).stderr
        self.assertIn("would take model.onnx.data", refusal)
        self.assertEqual(self.listing(), ["model.onnx", "model.onnx.data"])

    def test_a_renamed_copied_or_linked_model_keeps_its_weights(self):
        for keep, name in [
            (os.rename, "old.onnx"),
            (shutil.copy, "backup.onnx"),
            (shutil.copy, ".model~"),
            (os.link, "linked.onnx"),
        ]:
            with self.subTest(name):
                self.save(2)
                keep("model.onnx", name)
                for scale in (3, 4):
                    said = self.save(scale)
                    self.assertIn(f"model.onnx.1.data, since {name} refers to", said)
                    self.assertEqual((scale_of(name), scale_of("model.onnx")), (2, scale))
                self.assertEqual(len(self.listing()), 4)
                for path in Path().iterdir():
                    path.unlink()

    def test_a_copy_as_text_or_with_nested_weights_counts(self):
        self.save(2)
        model = onnx.load("model.onnx", load_external_data=False)
        Path("copy").write_text(str(model))
        self.assertIn("copy refers to", self.save(3))
        weight = model.graph.initializer.pop()
        weight.external_data[0].value = "./model.onnx.1.data"
        node = onnx.helper.make_node("Constant", [], ["w"], value=weight)
        branch = onnx.helper.make_graph([node], "branch", [], [])
        body = [onnx.helper.make_node("If", ["c"], [], then_branch=branch)]
        model.functions.append(onnx.helper.make_function("local", "F", ["c"], [], body, []))
        Path("nested").write_bytes(model.SerializeToString())
        self.assertIn("model.onnx.2.data", self.save(4))

    def test_a_file_of_unknown_use_is_kept(self):
        self.save(2)
        Path("model.onnx").rename("../away.onnx")
        before = Path("model.onnx.data").read_bytes()
        run("onnx-opt", "../in.onnx", "-o", "model.onnx")  # It has no weight file.
        self.assertIn("may belong to another model", self.save(3))
        self.assertEqual(Path("model.onnx.data").read_bytes(), before)

    def test_a_model_whose_weights_are_away_gets_no_others(self):
        self.save(2)
        Path("model.onnx").rename("old.onnx")
        Path("model.onnx.data").rename("old.onnx.data")
        self.save(3)
        self.assertFalse(Path("model.onnx.data").exists())

    def test_the_model_behind_a_replaced_link_keeps_its_weights(self):
        self.save(2)
        Path("model.onnx").rename("real.onnx")
        Path("model.onnx").symlink_to("real.onnx")
        self.save(3)
        self.assertEqual((scale_of("real.onnx"), scale_of("model.onnx")), (2, 3))

    def test_saving_in_place_again_adds_no_file(self):
        self.save(2)
        shutil.copy("model.onnx", "backup.onnx")
        for flags in ([], [], ["--streams=2"], ["--emit=plain"]):
            run("onnx-opt", "model.onnx", "-o", "model.onnx", *flags)
            self.assertEqual((scale_of("backup.onnx"), scale_of("model.onnx")), (2, 2))
            self.assertEqual(len(self.listing()), 4)

    def test_a_reproducer_spares_other_weights(self):
        self.save(2, "r.onnx")
        Path("r.onnx").rename("kept.onnx")
        self.save(3)
        failing = ["--target=cuda,rocm", "--reproducer=r.onnx"]
        self.assertIn("r.onnx.1.data", run("onnx-opt", "model.onnx", *failing, status=1).stderr)
        self.assertEqual((scale_of("kept.onnx"), scale_of("r.onnx")), (2, 3))


class PrivacyTest(InFolder):
    def test_new_files_are_as_private_as_the_model(self):
        for mode in (0o600, 0o640, 0o644):
            self.save(2)
            Path("model.onnx").chmod(mode)
            run("onnx-opt", "model.onnx", "-o", "copy.onnx")
            run("onnx-opt", "model.onnx", "--target=cuda,rocm", "--reproducer=r.onnx", status=1)
            run("onnx-opt", "model.onnx", "-o", "model.onnx", "--report=plan.json")
            Path("model.onnx.data").unlink()  # The one file that is not new.
            self.assertIn("model.onnx.1.data", self.listing())
            for name in self.listing():
                self.assertEqual(mode_of(name), mode, name)
                Path(name).unlink()

    def test_private_weights_stay_private(self):
        self.save(2)
        Path("model.onnx.data").chmod(0o600)
        run("onnx-opt", "model.onnx", "-o", "model.onnx")
        self.assertEqual((mode_of("model.onnx"), mode_of("model.onnx.1.data")), (0o644, 0o600))

    def test_saving_over_a_private_file(self):
        Path("model.onnx").touch(0o600)
        self.save(2)
        self.assertEqual(mode_of("model.onnx.data"), 0o600)
        Path("model.onnx.data").chmod(0o644)
        self.save(3)
        self.assertEqual((mode_of("model.onnx"), mode_of("model.onnx.data")), (0o600, 0o600))

    def test_the_group_stays_the_same(self):
        self.save(2)
        others = [4242] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {os.getegid()})
        if not others:
            self.skipTest("this user is in one group")
        os.chown("model.onnx", -1, others[0])
        Path("model.onnx").chmod(0o640)
        run("onnx-opt", "model.onnx", "-o", "model.onnx")
        for name in ("model.onnx", "model.onnx.1.data"):
            self.assertEqual((Path(name).stat().st_gid, mode_of(name)), (others[0], 0o640))

    def test_an_access_list_does_not_become_the_groups(self):
        self.save(2)
        # The owner may write and user 4242 may read. The group may not, though its bits say so.
        entries = [(1, 6, -1), (2, 4, 4242), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
        rules = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
        try:
            os.setxattr("model.onnx", "system.posix_acl_access", rules)
        except OSError:
            self.skipTest("this file system has no access lists")
        run("onnx-opt", "model.onnx", "-o", "model.onnx")
        self.assertEqual(os.getxattr("model.onnx", "system.posix_acl_access"), rules)
        self.assertEqual(mode_of("model.onnx.1.data"), 0o600)


if __name__ == "__main__":
    unittest.main()
