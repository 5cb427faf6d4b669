"""The fused kernels on the emulated GPUs."""

from fusion_test import PRECISIONS, RunsFamilies
from gpu_support import EMULATED, SHARED_CACHE

# With a seed, equal products take the ways to compute them in turn: five tiles at six splits of the
# depth. The convolution's large input makes the plan set aside the scratch memory that splits need.
EVERY_WAY = ["a[33,1016] B[1016,40] r[33,40]: p = MatMul(a, B) y = Add(p, r)"] * 30
EVERY_WAY += ["x[1,1,2100,1024] W[1,1,1,1]: y = Conv<strides=[1024,1024]>(x, W)"]


class FusionTest(RunsFamilies):
    cache = SHARED_CACHE

    def test_each_card_in_each_precision(self):
        for seed, device in enumerate(EMULATED):
            for precision in PRECISIONS:
                if precision == "tf32" and device != "emu:gfx942":
                    continue
                with self.subTest(device=device, precision=precision):
                    self.check_device(f"--device={device}", precision, f"--seed={seed}")

    def test_every_tile_at_every_split_of_the_depth(self):
        self.families = {"products": EVERY_WAY}
        for device in EMULATED[1:]:
            with self.subTest(device=device):
                self.check_device(f"--device={device}", "float16", "--seed=1")

    def test_with_streamed_weights(self):
        self.streams = True
        self.check_device("--device=emu:gfx942", "float16")
