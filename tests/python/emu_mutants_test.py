"""The emulated GPU fails on kernels with a fault.

Kernels are text inside the plug-in, so a copy of it can be edited.
"""

import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from emu_fusion_test import EVERY_WAY
from fusion_test import build
from gpu_support import SHARED_CACHE
from onnx import TensorProto
from support import PROGRAMS

PLUGIN = "libonnxopt_hip_emu.so"
# The first has two rounds of the depth, and the third several tiles of keys.
PRODUCT = "a[20,520] B[520,24]: y = MatMul(a, B)"
FEW_ROWS = "a[2,520] B[520,24]: y = MatMul(a, B)"
GATHERED = "a[20,21] b[21,24]: y = MatMul(a, b)"
ATTENTION = "q[1,1,5,32] k[1,1,150,32] v[1,1,150,32]: y = Attention(q, k, v)"
SOFTMAX = "x[2,3001]: y = Softmax(x)"
RACE = "with no barrier between|no thread has written before a barrier"
WRONG = "first disagree"


class MutantsTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for part in ("bin", "lib"):
            (self.folder / part).mkdir()
        self.libraries = PROGRAMS.parent / "lib"
        for library in self.libraries.glob("*.so"):
            if library.name != PLUGIN:
                (self.folder / "lib" / library.name).symlink_to(library)
        shutil.copy(PROGRAMS / "onnx-run", self.folder / "bin")

    def check(self, case, old, new, error, card="gfx942", seed=0):
        """The case passes as it is, and fails once the text `old` has become `new`."""
        plugin = (self.libraries / PLUGIN).read_bytes()
        self.assertEqual(plugin.count(old.encode()), 1, old)
        self.assertLessEqual(len(new), len(old))
        model, feeds = build([case] if isinstance(case, str) else case, TensorProto.FLOAT16)
        onnx.save(model, self.folder / "model.onnx")
        np.savez(self.folder / "inputs.npz", **feeds)
        command = [
            "bin/onnx-run",
            "model.onnx",
            "--input=inputs.npz",
            f"--device=emu:{card}",
            f"--seed={seed}",
        ]
        command += ["--placement=gpu-first", "--compare=cpu", "--rtol=1e-2", "--atol=1e-2"]
        for text, cache in [(old, SHARED_CACHE), (new.ljust(len(old)), "--cache-dir=cache")]:
            (self.folder / "lib" / PLUGIN).write_bytes(plugin.replace(old.encode(), text.encode()))
            result = subprocess.run(
                [*command, cache], cwd=self.folder, capture_output=True, text=True, check=False
            )
            self.assertEqual(result.returncode, text != old, result.stderr)
        self.assertRegex(result.stderr, error)

    def test_a_dropped_barrier_before_a_tile_is_overwritten(self):
        self.check(PRODUCT, "if (first > 0 && !kAlternates) __syncthreads();", "", RACE)
        self.check(ATTENTION, "if (tile > first_tile) __syncthreads();", "", RACE, "gfx1100")

    def test_a_dropped_barrier_of_a_wave(self):
        old = "SyncLanes();\n        Multiply(p, turn, unit, sums);"
        self.check(FEW_ROWS, old, old.replace("SyncLanes();", ""), RACE)

    def test_a_dropped_barrier_before_a_read(self):
        old = "__syncthreads();\n  const int first = int(threadIdx.x) / team"
        self.check(SOFTMAX, old, old.replace("__syncthreads();", ""), RACE)

    def test_a_swapped_lane_layout(self):
        old = "struct Wmma12 : Fragments<T, 2, 8>"
        self.check(GATHERED, old, old.replace("8", "1"), WRONG, "gfx1201")
        old = "AsVector<Element>(right), AsVector<Element>(left)"
        self.check(GATHERED, old, "AsVector<Element>(left), AsVector<Element>(right)", WRONG)
        old = "left.at[0][w] = Matrix::Group() == 0 ? own : other;"
        self.check(ATTENTION, old, "left.at[0][w] = own;", "different operands", "gfx1100")

    def test_a_shuffle_that_assumes_the_other_width(self):
        old = "constexpr int kLanes = ONNXOPT_LANES;"
        self.check(SOFTMAX, old, "constexpr int kLanes = 64;", "another wave", "gfx1100")

    def test_an_index_that_is_off_by_one(self):
        old = "i < end_; i += team_"
        stray = "Softmax.*reads 4 bytes outside the node's tensors"
        self.check(SOFTMAX, old, "i<=end_; i += team_", stray)
        old = "i < team / kLanes; ++i"
        self.check(SOFTMAX, old, "i<=team / kLanes; ++i", "no thread has written")
        old = "__shared__ T partial[1024 / kLanes];"
        self.check(SOFTMAX, old, "__shared__ T partial[3];", "indexes an array at 3")
        old = "chunk_ < end_ && ("
        self.check(PRODUCT, old, "chunk_<=end_  && (", "past the end|outside")

    def test_a_seed_reaches_the_splits_and_the_largest_tile(self):
        old = "if (split < int(gridDim.z)) parts[split]"
        self.check(EVERY_WAY, old, "if (split<int(gridDim.z)%8) parts[split]", WRONG, seed=1)
        old = "(kAlternates ? first / kSteps & 1 : 0)"
        self.check(EVERY_WAY, old, "0", RACE, seed=1)

    def test_a_tile_past_the_shared_memory_of_its_launch(self):
        old = "U8* const round = DynamicShared<U8>() + "
        self.check(
            PRODUCT, old, "auto round = DynamicShared<U8>() + 16 +", "past the shared memory"
        )
