"""The differential test's cases of fused movement, on an emulated GPU."""

import unittest

from differential import views
from differential.draw import TEMPLATES
from differential.modes import Round


class ViewsTest(unittest.TestCase):
    def test_a_round(self):
        own = [each.name for each in TEMPLATES if each.build.__module__ == views.__name__]
        tally = Round(seed=0, only=",".join(f"{name}/*" for name in own)).run(["emu:gfx942"])
        self.assertEqual(tally.faults, [], "\n" + "\n".join(tally.faults))
        self.assertGreaterEqual(tally.compared["emu:gfx942"], 2 * len(own))


if __name__ == "__main__":
    unittest.main()
