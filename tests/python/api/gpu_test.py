"""Tensors of PyTorch, CuPy and JAX go in and out of a session without leaving the GPU."""

import concurrent.futures
import os

import numpy as np
from api.common import CHAIN, Case, X, custom, text
from gpu_support import require_gpu

import onnxopt

Y = -np.maximum(X, 0) * [1, 2, 3, 4]
NEGATE = text("g (float[n] x) => (float[n] y) { y = Neg(x) }")
BUSY = 200_000_000  # Cycles, which take about a tenth of a second.


class GpuCase(Case):
    def setUp(self):
        require_gpu()
        super().setUp()


class TorchTest(GpuCase):
    def setUp(self):
        super().setUp()
        import torch

        self.torch = torch

    def test_nothing_passes_through_the_host(self):
        torch = self.torch
        session = onnxopt.Session(CHAIN, device="gpu", dims={"n": 1 << 20})
        x = torch.randn(1 << 20, 4, device="cuda")
        expected = -x.relu() * torch.arange(1, 5, device="cuda")
        session.run(None, {"x": x})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            (y,) = session.run(None, {"x": x})
        events = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
        self.assertTrue(events)
        self.assertEqual([name for name in events if "HtoD" in name or "DtoH" in name], [])
        stats = session.stats()
        self.assertEqual((stats["pinned_arena_bytes"], stats["host_arena_bytes"]), (0, 0))
        self.assertTrue(y.is_cuda and torch.equal(y, expected))

    def test_host_and_gpu_inputs_take_turns(self):
        session = onnxopt.Session(CHAIN, device="gpu")
        x = self.torch.tensor(X, device="cuda", requires_grad=True)
        for _ in range(2):
            self.assert_close(session.run(None, {"x": x})[0].cpu(), Y)
            self.assert_close(session.run(None, {"x": x.T.contiguous().T})[0].cpu(), Y)
            for host in (X, x.cpu(), x.cpu().pin_memory()):
                (y,) = session.run(None, {"x": host})
                self.assertIs(type(y), np.ndarray)
                self.assert_close(y, Y)
        self.assertEqual(session.run(None, {"x": x[:0]})[0].shape, (0, 4))

    def test_other_types_and_a_stored_plan(self):
        torch = self.torch
        for name, dtype in (
            ("bfloat16", torch.bfloat16),
            ("int64", torch.int64),
            ("bool", torch.bool),
        ):
            source = text(f"g ({name}[n] x, int64[1] k) => ({name}[?] y) {{ y = Tile(x, k) }}")
            x = torch.arange(3, device="cuda").to(dtype)
            (y,) = onnxopt.Session(source, device="gpu").run(None, {"x": x, "k": np.array([2])})
            self.assertTrue(torch.equal(y, x.repeat(2)), name)
        stored = onnxopt.lower(CHAIN, target="hip-nvidia" if torch.version.cuda else "hip-amd")
        self.assert_close(onnxopt.Session(stored).run(None, {"x": torch.tensor(X).cuda()})[0], Y)

    def test_a_run_follows_the_callers_stream(self):
        torch = self.torch
        session = onnxopt.Session(NEGATE, device="gpu", placement="gpu-first")
        x = torch.zeros(1 << 16, device="cuda")
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                for k in range(1, 5):
                    torch.cuda._sleep(BUSY)
                    x.fill_(k)
                    self.assertEqual(session.run(None, {"x": x})[0].unique().tolist(), [-k])

    def test_a_dropped_output_is_not_written_while_its_reader_is_queued(self):
        torch = self.torch
        session = onnxopt.Session(NEGATE, device="gpu", placement="gpu-first")
        ones, twos = (torch.full((1 << 16,), k, device="cuda") for k in (1.0, 2.0))
        for x in (ones, twos) * 3:
            session.run(None, {"x": x})[0].clone()
        busy, other = torch.cuda.Stream(), torch.cuda.Stream()
        copy = torch.empty_like(ones)
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            (y,) = session.run(None, {"x": ones})
            torch.cuda._sleep(5 * BUSY)
            copy.copy_(y)
            del y
        with torch.cuda.stream(other):
            later = [session.run(None, {"x": twos}) for _ in range(4)]
        self.assertFalse(busy.query(), "the later runs waited for a stream that is not theirs")
        torch.cuda.synchronize()
        self.assertEqual((copy.unique().tolist(), later[0][0][0].item()), ([-1], -2))

    def test_threads_and_flat_memory(self):
        torch = self.torch
        session = onnxopt.Session(NEGATE, device="gpu", placement="gpu-first")

        def work(k):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.full((1 << 16,), float(k), device="cuda")
                return [session.run(None, {"x": x})[0][-1].item() for _ in range(2500)]

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            self.assertEqual(
                [set(each) for each in pool.map(work, range(4))], [{0}, {-1}, {-2}, {-3}]
            )
        self.assertLessEqual(session.stats()["gpu_dynamic_bytes"], 8 << 20)


class OtherLibrariesTest(GpuCase):
    def test_cupy_with_a_stream_that_it_drops(self):
        import cupy

        session = onnxopt.Session(CHAIN, device="gpu")
        with cupy.cuda.Stream(non_blocking=True) as stream:
            (y,) = session.run(None, {"x": cupy.asfortranarray(cupy.asarray(X))})
            self.assert_close(y.get(), Y)
        del stream, y
        self.assert_close(session.run(None, {"x": cupy.asarray(X)})[0].get(), Y)

    def test_jax(self):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        (y,) = onnxopt.Session(CHAIN, device="gpu").run(None, {"x": jax.numpy.asarray(X) * 1})
        self.assertEqual(y.device.platform, "gpu")
        self.assert_close(y, Y)

    def test_operators_in_python(self):
        cube = onnxopt.kernel("my:Cube", elementwise=True, expression="$0 * $0 * $0")(
            lambda x: 1 / 0
        )
        flip = onnxopt.kernel("my:Flip", elementwise=True)(lambda x: -x)
        source = custom(
            "g (float[n,4] x) => (float[n,4] y) { a = my.Cube(x) b = my.Flip(a) y = Sin(b) }"
        )
        session = onnxopt.Session(
            source, device="gpu", placement="gpu-first", extensions=[cube, flip], io={"y": "gpu"}
        )
        for _ in range(3):
            self.assert_close(session.run(None, {"x": X})[0].numpy(), np.sin(-(X**3)))
