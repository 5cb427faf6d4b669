"""The models of gpu.py: published architectures at full size, with seeded random weights."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

WORDS = 1000  # Tokens are drawn from the start of any vocabulary.


class Input(NamedTuple):
    name: str  # The model's keyword; empty for a positional input.
    make: Callable[[int], Any]  # For a batch of this size.
    axes: dict[int, str]  # The dynamic ones.


class Model(NamedTuple):
    kind: str
    library: str
    build: Callable[[Any], Any]  # From that library.
    inputs: list[Input]
    batches: tuple[int, ...] = (1,)
    exporter: str = "script"  # Or "dynamo".
    precision: str = "float16"  # Or "float32", "tf32", or "int8", which is quantised from that.
    options: dict[str, Any] | None = None  # Further keywords of a call.
    outputs: tuple[str, ...] = ()  # Of a result that has several. The first is checked.


def tensor(*dims: int, name: str = "", axes: dict[int, str] | None = None) -> Input:
    return Input(name, lambda batch: torch.randn(batch, *dims), {0: "batch"} | (axes or {}))


def image(size: int = 224, name: str = "") -> list[Input]:
    return [tensor(3, size, size, name=name)]


def tokens(length: int, masked: bool = True) -> list[Input]:
    def mask(batch: int) -> Any:
        return (torch.arange(length) < torch.randint(length * 3 // 4, length, (batch, 1))).long()

    axes = {0: "batch", 1: "tokens"}
    ids = Input("input_ids", lambda batch: torch.randint(3, WORDS, (batch, length)), axes)
    return [ids, Input("attention_mask", mask, axes)] if masked else [ids]


def vision(kind: str, name: str, size: int = 224, **rest: Any) -> Model:
    return Model(kind, "torchvision", lambda lib: lib.models.get_model(name), image(size), **rest)


def timm(kind: str, name: str, size: int = 224, **rest: Any) -> Model:
    return Model(kind, "timm", lambda lib: lib.create_model(name), image(size), **rest)


def transformer(
    kind: str, name: str, inputs: list[Input], config: dict[str, Any] | None = None, **rest: Any
) -> Model:
    def build(lib: Any) -> Any:
        architecture = getattr(lib, name)
        return architecture(architecture.config_class(**(config or {})))

    rest.setdefault("outputs", ("last_hidden_state",))
    return Model(kind, "transformers", build, inputs, **rest)


def prompt(name: str, length: int, config: dict[str, Any], **rest: Any) -> Model:
    options = {"use_cache": False, "logits_to_keep": 1}
    inputs = tokens(length, masked=False)
    return transformer("prompt", name, inputs, config, options=options, outputs=("logits",), **rest)


def ssdlite(lib: Any) -> Any:
    return lib.models.get_model("ssdlite320_mobilenet_v3_large", weights_backbone=None)


def deeplab(lib: Any) -> Any:
    return lib.models.get_model("deeplabv3_resnet50", weights_backbone=None)


def lraspp(lib: Any) -> Any:
    return lib.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None)


def detr(lib: Any) -> Any:
    backbone = lib.ResNetConfig(out_features=["stage4"])
    return lib.DetrForObjectDetection(lib.DetrConfig(backbone_config=backbone, num_labels=91))


def whisper_encoder(lib: Any) -> Any:
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8}
    config = lib.WhisperConfig(encoder_ffn_dim=2048, decoder_attention_heads=8, **sizes)
    return lib.WhisperModel(config).encoder


def unet(lib: Any) -> Any:
    """Stable Diffusion 1.5's, in the distilled form BK-SDM-Tiny: 323 million weights."""
    return lib.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("CrossAttnDownBlock2D",) * 3,
        up_block_types=("CrossAttnUpBlock2D",) * 3,
        mid_block_type=None,
        layers_per_block=1,
        cross_attention_dim=768,
    )


T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 6}
QWEN3_SMALL = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 6}
QWEN3_SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 8}
LATENTS = [
    tensor(4, 64, 64, name="sample"),
    Input("timestep", lambda batch: torch.full((batch,), 500), {0: "batch"}),
    tensor(77, 768, name="encoder_hidden_states"),
]
SOUND = [tensor(80000, name="input_values", axes={1: "samples"})]

