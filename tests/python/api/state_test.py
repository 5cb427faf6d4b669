"""State that a session carries gives what ONNX Runtime gives when it is handed the caches."""

import copy
import json
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from api.common import Case, text
from contrib.reference import run_reference
from decoders import STATE, WORDS, Decoder, converse, every_form
from gpu_support import require_gpu
from models import open_session
from support import MODELS, run

import onnxopt

# One of each way to change: appended to, scattered into, made by a branch, and replaced.
KINDS = [
    Decoder("grouped"),
    Decoder("scatter", 24, room=6, options=(("mode", "circular"),)),
    Decoder("merged"),
    Decoder("recurrent"),
]


class OnDevice:
    device = ""

    def open(self, decoder, **options):
        return onnxopt.Session(decoder.model, device=self.device, state=STATE, **options)

    def test_every_way_to_write_a_cache(self):
        for decoder in every_form():
            with self.subTest(decoder):
                converse(decoder, self.open(decoder), (5, 1, 1, 1, 1, 1, 1))

    def test_with_limits_and_without_optimising(self):
        for options in ({"max_dims": {"batch": 2, "new": 5}}, {"optimize": False}, {"streams": 3}):
            for decoder in KINDS:
                with self.subTest(decoder):
                    converse(decoder, self.open(decoder, **options))

    def test_a_cache_outgrows_its_first_place(self):
        decoder = Decoder("concat", layers=1)
        state = converse(decoder, self.open(decoder), (250, *[1] * 8, 270, 1, 1), batch=1)
        self.assertEqual(state.length, 530)

    def test_a_failed_run_leaves_the_state_as_it_was(self):
        for decoder in KINDS:
            with self.subTest(decoder):
                feeds = decoder.conversation([5, *[1] * 6])
                state = self.open(decoder).create_state()
                for feed, (logits, _) in zip(feeds, decoder.reference(feeds), strict=True):
                    before = {name: state[name] for name in state.keys()}
                    wrong = feed | {"tokens": WORDS - 1 - feed["tokens"], "pick": feed["pick"] + 1}
                    self.assertRaisesRegex(onnxopt.Error, "Gather", state.run, None, wrong)
                    self.assertRaisesRegex(onnxopt.InvalidError, "missing", state.run, None, {})
                    for name, value in before.items():
                        np.testing.assert_array_equal(state[name], value, strict=True)
                    decoder.check(state.run(None, feed)[0], logits)

    def test_reset_copy_and_truncate(self):
        for decoder in [Decoder("concat"), Decoder("grouped"), Decoder("merged")]:
            with self.subTest(decoder):
                feeds = decoder.conversation([4, 1, 1, 1, 1])
                other = decoder.conversation([4, 1, 1, 1, 1], seed=1)
                expected = [logits for logits, _ in decoder.reference(feeds)]
                state = self.open(decoder).create_state()
                for feed in other:
                    state.run(None, feed)
                state.reset()
                self.assertEqual(state.length, 0)
                for feed in feeds[:2]:
                    state.run(None, feed)
                branch = copy.copy(state)
                for feed in other[2:]:
                    state.run(None, feed)
                state.truncate(5)
                self.assertRaisesRegex(onnxopt.InvalidError, "5 tokens", state.truncate, 6)
                for feed, logits in zip(feeds[2:], expected[2:], strict=True):
                    decoder.check(state.run(None, feed)[0], logits)
                    decoder.check(branch.run(None, feed)[0], logits)

    def test_a_conversation_goes_on_from_values_that_were_set(self):
        for decoder in KINDS:
            with self.subTest(decoder):
                feeds = decoder.conversation([4, 1], batch=3)
                (_, values), (logits, _) = decoder.reference(feeds)
                session = self.open(decoder)
                state = session.create_state()
                for name, value in values.items():
                    state[name] = value
                decoder.check(state.run(None, feeds[1])[0], logits)
                # Without a state, a run takes and returns the caches as the model has them.
                decoder.check(session.run(["logits"], feeds[1] | values)[0], logits)

    def test_conversations_on_one_session_do_not_see_each_other(self):
        decoder = Decoder("grouped")
        session = self.open(decoder)
        talks = [decoder.conversation([3 + seed % 2, *[1] * 9], seed=seed) for seed in range(4)]
        expected = [[logits for logits, _ in decoder.reference(feeds)] for feeds in talks]

        def talk(feeds):
            state = session.create_state()
            return (state.run(None, feed)[0] for feed in feeds)

        in_turns = list(zip(*zip(*map(talk, talks), strict=True), strict=True))
        with ThreadPoolExecutor(4) as threads:
            at_once = list(threads.map(lambda feeds: list(talk(feeds)), talks))
        for actual, wanted in zip(in_turns + at_once, expected * 2, strict=True):
            decoder.check(np.concatenate(actual, 1), np.concatenate(wanted, 1))

    @unittest.skipIf(MODELS is None, "ONNXOPT_MODELS is not set")
    def test_exported_decoders(self):
        for name in ("llama_kv", "llama_kv_opset23", "gpt2_past"):
            path = MODELS / "models" / name / "model.onnx"
            peer = open_session(path)
            caches = {
                each.name: np.zeros((2, each.shape[1], 0, each.shape[3]), np.float32)
                for each in peer.get_inputs()
                if each.name.startswith("past")
            }
            pairs = dict(zip(caches, (each.name for each in peer.get_outputs()[1:]), strict=True))
            state = onnxopt.Session(path, device=self.device, state=pairs).create_state()
            for start, end in [(0, 4), (4, 5), (5, 6), (6, 7), (7, 8), (8, 11)]:
                positions = np.tile(np.arange(start, end), (2, 1))
                known = {
                    "input_ids": positions * [[3], [5]],
                    "position_ids": positions,
                    "attention_mask": np.int64(np.arange(end) >= [[0], [1]]) | (start == 0),
                }
                feed = {each.name: known.get(each.name) for each in peer.get_inputs()}
                logits, *later = peer.run(None, feed | caches)
                feed = {name: value for name, value in feed.items() if name not in caches}
                np.testing.assert_allclose(state.run(None, feed)[0], logits, rtol=1e-3, atol=1e-4)
                caches = dict(zip(caches, later, strict=True))


