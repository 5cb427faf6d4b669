"""Edits models at random, through handles that may be stale, of another model or of an ended pass.

Each call must work or raise one of the package's errors, and the model must stay well formed. CI
runs this under AddressSanitizer too. ONNXOPT_SEEDS=FIRST:END runs other seeds.
"""

import collections
import gc
import os
import random
import warnings

import numpy as np
from api.common import BRANCH, CHAIN, Case, X, text

import onnxopt

LOOP = text(
    """loop (float[n,4] x) => (float[n,4] y, float[3,n,4] all) <int64 three = {3}> {
  y, all = Loop(three, , x) <body = body (int64 i, bool c, float[n,4] v)
      => (bool d, float[n,4] w, float[n,4] s) {
    d = Identity(c)
    w = local.Twice(v)
    s = my.Soft(x)
  }>
}
<domain: "local", opset_import: ["" : 18]>
Twice (a) => (b) { b = Add(a, a) }""",
    domains=', "local" : 1, "my" : 1',
)
OPS = "Relu Abs Neg Add Mul Sum Where Shape Reshape Concat Split Cast If Loop Constant Identity"
OPS += " MatMul Softmax Transpose my:Soft my:Plain my:Unknown local:Twice"
ATTRIBUTES = "axis axes to perm value then_branch else_branch body num_outputs other".split()
DATA = [0, 1, -1, 7, 2**40, 0.5, "text", [], [0], [1, 0], [0.5], X, np.float16, np.array(["s"])]


