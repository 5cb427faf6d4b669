"""The folders include each other in one direction, and cmake/layers.py notices when they do not."""

import runpy
import tempfile
import unittest
from pathlib import Path

from support import ROOT

faults = runpy.run_path(str(ROOT / "cmake" / "layers.py"))["faults"]


class LayersTest(unittest.TestCase):
    def faults_of(self, files):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, included in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f'#include "{included}"\n')
        return "\n".join(faults(root))

    def test_the_project_has_none(self):
        self.assertEqual(faults(ROOT), [])

    def test_each_kind_is_found(self):
        for files, message in [
            (
                {"ir/a/a.h": "ir/b/b.h", "ir/b/b.h": "ir/c/c.h", "ir/c/c.h": "ir/a/a.h"},
                "each other",
            ),
            ({"ir/a/x/x.h": "ir/a/y/y.h", "ir/a/y/y.h": "ir/a/x/x.h"}, "each other"),
            ({"ir/a/a.h": "passes/b/b.h", "passes/b/b.h": "vector"}, "is built on it"),
            ({"passes/fusion/f.cc": "ir/a/a.h", "ir/a/a.h": "vector"}, "is not public"),
            ({"include/onnxopt/p.h": "ir/a/a.h", "ir/a/a.h": "vector"}, "is not public"),
            ({"tools/ort_provider/p.cc": "ir/a/a.h", "ir/a/a.h": "vector"}, "is not public"),
            ({f"runtime/{n}.cc": "vector" for n in range(11)}, "11 loose files"),
        ]:
            self.assertIn(message, self.faults_of(files))


if __name__ == "__main__":
    unittest.main()