class OnGpu(OnDevice):
    def test_a_step_is_one_captured_graph(self):
        for decoder in every_form(layers=1)[:2]:
            with self.subTest(decoder):
                session = self.open(decoder)
                state, feeds = session.create_state(), decoder.conversation([3, *[1] * 45])
                for feed in feeds[:6]:
                    state.run(None, feed)
                before = session.stats()
                for feed in feeds[6:]:
                    state.run(None, feed)
                gained = {key: count - before[key] for key, count in session.stats().items()}
                self.assertEqual((gained["replays"], gained["captures"]), (40, 0))


class CpuTest(OnDevice, Case):
    device = "cpu"


class SimTest(OnGpu, Case):
    device = "sim"


class GpuTest(OnGpu, Case):
    device = "gpu"

    def setUp(self):
        require_gpu()
        super().setUp()

    def test_in_half_precision(self):
        packed = Decoder("grouped", dtype=np.float16, bits=4, head=64)
        for decoder in [*every_form(dtype=np.float16), packed]:
            with self.subTest(decoder):
                converse(decoder, self.open(decoder))

    def test_a_long_cache_is_split_over_the_card(self):
        for head in (64, 128):
            decoder = Decoder("grouped", dtype=np.float16, head=head, layers=1)
            converse(decoder, self.open(decoder), (254, 1, 1, 1, 1, 252, *[1] * 6), batch=1)


