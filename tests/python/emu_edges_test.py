"""The hard cases for a GPU, on the emulated ones."""

from faults_test import RunsFaults
from gpu_edges_test import Edges, Runs
from gpu_support import EMULATED, SHARED_CACHE


class FaultsTest(RunsFaults):
    def test_each_card_gives_the_outputs(self):
        for device in EMULATED:
            self.check_runs("gpu", f"--device={device}", "--placement=gpu-first", SHARED_CACHE)


class WavesOf64Test(Edges, Runs):
    device, cache = "emu:gfx942", SHARED_CACHE


class WavesOf32Test(Edges, Runs):
    device, cache = "emu:gfx1100", SHARED_CACHE
