"""The kernels read streamed weights, and hold no more than the plan counts, on an emulated card."""

from api.common import Case
from api.memories_test import OnDevice, needs
from layered import others, products


class EmulatedTest(OnDevice, Case):
    device = "emu:gfx942"

    def test_the_plan_counts_what_kernels_hold(self):
        for chain in products() + others():
            with self.subTest(chain):
                session = self.open(chain.model)
                (gpu,) = needs(chain.model, placement="gpu-first")
                held = session.stats()["gpu_weight_bytes"]
                self.assertLessEqual(held, gpu["weight_bytes"] + gpu["other_bytes"])
