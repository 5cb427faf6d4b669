"""Streamed weights and several GPUs change no result, and a session stays within its limit."""

import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from api.common import Case, python, text
from decoders import STATE, Decoder, converse, every_form
from gpu_support import SHARED_CACHE, require_gpu
from layered import Chain, others, products
from models import assert_gives_expected, collection
from support import MODELS

import onnxopt

PARTS = ("weight_bytes", "arena_bytes", "workspace_bytes", "other_bytes")
SIZES = {"batch": 2, "new": 5, "past": 16, "total": 16, "first": 16}
WIDE = Chain("y = MatMul(x, a)", (4, 256), [(256, 256)])


def needs(model, **options):
    """For each GPU, the parts of what the plan needs where every weight is resident."""
    memory = onnxopt.lower(model, gpu_memory=1 << 40, quiet=True, **options).report()["memory"]
    return [{key: memory[gpu][key] for key in PARTS} for gpu in memory if gpu.startswith("gpu")]


def tight_limit(model, **options):
    """Leaves room for half of the weights."""
    return max(sum(gpu.values()) - gpu["weight_bytes"] // 2 for gpu in needs(model, **options))


def limits_of(decoder):
    axes = {
        d.dim_param for each in decoder.inputs.values() for d in each.type.tensor_type.shape.dim
    }
    return {"state": STATE, "max_dims": {name: SIZES[name] for name in axes & SIZES.keys()}}


class OnDevice:
    device = ""
    target = "hip-amd"

    def open(self, model, tight=False, pinned_memory=None, peer_copies=True, **options):
        options |= {"placement": "gpu-first", "target": self.target}
        if tight:
            options["gpu_memory"] = self.limit = tight_limit(model, **options)
        if pinned_memory is not None:
            options["pinned_memory"] = pinned_memory
        cache = SHARED_CACHE.partition("=")[2]
        return onnxopt.Session(
            model, device=self.device, peer_copies=peer_copies, cache_dir=cache, **options
        )

    def assert_streams_within_limit(self, session, gpus=1):
        stats = session.stats()
        self.assertGreater(stats["streamed_weight_bytes"], 0)
        self.assertLessEqual(
            stats["gpu_weight_bytes"] + stats["gpu_arena_bytes"], gpus * self.limit
        )

    def test_each_kind_of_reader(self):
        for chain in products() + others():
            with self.subTest(chain):
                session = self.open(chain.model, tight=True)
                chain.check(session)
                self.assert_streams_within_limit(session)

    def test_what_pinned_memory_cannot_hold_comes_from_the_model(self):
        for pinned in (0, 300_000):
            session = self.open(WIDE.model, tight=True, pinned_memory=pinned)
            WIDE.check(session)
            self.assertEqual(session.stats()["pinned_weight_bytes"], pinned and 256 * 256 * 4)

    def test_threads_share_the_limit(self):
        for gpus in (1, 2):
            session = self.open(WIDE.model, tight=True, gpus=gpus)
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(WIDE.check, [session] * 3))
            self.assert_streams_within_limit(session, gpus)


class WithDecoders(OnDevice):
    def test_a_decoder_over_several_gpus(self):
        for index, decoder in enumerate(every_form(layers=3)):
            for gpus in (2, 3):
                with self.subTest(decoder, gpus=gpus):
                    direct = (index + gpus) % 2 == 0
                    session = self.open(decoder.model, state=STATE, gpus=gpus, peer_copies=direct)
                    converse(decoder, session)

    def test_a_decoder_under_a_limit(self):
        # The sizes in a merged one's first branch have no bound.
        bounded = [decoder for decoder in every_form(layers=6) if decoder.form != "merged"]
        for index, decoder in enumerate(bounded):
            with self.subTest(decoder):
                gpus = 1 + index % 2
                session = self.open(decoder.model, tight=True, gpus=gpus, **limits_of(decoder))
                converse(decoder, session)
                self.assert_streams_within_limit(session, gpus)


class SimTest(WithDecoders, Case):
    device = "sim"


class GpuTest(WithDecoders, Case):
    device = "gpu:0,0,0"

    def setUp(self):
        require_gpu()
        super().setUp()
        if "NVIDIA" in onnxopt.Session(WIDE.model, device="gpu").device:
            self.target = "hip-nvidia"

    def test_a_plan_for_more_gpus_than_there_are_is_refused(self):
        with self.assertRaisesRegex(onnxopt.Error, "needs 16 GPUs.*fewer --gpus.*--device=gpu:0,0"):
            onnxopt.Session(WIDE.model, device="gpu", gpus=16)


