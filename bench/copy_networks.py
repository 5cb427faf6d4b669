"""Networks of copy_models.py that no library ships: decoding loops, post-processing and the like.

A class here is one that TorchScript compiles, so that its loops and branches reach the model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

WORDS = 256
WIDTH = 32


class Input(NamedTuple):
    value: Tensor
    axes: dict[int, str]  # Those that a dynamic export leaves open.


class Network(NamedTuple):
    module: Any
    inputs: dict[str, Input]
    run: Callable[..., Any] | None = None  # Takes the inputs by name. Without it, we script.


def tensor(*dims: int | tuple[str, int], below: int = 0) -> Input:
    """Random floats, or integers below a bound. A dynamic axis is a name and a size."""
    shape = [dim if isinstance(dim, int) else dim[1] for dim in dims]
    axes = {axis: dim[0] for axis, dim in enumerate(dims) if not isinstance(dim, int)}
    return Input(torch.randint(below, shape) if below else torch.randn(shape), axes)


BATCH = ("batch", 2)
TOKENS = ("tokens", 16)


def picture(size: int = 64, batch: int | tuple[str, int] = BATCH) -> Input:
    return tensor(batch, 3, ("height", size), ("width", size))


def lengths(*values: int) -> Input:
    return Input(torch.tensor(values), {0: "batch"})


def stage(before: int, after: int, stride: int = 2) -> Any:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.SiLU())


def trunk() -> Any:
    """Features at an eighth of the picture's size."""
    return nn.Sequential(stage(3, 8), stage(8, 16), stage(16, WIDTH))


def dense(before: int, after: int) -> Any:
    return nn.Sequential(nn.Linear(before, WIDTH), nn.ReLU(), nn.Linear(WIDTH, after))


def packed_lstm() -> Network:
    embed, head = nn.Embedding(WORDS, WIDTH), nn.Linear(2 * WIDTH, 9)
    lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, bidirectional=True)

    def run(words: Tensor, counts: Tensor) -> Any:
        packed = nn.utils.rnn.pack_padded_sequence(embed(words), counts, True, False)
        return head(nn.utils.rnn.pad_packed_sequence(lstm(packed)[0], True)[0]).log_softmax(-1)

    inputs = {"words": tensor(BATCH, TOKENS, below=WORDS), "counts": lengths(11, 16)}
    return Network(nn.ModuleList([embed, lstm, head]), inputs, run)


def crnn() -> Network:
    """Reads a line of text, and drops the blanks and repeats of CTC."""
    features, head = trunk(), nn.Linear(2 * WIDTH, 40)
    gru = nn.GRU(WIDTH, WIDTH, bidirectional=True)

    def run(line: Tensor) -> Any:
        scores = head(gru(features(line).mean(2).permute(2, 0, 1))[0]).softmax(-1)
        best, letters = scores[:, 0].max(-1)
        keep = (letters != 0) & (letters != functional.pad(letters, (1, 0))[:-1])
        return letters[keep], best[keep].prod()

    inputs = {"line": tensor(1, 3, 32, ("width", 128))}
    return Network(nn.ModuleList([features, gru, head]), inputs, run)


def yolo() -> Network:
    net = nn.Sequential(trunk(), stage(WIDTH, WIDTH, 1), nn.Conv2d(WIDTH, 15, 1))

    def run(image: Tensor) -> Any:
        raw = net(image)[0].sigmoid()
        ys, xs = torch.meshgrid(*(torch.arange(n) for n in raw.shape[1:]), indexing="ij")
        centres = (raw[:2] * 2 - 0.5 + torch.stack([xs, ys])).flatten(1).T * 8
        sizes = (raw[2:4] * 2).square().flatten(1).T * 16
        scores, labels = (raw[5:] * raw[4]).flatten(1).max(0)
        likely = scores > 0.1
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)[likely]
        scores, labels = scores[likely], labels[likely]
        keep = torchvision.ops.nms(boxes + labels[:, None] * 4096, scores, 0.45)[:100]
        return boxes[keep], scores[keep], labels[keep]

    return Network(net, {"image": picture(batch=1)}, run)


