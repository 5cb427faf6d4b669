"""ONNX Runtime's own operators and quantised products, against that runtime, on every device."""

import dataclasses
import os
import random
import subprocess
import sys
import unittest

import numpy as np
import onnx
from contrib import CASES, Runs
from contrib.case import Weight, int32, real
from contrib.reference import run_reference
from differential.judge import open_model
from gpu_support import require_gpu

import onnxopt


class DevicesTest(Runs):
    def test_cpu(self):
        self.check_cases(device="cpu")

    def test_cpu_without_rewrites(self):
        self.check_cases(device="cpu", optimize=False)

    def test_sim(self):
        self.check_cases(device="sim", placement="gpu-first")


def first(op):
    return next(case for case in CASES if case.op == op)


def varied(op, slots=None, **attributes):
    case = first(op)
    inputs = dict(enumerate(case.inputs)) | (slots or {})
    inputs = [inputs.get(slot) for slot in range(max(inputs) + 1)]
    return dataclasses.replace(case, inputs=inputs, attributes=case.attributes | attributes)


class OldProcessorTest(unittest.TestCase):
    def test_narrower_vectors_and_no_vnni(self):
        command = [sys.executable, "-B", "-m", "unittest", "api.contrib_test.DevicesTest.test_cpu"]
        for limit in ("AVX512_CORE", "AVX2", "SSE41"):
            environment = os.environ | {"ONEDNN_MAX_CPU_ISA": limit}
            result = subprocess.run(
                command, env=environment, capture_output=True, text=True, check=False
            )
            self.assertEqual(result.returncode, 0, f"{limit}: {result.stderr}")


class RefusalTest(unittest.TestCase):
    def test_a_variant_is_refused_at_load_by_name_and_still_planned(self):
        for case, name in [
            (varied("Gelu", brand_new=1), "brand_new"),
            (varied("QuickGelu", beta=1.0), "beta"),
            (varied("MatMulNBits", weight_prepacked=1), "weight_prepacked"),
            (varied("MatMulNBits", {6: real(3)}), "input 6"),
            (varied("MatMulNBits", bits=3), "bits=3"),
            (varied("MatMulBnb4", quant_type=2), "quant_type=2"),
            (varied("MatMulBnb4", transB=0), "transB=0"),
            (varied("GatherBlockQuantized", bits=8), "bits=8"),
            (varied("Attention", do_rotary=1), "do_rotary"),
            (varied("Attention", past_present_share_buffer=1), "past_present_share_buffer"),
            (varied("Attention", {3: np.ones((2, 1, 9, 9), np.int32)}), "a mask of"),
            (varied("MultiHeadAttention", {9: int32([[[0]]])}), "cache_indirection"),
            (varied("GroupQueryAttention", k_quant_type="PER_TENSOR"), "k_quant_type"),
            (varied("GroupQueryAttention", {12: real(1)}), "k_scale"),
            (varied("GroupQueryAttention", causal=0), "not causal"),
            (varied("GroupQueryAttention", sliding_window_cache=1), "sliding_window_cache"),
            (varied("GroupNorm", activation=2), "activation=2"),
            (varied("FusedConv", activation="Mish"), "Mish"),
        ]:
            model = case.model(typed=False)
            for device in ("cpu", "sim"):
                with (
                    self.subTest(str(case), device=device),
                    self.assertRaisesRegex(onnxopt.Error, name),
                ):
                    onnxopt.Session(model, device=device, placement="gpu-first")
            with self.subTest(str(case)):
                with self.assertRaisesRegex(onnxopt.Error, name):
                    onnxopt.simplify(model, standard_operators=True)
                self.assertIn(
                    case.op, [node.op for node in onnxopt.lower(model, target="cuda").nodes]
                )

    def test_a_length_that_the_cache_cannot_have_fails_the_run(self):
        case = next(
            each
            for each in CASES
            if each.op == "GroupQueryAttention" and each.inputs[0].shape[1] == 1
        )
        session = onnxopt.Session(case.model(), device="cpu")
        for lengths in ([7, 0], [0, -1]):
            with self.assertRaisesRegex(onnxopt.Error, "GroupQueryAttention.*out of range"):
                session.run(None, case.feeds() | {"i5": int32(lengths)})

    def test_a_group_that_does_not_exist_is_never_followed(self):
        case = varied("MatMulNBits", {4: Weight(np.full(272, 17, np.int32))})
        with self.assertRaisesRegex(onnxopt.Error, "g_idx"):
            onnxopt.Session(case.model(typed=False), device="cpu").run(None, case.feeds())

    def test_a_damaged_node_runs_or_gives_an_error(self):
        draw = random.Random(int(os.environ.get("ONNXOPT_SEED", "0")))
        outcomes = set()
        self.enterContext(np.errstate(all="ignore"))
        for case in CASES * 4:
            inputs, attributes = list(case.inputs), dict(case.attributes)
            slot = draw.randrange(len(inputs))
            array = getattr(inputs[slot], "array", inputs[slot])
            if attributes and draw.random() < 0.4:
                values = [0, 1, -1, 3, -5, 2**31, 2**62, -(2**63), 0.5, "x", [0], [1, 2, 3]]
                attributes[draw.choice(sorted(attributes))] = draw.choice(values)
            elif array is not None:
                changed = [None, array.ravel(), array[None], array.ravel()[:1], array.ravel()[:0]]
                changed += [array.astype(np.int32), array.astype(np.float16)]
                changed += [array[..., 1:].copy(), array[1:]] if array.ndim else []
                new = draw.choice(changed)
                inputs[slot] = Weight(new) if new is not None and draw.random() < 0.5 else new
            damaged = dataclasses.replace(case, inputs=inputs, attributes=attributes)
            for device in ("cpu", "sim"):
                try:
                    session = onnxopt.Session(
                        damaged.model(typed=False), device=device, placement="gpu-first"
                    )
                    session.run(None, damaged.feeds())
                    outcomes.add("runs")
                except onnxopt.Error as error:
                    self.assertNotIsInstance(error, onnxopt.InternalError, str(damaged))
                    outcomes.add("refused")
        self.assertEqual(outcomes, {"runs", "refused"})


