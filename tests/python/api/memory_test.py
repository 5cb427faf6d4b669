"""Memory is flat over many runs and loads, and large arrays are not copied."""

import ctypes
import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from api.common import CHAIN, Case, X, custom, python, text
from decoders import STATE, Decoder

import onnxopt


class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]


def held():
    """The bytes that malloc has handed out, Python's objects, and the open files and mappings."""
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4,096 names of attributes.
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    heap = mallinfo()
    with open("/proc/self/maps") as maps:
        handles = len(os.listdir("/proc/self/fd")) + len(maps.readlines())
    return np.array([heap.used + heap.mapped, sys.getallocatedblocks(), handles])


@onnxopt.kernel("my:Same", elementwise=True)
def same(x):
    return x


@onnxopt.operator("my:Double")
def double(op, x):
    return x + x


class FlatTest(Case):
    def assert_flat(self, work, count):
        for _ in range(count // 10):
            work()
        before = held()
        for _ in range(count):
            work()
        grown, objects, handles = held() - before
        # One leak for each call would be at least 32 bytes, or one object.
        self.assertLess(grown, 16 * count + 16_000)
        self.assertLess(objects, count // 4)
        self.assertLess(handles, 10)

    def test_over_10000_requests_of_changing_sizes_from_four_threads(self):
        decoder = Decoder("recurrent", layers=1)
        for device in ("cpu", "sim"):
            session = onnxopt.Session(CHAIN, device=device, placement="gpu-first", threads=1)
            talker = onnxopt.Session(decoder.model, device=device, state=STATE, threads=1)
            barrier = threading.Barrier(4)

            def serve(seed, session=session, talker=talker, barrier=barrier):
                barrier.wait()
                state = talker.create_state()
                for feed in decoder.conversation([1 + seed % 7, 1], seed=seed):
                    state.run(None, feed)
                for size in np.random.default_rng(seed).integers(0, 400, 48):
                    session.run(None, {"x": np.ones((size, 4), np.float32)})

            with ThreadPoolExecutor(4) as threads:
                readings = []
                for first in range(0, 220, 20):
                    list(threads.map(serve, range(first, first + 20)))
                    readings.append(held())
            # A leak shows in every 1,000. What each run in flight keeps is made as chance has it.
            grown, objects, _ = np.diff(readings, axis=0).min(axis=0)
            self.assertLess(grown, 16_000)
            self.assertLess(objects, 100)

    def test_over_10000_runs(self):
        source = custom("g (float[n,4] x) => (float[n,4] y) { a = my.Same(x) y = my.Double(a) }")
        for model, options in [
            (CHAIN, {"device": "cpu"}),
            (CHAIN, {"device": "sim", "placement": "gpu-first", "io": {"*": "gpu"}}),
            (source, {"device": "cpu", "extensions": [same, double]}),
        ]:
            session = onnxopt.Session(model, **options)

            def work(session=session):
                (y,) = session.run(None, {"x": X.copy()})
                session.run(["y"], {"x": y})
                self.assertRaises(onnxopt.InvalidError, session.run, None, {"x": [1]})

            with self.subTest(options):
                self.assert_flat(work, 10_000)

    def test_over_200_loads(self):
        source = custom("g (float[n,4] x) => (float[n,4] y) { a = my.Double(x) y = Relu(a) }")
        path = self.file("m.onnxtxt", source)
        extension = self.file("e.py", "import onnxopt\nt = onnxopt.Target('t', extends='hip-amd')")

        def work():
            rule = onnxopt.rule(lambda op, x: op.Relu(x), name="r")(lambda op, x: op.Abs(x))
            model = onnxopt.load(path, extensions=[double, extension])
            self.assertEqual(model.value("a").type, "float[n,4]")
            lowered = onnxopt.lower(model, extensions=rule, placement="gpu-first")
            lowered.report()
            for device in ("cpu", "sim"):
                onnxopt.Session(lowered.to_bytes(), device=device).run(None, {"x": X})
            broken = onnxopt.rule(lambda op, x: op.Relu(x), name="r")(lambda op, x: 1 / 0)
            self.assertRaises(ZeroDivisionError, onnxopt.apply, model, broken)

        self.assert_flat(work, 200)


class NoCopyTest(Case):
    def growth(self, prepare, work):
        """By how many MiB the peak of resident memory grows during `work`."""
        return float(
            python(f"""
            import re, numpy as np, onnxopt
            from api.common import text
            def peak():
                return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
            {prepare}
            before = peak()
            {work}
            print((peak() - before) / 1024)
        """)
        )

    def test_of_an_input_or_an_output(self):
        source = text("g (float[n] x) => (float[n] y) { y = Relu(x) }")
        prepare = f"s = onnxopt.Session({source}, device='cpu'); x = np.ones(50 << 20, np.float32)"
        self.assertLess(self.growth(prepare, "s.run(None, {'x': x})"), 200 * 1.3)

    def test_of_the_weights_of_a_file(self):
        model = onnxopt.load(
            text("g (int64[n] x) => (float[n] y) <float[1] w = {0}> { y = Gather(w, x) }")
        )
        model.value("w").weight = np.ones(50 << 20, np.float32)
        model.save(path := self.folder / "m.onnx")
        work = f"onnxopt.lower(onnxopt.load({str(path)!r})).save({str(path)!r} + '.out')"
        self.assertLess(self.growth("", work), 200 * 0.3)