class PlanTest(Case):
    def test_state_lives_with_its_stage(self):
        for decoder in [Decoder("grouped", layers=4), Decoder("concat", layers=4)]:
            with self.subTest(decoder):
                model = onnxopt.lower(decoder.model, state=STATE, gpus=2)
                homes = [each.plan.gpu for each in model.inputs if each.name.startswith("past")]
                self.assertEqual(homes, [0] * 4 + [1] * 4)
                self.assertIn("8 changed in place", model.summary())

    def test_under_a_limit_a_stage_sends_nothing_until_its_work_is_done(self):
        decoder = Decoder("grouped", layers=4)
        model = onnxopt.lower(decoder.model, gpus=2, gpu_memory=1 << 30, **limits_of(decoder))
        first = [node.op for node in model.nodes if (node.plan.side, node.plan.gpu) == ("gpu", 0)]
        sends = first[first.index("MemcpyPeer") :]
        self.assertGreater(len(sends), 1)
        self.assertEqual(set(sends), {"MemcpyPeer"})

    def test_stages_are_even_and_part_where_little_crosses(self):
        chain = Chain("h = MatMul(x, a) y = MatMul(h, b)", (512, 64), [(64, 2048), (2048, 64)])
        stages = onnxopt.lower(chain.model, gpus=4).report()["stages"]
        self.assertEqual([stage["received_bytes"] for stage in stages], [0, *[512 * 64 * 4] * 3])
        self.assertEqual(len({stage["estimated_us"] for stage in stages}), 1)

    def test_stages_fit_before_they_are_even(self):
        nodes = "a = MatMul(x, v) b = MatMul(a, w) c = Expand(b, tall) d = Softmax(c) y = Sin(d)"
        graph = f"g (float[1,1024] x) => (float[] y) <int64[2] tall = {{64, 1}}> {{ {nodes} }}"
        model = onnx.parser.parse_model(text(graph).decode())
        for name in "vw":
            weight = np.random.default_rng(ord(name)).random((1024, 1024), np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        report = onnxopt.lower(model, gpus=2, gpu_memory=6 << 20).report()
        self.assertNotIn("streaming", report)
        self.assertEqual(
            [report["memory"][gpu]["weight_bytes"] >> 20 for gpu in ("gpu", "gpu:1")], [4, 4]
        )

    def test_min_cost_streams_only_what_the_cpu_would_be_slower_at(self):
        def targets_of_products(rows, placement):
            model = Chain("y = MatMul(x, a)", (rows, 1024), [(1024, 1024)]).model
            limit = tight_limit(model, placement="gpu-first")
            report = onnxopt.lower(
                model, gpu_memory=limit, placement=placement, quiet=True
            ).report()
            return {node["target"] for node in report["nodes"]}, "streaming" in report

        self.assertEqual(targets_of_products(512, "min-cost"), ({"hip-amd"}, True))
        self.assertEqual(targets_of_products(1, "gpu-first"), ({"hip-amd"}, True))
        self.assertEqual(targets_of_products(1, "min-cost"), ({"hip-amd", "cpu"}, False))

    def test_the_report_accounts_for_each_weight(self):
        limit = tight_limit(WIDE.model, placement="gpu-first")
        report = onnxopt.lower(WIDE.model, gpu_memory=limit, placement="gpu-first").report()
        self.assertEqual(
            [each["weight"] for each in report["weights"]], [f"a{i}" for i in range(8)]
        )
        streamed = sum(each["bytes"] * each["uploads"] for each in report["weights"])
        self.assertEqual(report["streaming"]["bytes"], streamed)
        self.assertEqual(report["memory"]["gpu"]["weight_bytes"], 8 * 256 * 256 * 4 - streamed)
        self.assertGreater(report["streaming"]["added_us"], 0)


class FileTest(Case):
    @unittest.skipIf(MODELS is None, "ONNXOPT_MODELS is not set")
    def test_stock_onnx_runtime_runs_the_lowered_file(self):
        path, streaming = self.folder / "lowered.onnx", 0
        for sample in collection("models"):
            with self.subTest(sample.name):
                dims = dict(flag.split("=", 1)[1].rsplit("=", 1) for flag in sample.flags)
                options = {"gpus": 2, "dims": {name: int(size) for name, size in dims.items()}}
                try:
                    options["gpu_memory"] = tight_limit(sample.path, **options)
                except onnxopt.RefusedError as error:
                    self.assertIn("has no bound on its size", str(error))
                model = onnxopt.lower(sample.path, quiet=True, **options)
                streaming += "streaming" in model.report()
                model.save(path)
                onnx.checker.check_model(path, full_check=True)
                assert_gives_expected(path, sample)
        self.assertGreater(streaming, 7)

    def test_host_memory_stays_below_the_size_of_the_file(self):
        chain = Chain("y = MatMul(x, a)", (1, 1024), [(1024, 1024)], layers=100)
        onnx.save(chain.model, self.folder / "model.onnx", save_as_external_data=True)
        script = """
            import re, sys, numpy, onnxopt
            def peak():
                status = open("/proc/self/status").read()
                return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) >> 10
            before = peak()
            session = onnxopt.Session(
                sys.argv[1], device="sim", placement="gpu-first", gpu_memory=20 << 20)
            for _ in range(2):
                session.run(None, {"x0": numpy.ones((1, 1024), numpy.float32)})
            print(peak() - before)"""
        self.assertLess(int(python(script, self.folder / "model.onnx")), 400 / 3)
