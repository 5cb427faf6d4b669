"""No fold, expansion, move, fusion or device changes a result. See the package `differential`."""

import re
import unittest

from differential.modes import WITHOUT_GPU, Round
from support import ROOT

# Random, or with no tensor of numbers or text as a result. Other tests have these.
NOT_DRAWN = """Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    Constant If Loop Scan ImageDecoder Optional OptionalGetElement OptionalHasElement
    ConcatFromSequence SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap"""
# ONNX Runtime 1.26 does not know these.
TOO_NEW = "CausalConvWithState LinearAttention"


class DifferentialTest(unittest.TestCase):
    def test_a_round_of_every_operator_at_every_type(self):
        cases = Round(seed=0)
        tally = cases.run(WITHOUT_GPU)
        self.assertEqual(tally.faults, [], "\n" + "\n".join(tally.faults))

        manual = (ROOT / "docs/operators.md").read_text()
        table = set(re.findall(r"^\| ([A-Z]\w+) \| (?:kernel|function|runtime) ", manual, re.M))
        drawn = {node.op_type for case in cases.cases for node in case.draw.nodes}
        self.assertGreater(len(table), 190)
        self.assertEqual(table - drawn - {*NOT_DRAWN.split(), *TOO_NEW.split()}, set())


if __name__ == "__main__":
    unittest.main()
