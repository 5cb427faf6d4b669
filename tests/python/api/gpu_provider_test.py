"""The plug-in provider on a real GPU, with PyTorch's tensors and streams."""

import numpy as np
import onnxruntime as ort
from api.common import X
from api.providing import (
    LONG,
    NAME,
    SPLIT,
    SQUARE,
    OnEveryDevice,
    ProviderCase,
    model,
    on_cpu,
    session_options,
)
from gpu_support import require_gpu

NEGATE = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
BUSY = 200_000_000  # Cycles, which take about a tenth of a second.


class GpuCase(ProviderCase):
    OPTIONS = {"device": "gpu", "placement": "gpu-first"}

    def setUp(self):
        require_gpu()
        super().setUp()


class GpuTest(OnEveryDevice, GpuCase):
    def test_beside_the_cuda_provider(self):
        if "CUDAExecutionProvider" not in ort.get_available_providers():
            self.skipTest("this ONNX Runtime has no CUDA provider")
        providers = [(NAME, self.OPTIONS), "CUDAExecutionProvider", "CPUExecutionProvider"]
        for source, x in (LONG, X), (SPLIT, SQUARE):
            session = ort.InferenceSession(source, session_options(whole=False), providers)
            self.assertEqual(session.get_providers()[:2], [NAME, providers[1]])
            for k in range(1, 20):
                feed = {"x": x * k}
                self.assert_close(session.run(None, feed)[0], on_cpu(source, feed)[0])


class TorchTest(GpuCase):
    def setUp(self):
        super().setUp()
        import torch

        self.torch = torch

    def bind(self, session, x, y):
        binding = session.io_binding()
        for bind, name, tensor in (binding.bind_input, "x", x), (binding.bind_output, "y", y):
            bind(name, tensor.device.type, 0, np.float32, list(tensor.shape), tensor.data_ptr())
        return binding

    def test_bound_tensors_are_used_where_they_are(self):
        torch, session = self.torch, self.open(LONG)
        x, y = (torch.empty(1 << 18, 4, device="cuda") for _ in "xy")
        binding = self.bind(session, x, y)
        for _ in range(4):
            x.normal_()
            session.run_with_iobinding(binding)
            self.assert_close(y.cpu(), on_cpu(LONG, {"x": x.cpu().numpy()})[0])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            replays, slow = self.progress(lambda run: session.run_with_iobinding(binding, run))
        self.assertEqual((replays >= 2, slow), (True, 0))
        events = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
        self.assertTrue(events)
        self.assertEqual([name for name in events if "HtoD" in name or "DtoH" in name], [])

    def test_a_busy_stream_keeps_its_order(self):
        torch = self.torch
        own = torch.cuda.Stream()
        default = torch.cuda.default_stream()
        for stream, options in (own, {"user_compute_stream": own.cuda_stream}), (default, {}):
            for source, start in (NEGATE, torch.ones(1 << 16)), (SPLIT, torch.tensor(SQUARE)):
                session = self.open(source, session_options(whole=False), **options)
                x, y, start = start.cuda(), start.cuda(), start.cuda()
                torch.cuda.synchronize()
                binding = self.bind(session, x, y)
                with torch.cuda.stream(stream):
                    for k in range(1, 6):
                        torch.cuda._sleep(BUSY)
                        torch.mul(start, k, out=x)
                        y.fill_(np.nan)
                        # The first runs load kernels, which may wait for everything.
                        self.assertTrue(k < 3 or not stream.query())
                        session.run_with_iobinding(binding)
                        self.assert_close(y.cpu(), on_cpu(source, {"x": x.cpu().numpy()})[0])

    def test_copies_from_the_host_are_on_the_callers_stream(self):
        torch = self.torch
        stream = torch.cuda.Stream()
        session = self.open(NEGATE, user_compute_stream=stream.cuda_stream)
        x = torch.zeros(1 << 16).pin_memory()
        with torch.cuda.stream(stream):
            for k in range(1, 6):
                torch.cuda._sleep(BUSY)
                x.copy_(torch.full_like(x, k, device="cuda"), non_blocking=True)
                self.assertEqual(np.unique(session.run(None, {"x": x.numpy()})[0]), [-k])

    def test_an_output_alone_follows_the_default_stream(self):
        torch, session = self.torch, self.open(NEGATE)
        y = torch.empty(8, device="cuda")
        binding = self.bind(session, torch.ones(8), y)
        for _ in range(4):
            torch.cuda._sleep(BUSY)
            y.fill_(np.nan)
            session.run_with_iobinding(binding)
            self.assertEqual(y.unique().tolist(), [-1])

    def test_nothing_waits_for_another_stream(self):
        torch = self.torch
        own, other = torch.cuda.Stream(), torch.cuda.Stream()
        x, y = (torch.ones(2, 4, device="cuda") for _ in "xy")
        for options in {"user_compute_stream": own.cuda_stream}, {}:
            session = self.open(LONG, **options)
            split = self.open(SPLIT, session_options(whole=False), **options)
            binding = self.bind(session, x, y)
            for is_warm in (False, False, False, True):
                if is_warm:
                    with torch.cuda.stream(other):
                        torch.cuda._sleep(20 * BUSY)
                session.run_with_iobinding(binding)
                session.run(None, {"x": X})
                split.run(None, {"x": SQUARE})
            self.assertFalse(other.query())
            other.synchronize()

    def test_host_memory_that_is_bound_as_the_gpus_is_refused(self):
        session = self.open(NEGATE)
        binding = session.io_binding()
        binding.bind_input("x", "cuda", 0, np.float32, [4], X.ctypes.data)
        binding.bind_output("y")
        with self.assertRaisesRegex(Exception, "its address is the host's"):
            session.run_with_iobinding(binding)
