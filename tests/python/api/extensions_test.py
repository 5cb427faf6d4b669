"""Rules, passes, operators, kernels and targets in Python."""

import contextlib
import io
import pickle
import sys
import threading

import numpy as np
from api.common import BRANCH, CHAIN, Case, X, custom, ops, result, text

import onnxopt
from onnxopt import Fact, InvalidError, StaleError


def unary(body, signature="(float[n,4] x) => (float[n,4] y)"):
    return custom(f"g {signature} {{ {body} }}")


@onnxopt.rule(lambda op, x: op.Neg(op.Neg(x)))
def double_negation(op, x):
    return op.Abs(x)  # Wrong on purpose, so that its effect shows.


@onnxopt.operator("my:Cap")
def cap(op, x, *, limit=1.0):
    return op.Tanh(x / limit) * limit


def explanation(model, rule):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        onnxopt.apply(model, rule, explain_rule="*")
    return printed.getvalue()


class RuleTest(Case):
    def test_it_runs_by_name_in_the_pipeline_and_in_a_session(self):
        model = unary("a = Neg(x) y = Neg(a)")
        applied = onnxopt.apply(model, double_negation)
        self.assertEqual(ops(applied), ["Abs"])
        self.assertEqual(applied.statistics, {"double-negation.double-negation": 1})
        self.assertIn("Abs", ops(onnxopt.lower(model, optimize=False, extensions=double_negation)))
        for device in ("cpu", "sim"):
            session = onnxopt.Session(
                model, device=device, optimize=False, extensions=double_negation
            )
            self.assert_close(session.run(None, {"x": X})[0], abs(X))

    def test_an_inner_node_with_another_reader_needs_shared(self):
        model = unary("a = Neg(x) b = Neg(a) y = Add(a, b)")
        self.assertIn("'a' is read outside the match", explanation(model, double_negation))
        shared = onnxopt.rule(lambda op, x: -op.Neg(x), name="s", shared=True)(lambda op, x: x)
        self.assertEqual(ops(onnxopt.apply(model, shared)), ["Neg", "Add"])

    def test_operators_numbers_and_either_order(self):
        @onnxopt.rule(lambda op, x: x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5) * 2)
        def swish(op, x):
            return op.HardSwish(x) * 2

        body = "two = Constant<value = float {2}>() h = HardSigmoid<alpha = %s>(x)"
        body += " m = Mul(h, x) y = Mul(two, m)"
        self.assertEqual(
            ops(onnxopt.apply(unary(body % "0.16666667"), swish)), ["HardSwish", "Mul"]
        )
        self.assertIn("is not written with alpha", explanation(unary(body % "0.2"), swish))

    def test_attributes_are_captured_with_their_defaults(self):
        @onnxopt.rule(lambda op, x, a, b: op.LeakyRelu(op.LeakyRelu(x, alpha=a), alpha=b))
        def merge(op, x, a, b):
            return op.LeakyRelu(x, alpha=a * b)

        model = unary("t = LeakyRelu(x) y = LeakyRelu<alpha = 0.5>(t)")
        (node,) = onnxopt.apply(model, merge).nodes
        self.assertAlmostEqual(node.attribute("alpha"), 0.005)
        twice = onnxopt.rule(
            lambda op, x, a: op.LeakyRelu(op.LeakyRelu(x, alpha=a), alpha=a), name="twice"
        )(lambda op, x: x)
        self.assertIn("a is both", explanation(model, twice))

    def test_constants_checks_choices_and_omitted_inputs(self):
        def applies(pattern, body):
            rule = onnxopt.rule(pattern, name="mark")(lambda op, x: op.Sign(x))
            return "Sign" in ops(onnxopt.apply(unary(body), rule))

        three = "c = Constant<value = float {3}>() "
        shape = "s = Constant<value = int64[2] {-1, 4}>() y = Reshape(x, s)"
        for pattern, hit, miss in [
            (lambda op, x, c: x + op.constant(c), three + "y = Add(c, x)", "y = Add(x, x)"),
            (lambda op, x: op.Reshape(x, [-1, 4]), shape, shape.replace("-1", "0")),
            (lambda op, x: op.either(op.Sin(x), op.Cos(x)), "y = Cos(x)", "y = Tan(x)"),
            (
                lambda op, x: op.Clip(x, None, 3),
                three + "y = Clip(x, , c)",
                three + "y = Clip(x, c, c)",
            ),
            (lambda op, x: op.Clip(x, op.optional(3)), "y = Clip(x)", three + "y = Clip(x, c, c)"),
            (lambda op, x: op.Clip(x, ...), three + "y = Clip(x, c, c)", "y = Relu(x)"),
            (
                lambda op, x: op.Sin(op.check(x, lambda value: value.shape and value.is_input)),
                "y = Sin(x)",
                "a = Abs(x) y = Sin(a)",
            ),
        ]:
            self.assertEqual((applies(pattern, hit), applies(pattern, miss)), (True, False), hit)

    def test_several_outputs(self):
        def pattern(op, x):
            return op.Concat(*op.Split(x, axis=1, _outputs=2), axis=1)

        rejoin = onnxopt.rule(pattern, name="rejoin")(lambda op, x: x)
        split = "a, b = Split<axis = 1, num_outputs = 2>(x) "
        self.assertEqual(
            ops(onnxopt.apply(unary(split + "y = Concat<axis = 1>(a, b)"), rejoin)), ["Identity"]
        )
        two = unary(split + split.replace("a, b", "c, d") + "y = Concat<axis = 1>(a, d)")
        self.assertIn("come from several", explanation(two, rejoin))

    def test_results_stand_for_what_the_pattern_returns(self):
        @onnxopt.rule(lambda op, x: op.Split(x, _outputs=2)[::-1])
        def halves(op, x):
            return op.Slice(x, [2], [4], [1]), op.Slice(x, [0], [2], [1])

        body = "a, b = Split<axis = 1, num_outputs = 2>(x) y = Sub(a, b)"
        model = onnxopt.apply(unary(body, "(float[n,4] x) => (float[n,2] y)"), [halves])
        self.assertEqual(ops(model), ["Slice", "Slice", "Sub"])
        self.assert_close(result(model), X[:, :2] - X[:, 2:])
        surplus = onnxopt.rule(lambda op, x: op.Relu(x), name="r")(lambda op, x: (x, x))
        self.assertRaisesRegex(TypeError, "returns 2 values", onnxopt.apply, CHAIN, surplus)

    def test_axes_match_as_an_attribute_or_an_input(self):
        @onnxopt.rule(lambda op, x, a: op.ReduceMax(op.ReduceMax(x, axes=[0]), axes=a))
        def merge(op, x, a):
            return op.ReduceMax(x, axes=[0, *a])

        for opset in (13, 18):
            for first, count in (([0], 1), ([1], 2)):
                model = onnxopt.load(text("g (float[n,4] x) => (float y) { y = Abs(x) }", opset))
                op = onnxopt.Builder(model.graph)
                model.graph.outputs = [
                    op.ReduceMax(op.ReduceMax(*model.inputs, axes=first), axes=1)
                ]
                self.assertEqual(ops(onnxopt.apply(model, merge)).count("ReduceMax"), count)

    def test_it_applies_inside_graphs_and_can_copy_its_root(self):
        @onnxopt.rule(lambda op, x: op.Neg(op.Abs(x)))
        def swap(op, x):
            return op.Relu(op.like(op.root, x))

        self.assertEqual(ops(onnxopt.apply(BRANCH, swap)), ["If", "Neg", "Relu", "Sin"])

    def test_what_a_declining_rule_has_built_goes(self):
        @onnxopt.rule(lambda op, x: op.Relu(x))
        def hesitant(op, x):
            op.Sin(x + 1)
            op.decline("not today")

        self.assertEqual(
            str(onnxopt.apply(CHAIN, hesitant)), str(onnxopt.apply(CHAIN, "normalize"))
        )
        self.assertIn("hesitant at node 'relu' (Relu): not today", explanation(CHAIN, hesitant))

    def test_faults_name_the_rule_and_the_node(self):
        def fails(action, kind, cause):
            rule = onnxopt.rule(lambda op, x: op.Relu(x), name="faulty")(action)
            with self.assertRaises(kind) as caught:
                onnxopt.apply(CHAIN, rule)
            said = " ".join([str(caught.exception), *getattr(caught.exception, "__notes__", ())])
            self.assertRegex(said, cause)

        fails(lambda op, x: 1 / 0, ZeroDivisionError, "rule 'faulty' at node 'relu'")
        fails(lambda op, x: op.Shape(x), onnxopt.Error, "rule 'faulty'.*replacement is int64")
        fails(lambda op, x: op.Rellu(x), onnxopt.Error, "rule 'faulty'.*Rellu")
        fails(lambda op, x: op.Relu(x), InvalidError, "do not come to rest.*faulty")

    def test_mistakes_in_a_definition_show_at_once(self):
        for pattern, action, cause in [
            (lambda op, x: x, lambda op, x: x, "returns a node"),
            (lambda op, x: op.Relu(x), lambda op, y: y, "no parameter y"),
            (lambda op, x: op.Relu(x) if x else x, lambda op: None, "cannot branch"),
            (lambda op, x: (op.Relu(x), op.Abs(x)), lambda op: None, "from one node"),
            (lambda op, x: op.Relu(x), lambda x: x, "must be `op`"),
        ]:
            self.assertRaisesRegex(TypeError, cause, onnxopt.rule(pattern, name="r"), action)
        with self.assertWarnsRegex(onnxopt.OnnxOptWarning, "no operator Rleu"):
            onnxopt.rule(lambda op, x: op.Rleu(x), name="r")(lambda op: None)
        twins = [onnxopt.rule(lambda op, x: -x, name="r")(lambda op: None) for _ in range(2)]
        self.assertRaisesRegex(InvalidError, "twice", onnxopt.lower, CHAIN, extensions=twins)
        self.assertRaisesRegex(TypeError, "decorate", onnxopt.lower, CHAIN, extensions=print)


