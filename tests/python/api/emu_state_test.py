"""The kernels of a decoder's step, and the amending of its graph, on emulated AMD cards."""

import numpy as np
from api.common import Case
from decoders import STATE, Decoder, converse
from gpu_support import SHARED_CACHE

import onnxopt


class EmulatedTest(Case):
    def test_steps_in_half_precision(self):
        cache = SHARED_CACHE.partition("=")[2]
        for card, decoder in [
            ("gfx942", Decoder("concat", dtype=np.float16, layers=1)),
            ("gfx1100", Decoder("grouped", dtype=np.float16, layers=1, bits=4)),
            ("gfx1201", Decoder("scatter", 24, np.float16, layers=1, room=12)),
        ]:
            with self.subTest(card=card):
                options = {"device": f"emu:{card}", "state": STATE, "cache_dir": cache}
                session = onnxopt.Session(decoder.model, **options)
                converse(decoder, session, (3, *[1] * 7))
                self.assertGreater(session.stats()["replays"], 3)