class Editor:
    """Keeps every handle that it has ever seen."""

    def __init__(self, seed, tally):
        self.random = random.Random(seed)
        self.tally = tally
        self.models, self.graphs, self.nodes, self.values = [], [], [], []
        self.depth = 0
        self.definitions = self.define()
        for source in (CHAIN, BRANCH, LOOP):
            self.adopt(onnxopt.load(source, extensions=self.definitions))

    def define(self):
        @onnxopt.operator("my:Soft")
        def soft(op, x, *rest):
            self.values.append(x)
            self.graphs.append(x.graph)
            y = op.Tanh(x)
            self.nodes.append(y.producer)
            self.meddle(0.1)
            return y

        @onnxopt.shape_rule("my:Plain")
        def plain(x, *rest):
            self.meddle(0.3)
            return x

        return [soft, plain]

    def adopt(self, model):
        self.models.append(model)
        self.graphs += [model.graph, *model.functions.values()]
        self.graphs += [graph for node in model.nodes for graph in node.graphs]
        self.nodes += model.nodes + [n for body in model.functions.values() for n in body.nodes]
        self.values += model.values

    def pick(self, pool):
        return self.random.choice(pool[-12:] if self.random.random() < 0.7 else pool)

    def near(self, part):
        """Mostly a value that has a chance of being accepted."""
        if self.random.random() < 0.25:
            return self.pick(self.values)
        graph = part if isinstance(part, onnxopt.Graph) else part.graph
        if graph.parent and self.random.random() < 0.3:
            graph = graph.parent.graph
        outputs = [value for node in graph.nodes for value in node.outputs if value]
        return self.random.choice([*graph.inputs, *graph.weights, *outputs] or self.values)

    def add(self):
        place = self.pick(self.random.choice([self.nodes, self.graphs]))
        inputs = [
            self.random.choice([None, *DATA[:11]])
            if self.random.random() < 0.15
            else self.near(place)
            for _ in range(self.random.choice([0, 1, 1, 1, 2, 2, 3]))
        ]
        op = onnxopt.Builder(place)
        if self.random.random() < 0.15:
            made = op.like(self.pick(self.nodes), *inputs)
        else:
            name = self.random.choice(OPS.split())
            made = op(name, *inputs, _outputs=self.random.choice([1, 1, 1, 2]))
        for value in filter(None, made if isinstance(made, tuple) else [made]):
            self.values.append(value)
            self.nodes.append(value.producer)

    def within(self):
        """Goes on editing from inside a pass, a rule or a check."""

        @onnxopt.model_pass
        def in_pass(model):
            self.adopt(model)
            self.meddle(1, 15)

        def check(value):
            self.values.append(value)
            self.meddle(0.3)
            return True

        budget = iter(range(6))

        @onnxopt.rule(lambda op, x: op("Relu Neg Abs Add Mul If Loop", op.check(x, check), ...))
        def in_rule(op, x):
            if next(budget, None) is None:
                return None
            self.nodes.append(op.root)
            self.graphs.append(op.root.graph)
            self.meddle(1, 4)
            return self.random.choice([None, True, x, self.pick(self.values)])

        self.adopt(onnxopt.apply(self.pick(self.models), self.random.choice([in_pass, in_rule])))

    def use(self):
        model = self.pick(self.models)
        choice = self.random.randrange(4)
        if choice == 0:
            self.adopt(onnxopt.simplify(model))
        elif choice == 1:
            lowered = onnxopt.lower(model, placement="gpu-first", dims={"n": 2})
            lowered.html()
            self.adopt(lowered)
        elif choice == 2:
            self.adopt(onnxopt.load(model.to_bytes(), extensions=self.definitions))
        elif "Loop" not in str(model):  # An edited one may never end.
            session = onnxopt.Session(model, device=self.random.choice(["cpu", "sim"]))
            feed = {"x": X, "c": np.array(True)}
            session.run(None, {port.name: feed.get(port.name, X) for port in session.get_inputs()})

    def read(self):
        part = self.pick(self.random.choice([self.nodes, self.values, self.graphs]))
        names = [name for name, member in vars(type(part)).items() if isinstance(member, property)]
        repr(getattr(part, self.random.choice(names)))

    def step(self):
        pick, choose = self.pick, self.random.choice
        node, value, graph = pick(self.nodes), pick(self.values), pick(self.graphs)
        shape = choose([None, [], ["n", 4], [2, None], [0]])
        actions = {
            "add": (6, self.add),
            "read": (8, self.read),
            "replace": (3, lambda: node.replace(*(self.near(node) for _ in node.outputs))),
            "erase": (3, node.erase),
            "set_input": (
                2,
                lambda: node.set_input(choose([0, 0, 1, 4]), choose([None, self.near(node)])),
            ),
            "set_attribute": (
                2,
                lambda: node.set_attribute(choose(ATTRIBUTES), choose([None, *DATA])),
            ),
            "add_graph": (1, lambda: self.graphs.append(node.add_graph(choose(ATTRIBUTES)))),
            "replace_uses": (2, lambda: value.replace_uses(self.near(value), but=[node])),
            "weight": (1, lambda: setattr(value, "weight", np.asarray(choose(DATA[:12])))),
            "declare": (0.5, lambda: value.declare(choose([np.float32, np.int64, bool]), shape)),
            "rename": (
                0.3,
                lambda: setattr(choose([node, value]), "name", f"n{self.random.random()}"),
            ),
            "outputs": (
                1.5,
                lambda: setattr(
                    graph, "outputs", [self.near(graph) for _ in range(choose([0, 1, 1, 2]))]
                ),
            ),
            "add_input": (
                0.5,
                lambda: self.values.append(
                    graph.add_input(f"i{len(self.values)}", np.float32, shape)
                ),
            ),
            "remove_input": (0.5, lambda: graph.remove_input(self.near(graph))),
            "prune": (1, graph.prune),
            "within": (0.6 * (self.depth < 2), self.within),
            "use": (0.8 * (self.depth < 2), self.use),
        }
        (name,) = self.random.choices(list(actions), [weight for weight, _ in actions.values()])
        try:
            actions[name][1]()
            self.tally[name] += 1
        except onnxopt.Error as error:
            self.tally[type(error).__name__] += 1
        except TypeError as error:
            # An edited node need not suit its definition.
            if "argument" not in str(error):
                raise

    def meddle(self, chance, steps=3):
        if self.depth < 3 and self.random.random() < chance:
            self.depth += 1
            try:
                for _ in range(steps):
                    self.step()
            finally:
                self.depth -= 1


class RandomEditsTest(Case):
    def test_nothing_crashes_and_models_stay_well_formed(self):
        self.enterContext(warnings.catch_warnings(action="ignore", category=onnxopt.OnnxOptWarning))
        tally = collections.Counter()
        for seed in range(*map(int, os.environ.get("ONNXOPT_SEEDS", "0:150").split(":"))):
            with self.subTest(seed=seed):
                editor = Editor(seed, tally)
                for _ in range(300):
                    editor.step()
                for model in editor.models:
                    self.check_order(model)
                del editor.models[:]
                gc.collect(0)
                editor.models.append(onnxopt.load(CHAIN))
                editor.meddle(1, 30)
        for outcome in ("add", "replace", "erase", "within", "use", "StaleError", "RefusedError"):
            self.assertGreater(tally[outcome], 20, tally)

    def check_order(self, model):
        def check(graph, visible):
            visible = visible | {*graph.inputs, *graph.weights, None}
            for node in graph.nodes:
                self.assertLessEqual(set(node.inputs), visible)
                for inner in node.graphs:
                    check(inner, visible)
                visible |= set(node.outputs)
            self.assertLessEqual(set(graph.outputs), visible)

        try:
            graph = model.graph
        except onnxopt.StaleError:
            return
        check(graph, set())
