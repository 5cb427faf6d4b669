"""ONNX Runtime's own operators and quantised products, on the emulated GPUs."""

from contrib import CASES, Runs
from gpu_support import EMULATED, SHARED_CACHE

CACHE = SHARED_CACHE.partition("=")[2]


class EmulatedTest(Runs):
    def test_every_case_in_waves_of_64(self):
        self.check_cases(device="emu:gfx942", placement="gpu-first", cache_dir=CACHE)

    def test_with_streamed_weights(self):
        self.check_streamed("emu:gfx942", cache_dir=CACHE)

    def test_packed_weights_meet_each_matrix_instruction(self):
        halves = [
            case for case in CASES if case.op == "MatMulNBits" and case.inputs[0].itemsize == 2
        ]
        self.assertTrue(halves)
        for device in EMULATED:
            for seed in range(1, 6):  # Each takes other tiles.
                self.check_cases(
                    halves, device=device, placement="gpu-first", cache_dir=CACHE, seed=seed
                )