def centernet() -> Network:
    net = nn.Sequential(trunk(), nn.ConvTranspose2d(WIDTH, 12, 4, 2, 1))

    def run(image: Tensor) -> Any:
        heat, sizes = net(image).split([10, 2], 1)
        heat, width = heat.sigmoid(), heat.shape[3]
        area = heat.shape[2] * width
        scores, at = (heat * (functional.max_pool2d(heat, 3, 1, 1) == heat)).flatten(1).topk(20)
        cells = at % area
        centres = torch.stack([cells % width, cells // width], 1)
        sizes = sizes.flatten(2).gather(2, cells[:, None].expand(-1, 2, -1))
        return torch.cat([centres - sizes / 2, centres + sizes / 2], 1), scores, at // area

    return Network(net, {"image": picture()}, run)


def unet() -> Network:
    top, down, up = stage(3, 8, 1), stage(8, 16), stage(24, 5, 1)

    def run(image: Tensor) -> Any:
        skip = top(image)
        low = functional.interpolate(down(skip), scale_factor=2, mode="bilinear")
        rows, columns = skip.shape[2] - low.shape[2], skip.shape[3] - low.shape[3]
        low = functional.pad(low, (columns // 2, columns - columns // 2, 0, rows))
        return up(torch.cat([skip, low], 1)).argmax(1).to(torch.uint8)

    return Network(nn.ModuleList([top, down, up]), {"image": picture()}, run)


def spatial_transformer() -> Network:
    locate, classify = (
        nn.Sequential(trunk(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense(WIDTH, count))
        for count in (6, 10)
    )

    def run(image: Tensor) -> Any:
        grid = functional.affine_grid(locate(image).view(-1, 2, 3), image.shape, False)
        return classify(functional.grid_sample(image, grid, align_corners=False))

    return Network(nn.ModuleList([locate, classify]), {"image": picture()}, run)


def keyword_spotter() -> Network:
    """From the waveform, so the spectrogram is part of the model."""
    mel = nn.Linear(129, 40, bias=False)
    net = nn.Sequential(stage(1, 16), stage(16, 12), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    window = torch.hann_window(256)

    def run(sound: Tensor) -> Any:
        power = torch.stft(sound, 256, 128, window=window, return_complex=False).square().sum(-1)
        return net(mel(power.transpose(1, 2)).clamp(min=1e-6).log10()[:, None]).softmax(-1)

    inputs = {"sound": tensor(BATCH, ("samples", 4000))}
    return Network(nn.ModuleList([mel, net]), inputs, run)


def dlrm() -> Network:
    bags = [nn.EmbeddingBag(WORDS, WIDTH, mode="sum") for _ in range(2)]
    bottom, top = dense(13, WIDTH), dense(WIDTH + 3, 1)

    def run(numbers: Tensor, items: Tensor, offsets: Tensor) -> Any:
        rows = torch.stack([bottom(numbers), *(bag(items, offsets) for bag in bags)], 1)
        pairs = (rows @ rows.transpose(1, 2))[:, [1, 2, 2], [0, 0, 1]]
        return top(torch.cat([rows[:, 0], pairs], 1)).sigmoid()

    inputs = {"numbers": tensor(BATCH, 13), "items": tensor(("items", 9), below=WORDS)}
    return Network(nn.ModuleList([*bags, bottom, top]), inputs | {"offsets": lengths(0, 4)}, run)


def graph_attention() -> Network:
    project, attend, head = nn.Linear(16, WIDTH), nn.Linear(2 * WIDTH, 1), dense(WIDTH, 7)

    def run(nodes: Tensor, edges: Tensor) -> Any:
        source, target = edges[:, edges[0] != edges[1]].unbind()
        x = project(nodes)
        weight = functional.leaky_relu(attend(torch.cat([x[source], x[target]], 1)), 0.2).exp()
        total = x.new_zeros(x.shape[0], 1).scatter_add(0, target[:, None], weight)
        messages = x[source] * weight / total[target]
        x = torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(messages), messages)
        return head(functional.elu(x)).log_softmax(-1)

    inputs = {"nodes": tensor(("nodes", 12), 16), "edges": tensor(2, ("edges", 40), below=12)}
    return Network(nn.ModuleList([project, attend, head]), inputs, run)


class Viterbi(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, bidirectional=True)
        self.head = nn.Linear(2 * WIDTH, 9)
        self.transitions = nn.Parameter(torch.randn(9, 9))

    def forward(self, words: Tensor) -> Tensor:
        emissions = self.head(self.lstm(self.embed(words).transpose(0, 1))[0])
        score = emissions[0]
        history: list[Tensor] = []
        for step in range(1, emissions.size(0)):
            score, previous = (score.unsqueeze(2) + self.transitions).max(1)
            score = score + emissions[step]
            history.append(previous)
        path = score.argmax(1, keepdim=True)
        for step in range(len(history)):
            path = torch.cat([history[len(history) - 1 - step].gather(1, path[:, :1]), path], 1)
        return path


class GreedyTranslator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH)
        self.decoder = nn.GRU(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words: Tensor) -> Tensor:
        memory, state = self.encoder(self.embed(words).transpose(0, 1))
        text = torch.ones(1, words.size(0), dtype=torch.long)
        while text.size(0) < 20 and bool((text[-1] != 2).any()):
            weights = (memory * state).sum(2, keepdim=True).softmax(0)
            context = (weights * memory).sum(0, keepdim=True)
            output, state = self.decoder(torch.cat([self.embed(text[-1:]), context], 2), state)
            text = torch.cat([text, self.head(output).argmax(2)])
        return text


class BeamSearch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.cell = nn.Linear(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words: Tensor) -> Tensor:
        state = self.embed(words).mean(1)[:1].repeat(4, 1)
        beams = torch.ones(4, 1, dtype=torch.long)
        scores = torch.tensor([0.0, -1e9, -1e9, -1e9])
        for _ in range(2 * words.size(1)):
            state = self.cell(torch.cat([self.embed(beams[:, -1]), state], 1)).tanh()
            totals = scores.unsqueeze(1) + self.head(state).log_softmax(1)
            scores, best = totals.flatten().topk(4)
            parents = torch.div(best, totals.size(1), rounding_mode="trunc")
            chosen = best - parents * totals.size(1)
            beams = torch.cat([beams[parents], chosen.unsqueeze(1)], 1)
            state = state[parents]
        return beams


class EarlyExit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList([dense(WIDTH, WIDTH) for _ in range(3)])
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, words: Tensor) -> Tensor:
        x = self.embed(words)
        for layer in self.layers:
            if bool(self.head(x.mean(1)).softmax(1).max() < 0.9):
                x = x + layer(x)
        return self.head(x.mean(1))


class VoiceDetector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wide = nn.Conv1d(1, WIDTH, 256, 128)
        self.narrow = nn.Conv1d(1, WIDTH, 128, 64)
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.head = dense(WIDTH, 1)

    def forward(self, sound: Tensor, rate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x = functional.pad(sound.unsqueeze(1), (0, 64), mode="reflect")
        x = self.wide(x) if bool(rate == 16000) else self.narrow(x)
        x, (hidden, cell) = self.lstm(x.abs().permute(2, 0, 1), (state[:1], state[1:]))
        return self.head(x).sigmoid().mean(0), torch.cat([hidden, cell])


class PointNet(nn.Module):
    """Groups points around those that farthest-point sampling picks."""

    def __init__(self) -> None:
        super().__init__()
        self.local = dense(3, WIDTH)
        self.head = dense(WIDTH, 10)

    def forward(self, points: Tensor) -> Tensor:
        picked = torch.zeros(1, dtype=torch.long)
        nearest = torch.full_like(points[:, 0], 1e9)
        for _ in range(points.size(0) // 8):
            nearest = torch.minimum(nearest, (points - points[picked[-1]]).square().sum(1))
            picked = torch.cat([picked, nearest.argmax(0, keepdim=True)])
        centres = points[picked].unsqueeze(1)
        neighbours = (points - centres).square().sum(2).topk(8, largest=False)[1]
        return self.head(self.local(points[neighbours] - centres).amax(1).amax(0))


class Transducer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.LSTM(40, WIDTH)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.joint = dense(WIDTH, WORDS)

    def forward(self, frames: Tensor) -> Tensor:
        encoded = self.encoder(frames)[0]
        text = torch.zeros(2, dtype=torch.long)
        for step in range(encoded.size(0)):
            word = self.joint(encoded[step] + self.embed(text[-2:]).mean(0)).argmax(1)
            if bool(word != 0):
                text = torch.cat([text, word])
        return text[2:]


class Pondering(nn.Module):
    """Adaptive computation time: each token is refined until its own gate halts it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.refine = dense(WIDTH, WIDTH)
        self.gate = nn.Linear(WIDTH, 1)

    def forward(self, words: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embed(words)
        halted = torch.zeros_like(x[:, :, :1])
        steps = torch.zeros_like(halted, dtype=torch.long)
        while bool(((halted < 0.99) & (steps < 8)).any()):
            running = halted < 0.99
            x = torch.where(running, x + self.refine(x), x)
            halted = halted + self.gate(x).sigmoid() * running.float()
            steps = steps + running.long()
        return x, steps


def scripted(architecture: Any, **inputs: Input) -> Network:
    return Network(architecture(), inputs or {"words": tensor(BATCH, TOKENS, below=WORDS)})


def voice_detector() -> Network:
    sound, rate = tensor(BATCH, ("samples", 512)), Input(torch.tensor(16000), {})
    return scripted(VoiceDetector, sound=sound, rate=rate, state=tensor(2, BATCH, WIDTH))


def pointnet() -> Network:
    return scripted(PointNet, points=tensor(("points", 64), 3))


def transducer() -> Network:
    return scripted(Transducer, frames=tensor(("frames", 20), 1, 40))