TUNED = {
    "resnet50": vision("convolutional", "resnet50", batches=(1, 32)),
    "densenet121": vision("convolutional", "densenet121"),
    "regnety_032": timm("grouped", "regnety_032", batches=(1, 32)),
    "efficientnet_b0": timm("depthwise", "efficientnet_b0", batches=(1, 32), exporter="dynamo"),
    "mobilenet_v3": vision("depthwise", "mobilenet_v3_large", precision="tf32"),
    "convnext_t": vision("depthwise", "convnext_tiny", batches=(1, 32), exporter="dynamo"),
    "swin_t": timm("windowed", "swin_tiny_patch4_window7_224", batches=(1, 32)),
    "vit_b": timm("attention", "vit_base_patch16_224", batches=(1, 32), exporter="dynamo"),
    # Random weights leave its boxes' order to rounding, so only their scores can be compared.
    # One box more or less shifts all of those, so we do without TF32. The peers keep it.
    "ssdlite": Model(
        "detection",
        "torchvision",
        ssdlite,
        [Input("", lambda batch: torch.rand(batch, 3, 320, 320), {})],
        precision="float32",
        outputs=("scores", "boxes", "labels"),
    ),
    "detr": Model(
        "detection",
        "transformers",
        detr,
        image(800, "pixel_values"),
        outputs=("logits", "pred_boxes"),
    ),
    "deeplab_v3": Model(
        "segmentation", "torchvision", deeplab, image(520), exporter="dynamo", outputs=("out",)
    ),
    "segformer_b0": transformer(
        "segmentation",
        "SegformerForSemanticSegmentation",
        image(512, "pixel_values"),
        {"num_labels": 150},
        outputs=("logits",),
    ),
    "whisper_base": Model(
        "speech",
        "transformers",
        whisper_encoder,
        [tensor(80, 3000, name="input_features")],
        exporter="dynamo",
        outputs=("last_hidden_state",),
    ),
    "wav2vec2": transformer("speech", "Wav2Vec2ForCTC", SOUND, outputs=("logits",)),
    "bert": transformer("text", "BertModel", tokens(128), batches=(1, 32)),
    "distilbert": transformer("text", "DistilBertModel", tokens(128), exporter="dynamo"),
    "t5_encoder": transformer("text", "T5EncoderModel", tokens(128), T5_BASE),
    "gpt2": prompt("GPT2LMHeadModel", 512, {}, exporter="dynamo"),
    "llama_6_layers": prompt("LlamaForCausalLM", 1024, LLAMA_1B, exporter="dynamo"),
    "unet": Model("diffusion", "diffusers", unet, LATENTS, exporter="dynamo", outputs=("sample",)),
    "resnet50_int8": vision("int8", "resnet50", precision="int8"),
}
# Chosen after the last tuning.
HELD_OUT = {
    "vgg16": vision("convolutional", "vgg16", batches=(32,)),
    "efficientnet_v2_s": vision("depthwise", "efficientnet_v2_s", 384, exporter="dynamo"),
    "ghostnet": timm("depthwise", "ghostnet_100"),
    "beit_b": timm("attention", "beit_base_patch16_224", exporter="dynamo"),
    "lraspp": Model("segmentation", "torchvision", lraspp, image(520), outputs=("out",)),
    "ast": transformer("speech", "ASTModel", [tensor(1024, 128, name="input_values")]),
    "mpnet": transformer("text", "MPNetModel", tokens(128), batches=(32,)),
    "qwen3_6_layers": prompt("Qwen3ForCausalLM", 1024, QWEN3_SMALL, exporter="dynamo"),
}
MODELS = TUNED | HELD_OUT


class Call(torch.nn.Module):
    """Gives every model positional inputs and a tuple of outputs."""

    def __init__(self, spec: Model) -> None:
        super().__init__()
        self.spec = spec
        self.model = spec.build(importlib.import_module(spec.library))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        names = [each.name for each in self.spec.inputs]
        if not any(names):
            result = self.model(*inputs)
        else:
            result = self.model(**dict(zip(names, inputs, strict=True)), **self.spec.options or {})
        result = result[0] if isinstance(result, list) else result
        return tuple(result[name] for name in self.spec.outputs) or (result,)


def dtype_of(spec: Model) -> Any:
    return torch.float16 if spec.precision == "float16" else torch.float32


def make_inputs(spec: Model, batch: int, dtype: Any = None) -> list[Any]:
    torch.manual_seed(batch)
    made = [each.make(batch) for each in spec.inputs]
    return [x.to(dtype_of(spec)).to(dtype) if x.is_floating_point() else x for x in made]


def make_model(spec: Model, device: str) -> Call:
    """No bias, norm or layer scale is left at a value that would hide a mistake."""
    torch.manual_seed(0)
    with torch.device(device):
        model = Call(spec).requires_grad_(False).eval().to(device)
    for key, parameter in model.named_parameters():
        if any(word in key for word in ("layer_scale", "gamma", "lambda")):
            parameter.uniform_(0.1, 0.3)
        elif key.endswith("bias"):
            parameter.normal_(0, 0.05)
        elif parameter.dim() == 1:
            parameter.uniform_(0.8, 1.2)
        elif not parameter.any():
            parameter.normal_(0, 0.02)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        # Mostly positive activations keep a random network from amplifying rounding errors.
        norm.weight.uniform_(0.3, 0.6)
        norm.bias.uniform_(0.3, 0.9)
        norm.momentum = 1.0
        norm.train()
    if norms:
        model(*(x.to(device) for x in make_inputs(spec, 2, torch.float32)))
    for norm in norms:
        norm.running_var.clamp_(min=0.01)  # A pooled feature hardly varies over two images.
    return model.eval().to(dtype_of(spec))
