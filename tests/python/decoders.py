"""Small decoders, one for each way in which exporters write a cache, and talks with them."""

from dataclasses import dataclass

import numpy as np
from contrib.reference import run_reference
from onnx import TensorProto, helper, numpy_helper

WORDS = 50
STATE = {"past*": "present*"}


@dataclass
class Decoder:
    """`form` says how a layer extends its cache, and is the name of a method."""

    form: str
    opset: int = 18
    dtype: type = np.float32
    heads: int = 4
    groups: int = 2
    head: int = 16
    layers: int = 2
    room: int | None = None  # Of a cache of fixed size.
    bits: int | None = None  # Of packed weights.
    options: tuple = ()

    def __post_init__(self):
        self.random = np.random.default_rng(1)
        self.kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        self.nodes, self.weights, self.inputs, self.outputs = [], [], {}, []
        self.width, self.names = self.heads * self.head, 0
        self.input("tokens", TensorProto.INT64, "batch", "new")
        x = self.op("Gather", self.real(WORDS, self.width), "tokens")
        for layer in range(self.layers):
            y = getattr(self, self.form)(self.norm(x), layer)
            x = self.op("Add", x, self.linear(y, self.width, self.width))
            y = self.norm(x)
            gate = self.linear(y, self.width, 96)
            gate = self.op("Mul", gate, self.op("Sigmoid", gate))
            y = self.op("Mul", gate, self.linear(y, self.width, 96))
            x = self.op("Add", x, self.linear(y, 96, self.width))
        # A wrong `pick` fails a run when every cache has been written.
        y = self.linear(self.norm(x), self.width, WORDS)
        self.op("Gather", y, self.input("pick", TensorProto.INT64, WORDS), axis=2, out=["logits"])
        logits = helper.make_tensor_value_info("logits", self.kind, ["batch", "new", WORDS])
        graph = helper.make_graph(
            self.nodes, self.form, self.inputs.values(), [logits, *self.outputs], self.weights
        )
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, ir_version=10, opset_imports=imports)

    def input(self, name, kind, *shape):
        self.inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def op(self, kind, *inputs, out=None, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.names += 1
        out = out or [f"v{self.names}"]
        domain = (
            "com.microsoft"
            if kind in ("GroupQueryAttention", "MatMulNBits", "MultiHeadAttention")
            else ""
        )
        self.nodes.append(helper.make_node(kind, names, out, domain=domain, **attributes))
        return out[0]

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def real(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def linear(self, x, depth, columns):
        if self.bits is None:
            return self.op("MatMul", x, self.real(depth, columns, scale=depth**-0.5))
        levels = self.random.integers(0, 256, (columns, depth // 32, 4 * self.bits), np.uint8)
        scales = self.real(columns * depth // 32, scale=depth**-0.5 / 2**self.bits * 3)
        return self.op(
            "MatMulNBits", x, levels, scales, K=depth, N=columns, bits=self.bits, block_size=32
        )

    def norm(self, x):
        wide = self.op("Cast", x, to=TensorProto.FLOAT)
        square = self.op("Pow", wide, np.float32(2))
        mean = self.op("ReduceMean", square, [-1])
        root = self.op("Sqrt", self.op("Add", mean, np.float32(1e-5)))
        unit = self.op("Cast", self.op("Mul", wide, self.op("Reciprocal", root)), to=self.kind)
        return self.op("Mul", 1 + self.real(self.width, scale=0.1), unit)

    def cache(self, name, *shape):
        shape = shape or ("batch", self.groups, self.room or "past", self.head)
        later = ["total" if size == "past" else size for size in shape]
        self.outputs.append(helper.make_tensor_value_info(f"present{name}", self.kind, later))
        return self.input(f"past{name}", self.kind, *shape), f"present{name}"

    def project(self, x, split=True):
        counts = (self.heads, self.groups, self.groups)
        parts = [self.linear(x, self.width, count * self.head) for count in counts]
        if not split:
            return parts
        shaped = [
            self.op("Reshape", y, [0, 0, n, self.head]) for y, n in zip(parts, counts, strict=True)
        ]
        return [self.op("Transpose", y, perm=[0, 2, 1, 3]) for y in shaped]

    def join(self, y):
        return self.op("Reshape", self.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, self.width])

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def angles(self, copies):
        angles = np.outer(np.arange(600), 100 ** -np.linspace(0, 1, self.head // 2))
        return [np.tile(f(angles), copies).astype(self.dtype) for f in (np.cos, np.sin)]

    def attend(self, q, k, v, mask):
        def repeat(x):
            sizes = [
                self.size(x, [0]),
                [self.groups, self.heads // self.groups],
                self.size(x, [2]),
                [self.head],
            ]
            wide = self.op(
                "Expand", self.op("Unsqueeze", x, [2]), self.op("Concat", *sizes, axis=0)
            )
            return self.op("Reshape", wide, [0, self.heads, -1, self.head])

        scores = self.op("MatMul", q, self.op("Transpose", repeat(k), perm=[0, 1, 3, 2]))
        scores = self.op("Add", self.op("Mul", scores, self.dtype(self.head**-0.5)), mask)
        return self.join(self.op("MatMul", self.op("Softmax", scores, axis=-1), repeat(v)))

    def positions(self, past):
        """Those of the new tokens, and the mask that follows from them."""
        earlier = self.size(past, 2)
        total = self.op("Add", earlier, self.size("tokens", 1))
        new = self.op("Range", earlier, total, 1)
        seen = self.op("LessOrEqual", self.op("Range", 0, total, 1), self.op("Unsqueeze", new, [1]))
        return new, self.op("Where", seen, self.dtype(0), self.dtype(-6e4))

    def concat(self, x, layer):
        (keys, more_keys), (values, more_values) = self.cache(f"{layer}k"), self.cache(f"{layer}v")
        new, mask = self.positions("past0k")
        cos, sin = (self.op("Gather", table, new) for table in self.angles(2))

        def rotate(y):
            low = self.op("Slice", y, [0], [self.head // 2], [3])
            high = self.op("Slice", y, [self.head // 2], [2**63 - 1], [-1])
            turned = self.op("Concat", self.op("Neg", high), low, axis=-1)
            return self.op("Add", self.op("Mul", y, cos), self.op("Mul", turned, sin))

        q, k, v = self.project(x)
        self.op("Concat", keys, rotate(k), axis=-2, out=[more_keys])
        self.op("Concat", values, v, axis=2, out=[more_values])
        return self.attend(rotate(q), more_keys, more_values, mask)

    def grouped(self, x, layer):
        (keys, more_keys), (values, more_values) = self.cache(f"{layer}k"), self.cache(f"{layer}v")
        mask = self.input("mask", TensorProto.INT64, "batch", "total")
        if layer == 0:
            last = self.op("Sub", self.op("ReduceSum", mask, [1], keepdims=0), 1)
            self.lengths = [
                self.op("Cast", n, to=TensorProto.INT32) for n in (last, self.size(mask, 1))
            ]
            self.tables = [self.constant(table) for table in self.angles(1)]
        options = dict(self.options)
        qkv = self.project(x, split=False)
        if options.pop("packed", False):
            qkv = [self.linear(x, self.width, (self.heads + 2 * self.groups) * self.head), "", ""]
        return self.op(
            "GroupQueryAttention",
            *qkv,
            keys,
            values,
            *self.lengths,
            *self.tables,
            out=[f"attended{layer}", more_keys, more_values],
            num_heads=self.heads,
            kv_num_heads=self.groups,
            **{"do_rotary": 1} | options,
        )

    def attention(self, x, layer):
        (keys, more_keys), (values, more_values) = self.cache(f"{layer}k"), self.cache(f"{layer}v")
        options = dict(self.options)
        out = [f"attended{layer}", more_keys, more_values]
        if options.pop("packed", False):
            options |= {"q_num_heads": self.heads, "kv_num_heads": self.groups}
            return self.op(
                "Attention",
                *self.project(x, False),
                "",
                keys,
                values,
                out=out,
                is_causal=1,
                **options,
            )
        new, mask = self.positions("past0k")
        new = self.op("Expand", new, self.op("Shape", "tokens"))
        q, k, v = self.project(x)
        q, k = (self.op("RotaryEmbedding", y, *self.angles(1), new, **options) for y in (q, k))
        return self.join(self.op("Attention", q, k, v, mask, keys, values, out=out))

    def multi_head(self, x, layer):
        (keys, more_keys), (values, more_values) = self.cache(f"{layer}k"), self.cache(f"{layer}v")
        return self.op(
            "MultiHeadAttention",
            *self.project(x, False),
            "",
            "",
            "",
            keys,
            values,
            out=[f"attended{layer}", more_keys, more_values],
            num_heads=self.heads,
            unidirectional=1,
        )

    def scatter(self, x, layer):
        (keys, more_keys), (values, more_values) = self.cache(f"{layer}k"), self.cache(f"{layer}v")
        at = self.input("at", TensorProto.INT64, "batch")
        q, k, v = self.project(x)
        self.op("TensorScatter", keys, k, at, out=[more_keys], **dict(self.options))
        self.op("TensorScatter", values, v, at, out=[more_values], **dict(self.options))
        filled = self.op("Min", self.op("Add", at, self.size("tokens", 1)), self.room)
        return self.join(self.op("Attention", q, more_keys, more_values, "", "", "", filled))

    def merged(self, x, layer):
        """The first run makes the cache and a value that then stays. Later ones extend it."""
        (keys, more_keys), (values, more_values) = self.cache(f"{layer}k"), self.cache(f"{layer}v")
        kept, still_kept = self.cache(f"{layer}e", "batch", "first", self.width)
        q, k, v = self.project(x)
        outer, branches = self.nodes, []
        for extends in (True, False):
            self.nodes = []
            both = [
                self.op("Concat", *pair, axis=2) if extends else self.op("Identity", pair[1])
                for pair in [(keys, k), (values, v)]
            ]
            y = self.attend(q, *both, self.positions("past0k")[1])
            y = self.op("Add", y, self.op("ReduceMean", kept if extends else x, [1]))
            first = self.op("Identity", np.zeros((0, 1, self.width), self.dtype) if extends else x)
            results = [helper.make_tensor_value_info(n, self.kind, None) for n in (y, *both, first)]
            branches.append(helper.make_graph(self.nodes, f"branch{layer}{extends}", [], results))
        self.nodes = outer
        return self.op(
            "If",
            self.input("extends", TensorProto.BOOL, 1),
            then_branch=branches[0],
            else_branch=branches[1],
            out=[f"attended{layer}", more_keys, more_values, still_kept],
        )

    def rows(self, x, layer):
        """A cache of three axes, of which the old part is read too."""
        past, present = self.cache(layer, "batch", "past", self.width)
        self.op("Concat", past, x, axis=1, out=[present])
        y = self.op("Add", self.op("ReduceMean", present, [1]), self.op("ReduceSum", past, [1]))
        return self.op("Mul", x, self.op("Tanh", y))

    def recurrent(self, x, layer):
        past, present = self.cache(layer, "batch", 1, self.width)
        self.op("Tanh", self.op("Add", past, self.op("ReduceMean", x, [1])), out=[present])
        return self.op("Mul", x, present)

    def feed(self, tokens, earlier):
        """All inputs but the state, after `earlier` tokens."""
        batch, new = tokens.shape
        feed = {
            "tokens": tokens,
            "pick": np.arange(WORDS),
            "mask": np.ones((batch, earlier + new), np.int64),
            "at": np.full(batch, earlier),
            "extends": np.array([earlier > 0]),
        }
        return {name: value for name, value in feed.items() if name in self.inputs}

    def empty_state(self, batch):
        sizes = {"batch": batch, "past": 0, "first": 0}
        return {
            name: np.zeros(
                [sizes.get(d.dim_param, d.dim_value) for d in each.type.tensor_type.shape.dim],
                self.dtype,
            )
            for name, each in self.inputs.items()
            if name.startswith("past")
        }

    def reference(self, feeds, model=None):
        """For each feed the logits and the state after it, by ONNX Runtime."""
        state, results = self.empty_state(len(feeds[0]["tokens"])), []
        for feed in feeds:
            logits, *values = run_reference(model or self.model, feed | state)
            later = dict(
                zip(
                    (each.name.replace("present", "past") for each in self.outputs),
                    values,
                    strict=True,
                )
            )
            state = state | {name: value for name, value in later.items() if value.size}
            results.append((logits, state))
        return results

    def conversation(self, lengths, batch=1, seed=0):
        random = np.random.default_rng(seed)
        starts = np.cumsum([0, *lengths])
        return [
            self.feed(random.integers(0, WORDS, (batch, n)), int(at))
            for n, at in zip(lengths, starts, strict=False)
        ]

    def check(self, actual, expected):
        error = 2e-2 if self.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(actual, expected, rtol=error, atol=error, strict=True)


def every_form(**more) -> list[Decoder]:
    return [
        Decoder("concat", **more),
        Decoder("grouped", options=(("packed", True),), **more),
        Decoder(
            "grouped",
            options=(("local_window_size", 3), ("rotary_interleaved", 1), ("softcap", 2.0)),
            **more,
        ),
        Decoder("grouped", room=24, options=(("do_rotary", 0), ("scale", 0.3)), **more),
        Decoder("attention", 23, options=(("interleaved", 1),), **more),
        Decoder("attention", 23, options=(("packed", True),), **more),
        Decoder("multi_head", groups=4, **more),
        Decoder("scatter", 24, room=24, **more),
        Decoder("scatter", 24, room=6, options=(("mode", "circular"),), **more),
        Decoder("merged", **more),
        Decoder("rows", **more),
        Decoder("recurrent", **more),
    ]


def converse(decoder: Decoder, session, lengths=(5, 1, 1, 1, 1, 1, 1), batch=2):
    """Checks each step, and the state after it, against ONNX Runtime."""
    feeds = decoder.conversation(lengths, batch)
    state = session.create_state()
    for feed, (logits, values) in zip(feeds, decoder.reference(feeds), strict=True):
        decoder.check(state.run(None, feed)[0], logits)
        for name, value in values.items():
            decoder.check(state[name], value)
    return state
