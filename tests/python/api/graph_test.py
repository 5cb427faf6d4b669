"""Inspecting and editing a model's nodes and values."""

import copy
import gc
import threading
from functools import partial

import numpy as np
from api.common import BRANCH, CHAIN, Case, X, ops, result, text

import onnxopt
from onnxopt import Builder, InvalidError, RefusedError, StaleError


class InspectTest(Case):
    def test_nodes_values_and_shapes(self):
        model = onnxopt.load(CHAIN)
        scale = model.node("scale")
        self.assertEqual(ops(model), ["Relu", "Mul", "Neg"])
        self.assertEqual([value.name for value in model.values], ["x", "w", "a", "b", "y"])
        self.assertEqual(scale.inputs[0].producer, model.node("relu"))
        self.assertEqual(scale.output.readers, [model.node("neg")])
        self.assertEqual((scale.output.type, scale.output.dtype), ("float[n,4]", np.float32))
        self.assertEqual(scale.output.shape, model.inputs[0].shape)
        rows, columns = scale.output.shape
        self.assertEqual((str(rows * columns), (rows * 2) // 2, columns), ("4*n", rows, 4))
        self.assertEqual(scale.inputs[1].constant.tolist(), [1, 2, 3, 4])
        self.assertEqual((scale.output.constant, scale.plan, model.plan), (None, None, None))
        self.assertEqual((model.opsets, scale.opset), ({"": 18}, 18))

    def test_attributes_have_defaults_and_graphs(self):
        model = onnxopt.load(text("g (float[2] x) => (float[2] y) { y = Selu<alpha = 2.0>(x) }"))
        (node,) = model.nodes
        self.assertEqual(node.attributes, {"alpha": 2.0})
        self.assertAlmostEqual(node.attribute("gamma"), 1.0507, 4)
        with self.assertRaises(TypeError):
            node.attributes["alpha"] = 3
        branch = onnxopt.load(BRANCH)
        then = branch.node("if").attribute("then_branch")
        self.assertEqual((then.nodes, then.parent), ([branch.node("inner")], branch.node("if")))

    def test_the_plan_agrees_with_the_report(self):
        lowered = onnxopt.lower(CHAIN, placement="gpu-first", pins={"op:Mul": "cpu"}, dims={"n": 2})
        report = lowered.report()
        self.assertEqual(
            [(node.name, node.plan.target, node.plan.reason) for node in lowered.nodes],
            [(row["name"], row["target"], row["reason"]) for row in report["nodes"]],
        )
        for row in report["buffers"]:
            plan = lowered.value(row["value"]).plan
            self.assertEqual((plan.offset, plan.bytes), (row["offset"], row["bytes"]), row)
        self.assertEqual((lowered.plan.stage, lowered.plan.vendor), ("planned", "AMD"))

    def test_a_weight_is_a_read_only_view_that_outlives_its_model(self):
        model = onnxopt.load(CHAIN)
        first, second = model.value("w").weight, model.copy().value("w").weight
        self.assertTrue(np.shares_memory(first, second))
        with self.assertRaises(ValueError):
            first.flags.writeable = True
        del model, second
        gc.collect()
        self.assertEqual(first.tolist(), [1, 2, 3, 4])

    def test_names_that_are_not_utf8_come_back_unchanged(self):
        data = onnxopt.load(CHAIN).to_bytes().replace(b"relu", b"r\xff\xfeu")
        model = onnxopt.load(data)
        model.nodes[0].name += ""
        self.assertEqual(model.to_bytes(), data)


class EditTest(Case):
    def setUp(self):
        super().setUp()
        self.model = onnxopt.load(CHAIN)
        self.relu, self.scale, self.neg = self.model.nodes
        self.x = self.model.inputs[0]

    def test_replacing_a_node_keeps_the_name_of_an_output(self):
        with Builder(self.neg) as op:
            total = op.ReduceSum(self.x, axes=[1])
            self.assertEqual(total.type, "float[n,1]")
            self.neg.replace(op.Clip(self.scale.output * 0.5, 0, 2) - total)
        self.assertEqual(self.model.outputs[0].name, "y")
        expected = np.clip(np.maximum(X, 0) * [1, 2, 3, 4] / 2, 0, 2) - X.sum(1, keepdims=True)
        self.assert_close(result(self.model), expected)

    def test_numbers_take_the_type_that_the_operator_wants(self):
        with Builder(self.model.graph) as op:
            half = op.Cast(self.x, to=np.float16)
            types = [
                half * 2,
                op.Where(op.Less(half, 0), 0, half),
                op.Reshape(half, [-1]),
                op.Gather(half, 0),
                op.Shape(half) + 1,
                op.LeakyRelu(half, alpha=1),
                np.ones(4, np.float16) + half,
            ]
            self.assertEqual(
                [value.type for value in types],
                ["float16[n,4]"] * 2
                + ["float16[4*n]", "float16[4]", "int64[2]"]
                + ["float16[n,4]"] * 2,
            )
            self.assertIs(type(types[5].producer.attribute("alpha")), float)
            with self.assertRaisesRegex(InvalidError, "0.5 cannot be int64"):
                op.Shape(half) * 0.5
        with self.assertRaisesRegex(TypeError, "say where"):
            half * 2

    def test_shapes_follow_edits(self):
        self.x.declare(np.float32, [3, 4])
        self.assertEqual(self.neg.output.shape, (3, 4))
        self.model.value("w").weight = np.ones((5, 1, 4), np.float32)
        self.assertEqual(self.neg.output.shape, (5, 3, 4))

    def test_a_writable_array_is_copied_and_a_large_read_only_one_shared(self):
        array = np.zeros(1 << 16, np.float32)
        op = Builder(self.model.graph)
        self.assertFalse(np.shares_memory(op.constant(array).weight, array))
        view = array[:]
        view.flags.writeable = False
        self.assertFalse(np.shares_memory(op.constant(view).weight, array))
        array.flags.writeable = False
        self.assertTrue(np.shares_memory(op.constant(array).weight, array))

    def test_an_erased_part_raises(self):
        output, weight = self.scale.output, self.model.value("w")
        self.scale.replace(self.relu.output)
        self.model.graph.prune()
        for use in (lambda: self.scale.op, lambda: output.shape, lambda: weight.weight):
            self.assertRaisesRegex(StaleError, "erased", use)
        self.assertRaises(StaleError, self.neg.set_input, 0, output)
        self.assertRaises(StaleError, Builder(self.scale).Relu, self.x)
        self.assertEqual((self.scale.is_erased, repr(self.scale)), (True, "<stale Node>"))
        self.assertIn(self.scale, {self.scale})

    def test_a_part_keeps_its_model_alive(self):
        node = onnxopt.load(CHAIN).nodes[1]
        gc.collect()
        self.assertEqual(node.inputs[0].producer.op, "Relu")

    def test_an_edit_that_would_break_the_model_changes_nothing(self):
        before = self.model.to_bytes()
        stranger = onnxopt.load(CHAIN).inputs[0]
        for edit, cause in [
            (lambda: self.relu.set_input(0, self.neg.output), "not written before"),
            (lambda: self.relu.set_input(0, self.relu.output), "not written before"),
            (lambda: self.x.replace_uses(self.scale.output), "not written before"),
            (lambda: self.relu.set_input(0, stranger), "another model"),
            (lambda: self.relu.set_input(-1, self.x), "no input -1"),
            (self.relu.erase, "is read, by node 'scale'"),
            (lambda: self.relu.replace(self.relu.output), "its own output"),
            (lambda: self.relu.replace(None), "no replacement"),
            (lambda: self.model.graph.remove_input(self.x), "still read"),
            (lambda: Builder(self.relu)("onnxopt:HostWait"), "names no operator"),
            (lambda: self.relu.set_attribute("a", {}), "cannot be an attribute"),
        ]:
            self.assertRaisesRegex(InvalidError, cause, edit)
            self.assertEqual(self.model.to_bytes(), before)

    def test_a_value_inside_a_graph_stays_there(self):
        model = onnxopt.load(BRANCH)
        inner = model.node("inner")
        with self.assertRaisesRegex(InvalidError, "inside a graph"):
            model.node("other").set_input(0, inner.output)
        with self.assertRaisesRegex(InvalidError, "not written before"):
            inner.set_input(0, model.outputs[0])
        model.graph.outputs = [model.value("a")]
        model.graph.prune()
        self.assertRaises(StaleError, lambda: inner.graph)

    def test_building_an_if(self):
        flag = self.model.graph.add_input("flag", bool, [])
        choice = Builder(self.model.graph).If(flag)
        for attribute, op in (("then_branch", "Sin"), ("else_branch", "Cos")):
            branch = choice.producer.add_graph(attribute)
            branch.outputs = [Builder(branch)(op, self.x)]
        self.model.graph.outputs = [choice]
        self.assert_close(result(self.model, "sim", x=X, flag=np.array(False)), np.cos(X))

    def test_many_nodes_go_before_one_and_keep_their_order(self):
        value = self.relu.output
        with Builder(self.scale) as op:
            for _ in range(70_000):  # More than fit between two positions.
                value = op.Abs(value)
        self.scale.set_input(0, value)
        with self.assertRaisesRegex(InvalidError, "not written before"):
            self.model.graph.nodes[-4].set_input(0, value)

    def test_a_lowered_model_is_edited_through_its_plain_copy(self):
        lowered = onnxopt.lower(CHAIN, placement="gpu-first")
        self.assertRaisesRegex(RefusedError, "lowered", lowered.nodes[0].set_attribute, "a", 1)
        plain = lowered.plain()
        plain.nodes[0].name = "first"
        self.assertEqual(ops(plain), ["Relu", "Mul", "Neg"])

    def test_a_repeated_name_is_refused_where_the_model_is_used(self):
        self.relu.output.name = "b"
        for use in (self.model.to_bytes, self.model.copy, lambda: onnxopt.lower(self.model)):
            self.assertRaisesRegex(InvalidError, "written twice", use)

    def test_edits_get_the_check_that_follows_a_pass(self):
        for mistake, cause in [
            (lambda op, x: op.LeakyRelu(x, alpah=0.5), "alpah"),
            (lambda op, x: op.Clip(x, min=0), "min"),
            (lambda op, x: op.Rleu(x), "Rleu"),
            (lambda op, x: op.Mul(x, np.ones(4)), "mix float and double"),
        ]:
            model = onnxopt.load(CHAIN)
            wrong = mistake(Builder(model.graph), model.inputs[0])
            for use in (model.to_bytes, partial(onnxopt.Session, model)):
                self.assertRaisesRegex(InvalidError, f"the edited model: .*{cause}", use)
            wrong.producer.erase()
            self.assertEqual(ops(model.copy()), ["Relu", "Mul", "Neg"])

    def test_literals_and_comparisons(self):
        with Builder(self.model.graph) as op:
            self.assertEqual(op.Where(op.Less(self.x, 0), 1, 0.5).type, "float[n,4]")
            self.assertEqual(op.Reshape(op.ReduceMax(self.x), []).type, "float[]")
            self.assertEqual(op.ReduceMax(self.x, axes=1).producer.attribute("axes"), [1])
            self.assertEqual(op.Split(self.x, _outputs=2)[0].producer.attribute("num_outputs"), 2)
            self.assertRaisesRegex(InvalidError, "op.Shape", op.Reshape, self.x, self.x.shape)
            self.assertRaisesRegex(TypeError, "op.Equal", lambda: self.x == 0)
        self.assertEqual(copy.deepcopy(self.x.shape), self.x.shape)

    def test_no_thread_edits_a_model_that_another_is_lowering(self):
        errors = []

        def edit():
            try:
                self.neg.name = "renamed"
            except RefusedError as error:
                errors.append(error)

        @onnxopt.model_pass
        def meanwhile(model):
            thread = threading.Thread(target=edit)
            thread.start()
            thread.join()

        onnxopt.lower(self.model, extensions=meanwhile)
        self.assertEqual((len(errors), self.neg.name), (1, "neg"))