class PassTest(Case):
    def test_it_edits_and_tells(self):
        @onnxopt.model_pass
        def soften(model, context, *, slope=0.5, tell_all=False):
            for node in model.nodes:
                if node.op == "Relu":
                    node.replace(onnxopt.Builder(node).LeakyRelu(node.inputs[0], alpha=slope))
                    context.count("softened")
            context.note(f"{slope} {tell_all}")
            context.warn("careful")

        with self.assertWarnsRegex(onnxopt.OnnxOptWarning, "careful"):
            lowered = onnxopt.lower(CHAIN, extensions=soften)
            named = onnxopt.lower(CHAIN, extensions=soften, passes="soften{slope=2,tell-all=true}")
        self.assertEqual(lowered.statistics["soften.softened"], 1)
        self.assert_close(result(lowered, "sim"), -np.where(X > 0, X, X / 2) * [1, 2, 3, 4])
        self.assertEqual(named.notes, ["2.0 True"])

    def test_simplify_runs_it_and_it_must_edit_in_place(self):
        returns = onnxopt.model_pass(name="p", before="simplify")(lambda model: model.to_bytes())
        self.assertRaisesRegex(TypeError, "in place", onnxopt.simplify, CHAIN, extensions=returns)

    def test_a_late_one_reads_the_plan_and_cannot_edit(self):
        seen = []

        @onnxopt.model_pass(before="verify-plan")
        def late(model):
            seen.extend(node.plan.side for node in model.nodes)
            self.assertRaises(onnxopt.RefusedError, model.nodes[0].set_input, 0, None)

        onnxopt.lower(CHAIN, extensions=late, placement="gpu-first")
        self.assertIn("gpu", seen)

    def test_its_handles_work_only_there(self):
        kept = []

        @onnxopt.model_pass
        def keep(model):
            kept.extend([model, model.nodes[0]])
            thread = threading.Thread(target=lambda: kept.append(repr(kept[1])))
            thread.start()
            thread.join()
            kept.append(model.copy())

        onnxopt.lower(CHAIN, extensions=keep)
        model, node, from_thread, copy = kept
        self.assertEqual((from_thread, len(copy.nodes)), ("<stale Node>", 3))
        for use in (lambda: node.op, lambda: model.nodes, model.to_bytes):
            self.assertRaisesRegex(StaleError, "only there", use)

    def test_one_that_uses_itself_is_stopped(self):
        @onnxopt.model_pass
        def again(model):
            onnxopt.apply(model, again)

        self.assertRaisesRegex(InvalidError, "nested more than", onnxopt.apply, CHAIN, again)