class GpuTest(Runs):
    def test_gpu(self):
        require_gpu()
        self.check_cases(device="gpu", placement="gpu-first")
        self.check_cases(device="gpu", placement="gpu-first", portable_kernels=True)

    def test_with_streamed_weights(self):
        require_gpu()
        self.check_streamed("gpu")


class WritingTest(unittest.TestCase):
    def check_written(self, write):
        for case in CASES:
            with self.subTest(str(case)):
                model = write(case.model())
                if case.op != ":ThresholdedRelu":  # A plan keeps it, at an opset that lacks it.
                    onnx.checker.check_model(model)
                open_model(model)  # It loads just as it was written.
                if case.portable:
                    case.check(run_reference(model, case.feeds()))

    def test_nothing_falls_back_and_onnx_runtime_runs_the_plan(self):
        self.check_written(
            lambda model: onnxopt.lower(model, placement="gpu-first", cpu_fallback=False).to_proto()
        )

    def test_a_target_that_has_the_operator_keeps_it(self):
        for op in ("Attention", "MatMulNBits", "SkipLayerNormalization", "EmbedLayerNormalization"):
            lowered = onnxopt.lower(first(op).model(), target="cuda").plain()
            self.assertEqual([node.op for node in lowered.nodes], [op])

    def test_tensorrt_takes_packed_weights_in_standard_operators(self):
        model = next(
            case for case in CASES if case.op == "MatMulNBits" and case.opset == 11
        ).model()
        lowered = onnxopt.lower(
            model, target="tensorrt", standard_operators=True, cpu_fallback=False
        )
        nodes = lowered.plain().nodes
        self.assertEqual([node.op for node in nodes], ["DequantizeLinear", "MatMul"])
        self.assertEqual(nodes[0].inputs[0].type, "int4[160,70]")

    def test_standard_operators(self):
        def write(model):
            standard = onnxopt.simplify(model, standard_operators=True).to_proto()
            self.assertEqual([entry.domain for entry in standard.opset_import], [""])
            return standard

        self.check_written(write)