class FileTest(Case):
    def lower(self, decoder, *flags):
        source, result = self.folder / "model.onnx", self.folder / "lowered.onnx"
        onnx.save(decoder.model, source)
        run("onnx-opt", source, "--target=hip-amd", "--state=past*=present*", *flags, "-o", result)
        return result

    def test_a_lowered_file_runs_in_onnx_runtime_and_keeps_its_state(self):
        for decoder in every_form():
            with self.subTest(decoder):
                path = self.lower(decoder, "--max-dim=batch=2", "--max-dim=new=8")
                onnx.checker.check_model(path)
                feeds = decoder.conversation([3, 1, 1], batch=2)
                both = decoder.reference(feeds, onnx.load(path)), decoder.reference(feeds)
                for (actual, _), (expected, _) in zip(*both, strict=True):
                    decoder.check(actual, expected)
                for device in ("cpu", "sim"):
                    converse(decoder, onnxopt.Session(path, device=device), (3, 1, 1))

    def test_a_lowered_file_is_lowered_again_or_made_plain(self):
        decoder = Decoder("concat")
        path, again = self.lower(decoder), self.folder / "again.onnx"
        run("onnx-opt", path, "--target=hip-nvidia", "--state=past*=present*", "-o", again)
        converse(decoder, onnxopt.Session(again, device="sim"), (3, 1))
        run("onnx-opt", path, "--target=cpu", "--emit=plain", "-o", again)
        feed = decoder.conversation([3])[0] | decoder.empty_state(1)
        self.assertEqual({node.domain for node in onnx.load(again).graph.node}, {""})
        decoder.check(*(run_reference(m, feed)[0] for m in (onnx.load(again), decoder.model)))

    def test_the_report_gives_the_memory_at_the_limit(self):
        report = self.folder / "report.json"
        limits = [f"--max-dim={axis}" for axis in ("batch=2", "new=8", "past=100")]
        self.lower(Decoder("concat"), *limits, f"--report={report}")
        tables = json.loads(report.read_text())
        # A run adds 8 tokens to 2 samples of 100, with 2 heads of 16 floats.
        self.assertEqual([row["bytes"] for row in tables["state"]], [2 * 108 * 2 * 16 * 4] * 4)
        self.assertIn({"input": "tokens", "most": "2x8"}, tables["limits"])
        (logits,) = (row for row in tables["buffers"] if row["value"] == "logits")
        self.assertEqual(logits["bytes"], 2 * 8 * WORDS * 4)


class RefusalTest(Case):
    SUM = text("g (float[2] x, float[2] old) => (float[2] new) { new = Add(x, old) }")

    def test_a_rule_that_fits_nothing_is_named(self):
        for rule, cause in [({"olt": "new"}, "'olt'"), ({"old": "knew"}, "'knew'")]:
            with self.assertRaisesRegex(onnxopt.InvalidError, cause):
                onnxopt.Session(self.SUM, state=rule)
        self.assertRaisesRegex(onnxopt.Error, "state", onnxopt.Session(self.SUM).create_state)

    def test_what_the_state_holds_is_neither_given_nor_cut(self):
        state = onnxopt.Session(self.SUM, state={"old": "new"}).create_state()
        x = np.float32([1, 2])
        state.run(None, {"x": x})
        with self.assertRaisesRegex(onnxopt.InvalidError, "the state holds input 'old'"):
            state.run(None, {"x": x, "old": x})
        self.assertRaisesRegex(onnxopt.Error, "each run replaces it", state.truncate, 0)
        self.assertRaisesRegex(onnxopt.InvalidError, r"float\[2\]", state.__setitem__, "old", x[:1])
        state.run(None, {"x": x})
        self.assert_close(state["old"], 2 * x)

    def test_a_run_past_a_limit_is_refused_and_changes_nothing(self):
        decoder = Decoder("concat")
        feeds = decoder.conversation([4, 1, 1])
        for device in ("cpu", "sim"):
            limits = {"new": 4, "past": 4}
            session = onnxopt.Session(decoder.model, device=device, state=STATE, max_dims=limits)
            state = session.create_state()
            with self.assertRaisesRegex(onnxopt.InvalidError, "'new'.* is 5, above its limit of 4"):
                state.run(None, decoder.conversation([5])[0])
            for feed in feeds[:2]:
                state.run(None, feed)
            self.assertRaisesRegex(onnxopt.InvalidError, "'past'", state.run, None, feeds[2])
            self.assertEqual(state.length, 5)