class OperatorTest(Case):
    def test_an_expansion_gives_shapes_and_results_on_each_device(self):
        source = unary("a = my.Cap<limit = 2.0>(x) y = my.Cap(a)")
        self.assertIsNone(onnxopt.load(source).value("a").shape)
        model = onnxopt.load(source, extensions=cap)
        self.assertEqual(model.value("a").shape, model.inputs[0].shape)
        lowered = onnxopt.lower(model, placement="gpu-first", dims={"n": 2})
        self.assertEqual(
            {node.plan.side for node in lowered.nodes if node.op != "HostWait"}, {"gpu"}
        )
        for each, device in ((model, "cpu"), (pickle.loads(pickle.dumps(model)), "sim")):
            self.assert_close(result(each, device), np.tanh(np.tanh(X / 2) * 2))

    def test_half_precision_and_several_outputs(self):
        @onnxopt.operator("my:Halves")
        def halves(op, x, bias=None):
            return op.Split(x if bias is None else x + bias, axis=-1, num_outputs=2, _outputs=2)

        source = unary("a, b = my.Halves(x) y = Sub(a, b)", "(float16[n,4] x) => (float16[n,2] y)")
        model = onnxopt.load(source, extensions=halves)
        self.assertEqual(model.value("b").type, "float16[n,2]")
        half = X.astype(np.float16)
        self.assert_close(result(model, x=half), half[:, :2] - half[:, 2:])

    def test_a_shape_rule_a_kernel_and_a_target(self):
        kept = []

        @onnxopt.shape_rule("my:Twice")
        def twice_shape(x, *, axis=0):
            if axis != 0:
                raise InvalidError("only axis 0 will do")
            return Fact(x.dtype, x.shape and (2 * x.shape[0], *x.shape[1:]))

        @onnxopt.kernel("my:Twice")
        def twice(x, *, axis=0):
            kept.append(x)
            return np.concatenate([x, x], axis)

        signature = "(float[n,4] x) => (float[?,4] y)"
        model = onnxopt.load(
            unary("a = Abs(x) b = my.Twice(a) y = Neg(b)", signature),
            extensions=[twice_shape, twice],
        )
        self.assertEqual(model.value("b").type, "float[2*n,4]")
        session = onnxopt.Session(model, device="sim", placement="gpu-first")
        for x in (X, 2 * X):
            self.assert_close(session.run(None, {"x": x})[0], -abs(np.concatenate([x, x])))
        self.assert_close(kept[0], abs(X))

        board = onnxopt.Target("board", vendor="Example", ops={"my:Twice": "float"})
        lowered = onnxopt.lower(model, target=board, placement="gpu-first")
        self.assertEqual(
            [n.op for n in lowered.nodes if n.plan.reason == "it has a kernel"], ["Twice"]
        )
        with self.assertRaisesRegex(InvalidError, "Twice.*only axis 0"):
            onnxopt.lower(unary("y = my.Twice<axis = 1>(x)", signature), extensions=twice_shape)

    def test_an_expression_fuses(self):
        @onnxopt.kernel("my:Cube", elementwise=True, expression="$0 * $0 * $0")
        def cube(x):
            return x**3

        source = unary("a = Abs(x) b = my.Cube(a) y = Neg(b)")
        lowered = onnxopt.lower(source, extensions=cube, placement="gpu-first")
        self.assertEqual(sum(op.startswith("Fused") for op in ops(lowered)), 1, ops(lowered))
        self.assert_close(result(lowered, "sim"), -(abs(X) ** 3))

    def test_random_nodes_are_not_merged(self):
        draws = iter(range(2))
        draw = onnxopt.kernel("my::Draw", elementwise=True, random=True)(lambda x: x + next(draws))
        model = onnxopt.load(unary("a = my.Draw(x) b = my.Draw(x) y = Sub(b, a)"), extensions=draw)
        self.assert_close(result(model), 1)

    def test_a_kernel_replaces_a_built_in_one(self):
        relu = onnxopt.kernel("Relu")(lambda x: x + 1)
        session = onnxopt.Session(
            text("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }"),
            device="cpu",
            extensions=relu,
        )
        self.assert_close(session.run(None, {"x": X})[0], X + 1)

    def test_a_wrong_kernel_fails_the_run_and_leaves_the_session_usable(self):
        answers = [X.astype(np.float64), X[:1], (), "text", KeyError("k"), X]

        @onnxopt.kernel("my:Wrong", elementwise=True)
        def wrong(x):
            if isinstance(answers[0], Exception):
                raise answers.pop(0)
            return answers.pop(0)

        session = onnxopt.Session(
            unary("a = my.Wrong(x) y = Abs(a)"), device="cpu", extensions=wrong
        )
        for kind, cause in [
            (InvalidError, r"gives a double\[2,4\].*must be float\[2,4\]"),
            (InvalidError, r"gives a float\[1,4\]"),
            (InvalidError, "gives no output 0"),
            (TypeError, "returns an array"),
            (KeyError, "k"),
        ]:
            self.assertRaisesRegex(kind, cause, session.run, None, {"x": X})
        self.assert_close(session.run(None, {"x": X})[0], abs(X))

    def test_a_shape_rule_cannot_edit_or_reuse_sizes(self):
        state = {}

        @onnxopt.shape_rule("my:Meddle")
        def meddle(x):
            return state["act"](x)

        model = onnxopt.load(unary("a = my.Meddle(x) y = Abs(a)"), extensions=meddle)
        value, size = model.value("a"), onnxopt.load(CHAIN).inputs[0].shape[0]
        state["act"] = lambda x: model.graph.prune()
        self.assertRaisesRegex(onnxopt.RefusedError, "being changed", lambda: value.shape)
        state["act"] = lambda x: Fact(x.dtype, [size, 4])
        self.assertRaisesRegex(InvalidError, "another call", lambda: value.shape)
        state["act"] = lambda x: x
        self.assertEqual(value.type, "float[n,4]")

    def test_an_expansion_into_itself_is_refused(self):
        for ask in (False, True):

            @onnxopt.operator("my:Loop")
            def loop(op, x, *, ask=int(ask)):
                y = op("my:Loop", x)
                return y if not ask or y.shape else None

            with self.assertRaises(InvalidError):
                onnxopt.Session(unary("y = my.Loop(x)"), device="cpu", extensions=loop)


class FileTest(Case):
    SOURCE = """
        import onnxopt
        from helper_of_rules import NAME

        @onnxopt.rule(lambda op, x: op.Relu(x))
        def soften(op, x):
            "Café."
            return op(NAME, x)

        if __name__ == "__main__":
            raise SystemExit("not as a script")
    """

    def test_as_people_save_it(self):
        self.file("helper_of_rules.py", "NAME = 'Softplus'")
        plain = self.file("rules.py", self.SOURCE).read_bytes()
        latin = b"# coding: latin-1" + plain.decode().encode("latin-1")
        for contents in (plain, b"\xef\xbb\xbf" + plain.replace(b"\n", b"\r\n"), latin):
            simplified = onnxopt.simplify(CHAIN, extensions=self.file("my rules.py", contents))
            self.assertEqual(ops(simplified), ["Softplus", "Mul", "Neg"])

    def test_it_runs_once_for_a_model_and_its_copies(self):
        path = self.file("target.py", "import onnxopt\nt = onnxopt.Target('t', extends='cuda')")
        model = onnxopt.load(CHAIN, extensions=path)
        path.unlink()
        self.assertEqual(onnxopt.lower(model.copy(), target="t").plan.targets, ["t"])

    def test_a_module_pickles_by_its_name(self):
        session = onnxopt.Session(
            unary("y = my.Cap(x)"), extensions=sys.modules[__name__], device="cpu"
        )
        self.assert_close(pickle.loads(pickle.dumps(session)).run(None, {"x": X})[0], np.tanh(X))

    def test_one_that_is_absent_or_empty(self):
        with self.assertRaisesRegex(onnxopt.NotFoundError, "absent.py"):
            onnxopt.lower(CHAIN, extensions="absent.py")
        with self.assertRaisesRegex(InvalidError, "defines no rule"):
            onnxopt.lower(CHAIN, extensions=self.file("empty.py", "x = 1"))
