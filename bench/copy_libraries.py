"""Networks of copy_models.py that libraries ship, at small width and depth."""

from typing import Any

import diffusers
import numpy as np
import pandas
import skl2onnx
import timm
import torch
import torchvision
import transformers
from copy_networks import BATCH, TOKENS, WIDTH, WORDS, Input, Network, picture, tensor, trunk
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.utils import all_estimators
from torchvision.models import detection

HEADS = 4
# Each architecture of transformers has its own words for the same sizes.
SIZES = {
    WORDS: "vocab_size",
    WIDTH: "hidden_size d_model n_embd dim emb_dim embedding_size projection_dim"
    " pooler_hidden_size",
    2 * WIDTH: "intermediate_size d_ff d_inner ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim",
    WIDTH // HEADS: "head_dim d_kv d_head",
    HEADS: "num_attention_heads n_head n_heads num_heads num_key_value_heads"
    " encoder_attention_heads decoder_attention_heads",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers"
    " decoder_layers eos_token_id",
    128: "max_position_embeddings n_positions",
    1: "pad_token_id bos_token_id decoder_start_token_id",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
WAVEFORM: dict[str, Any] = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 8)}
WAVEFORM |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}


def shrunk(config: Any, sizes: dict[str, Any]) -> Any:
    defaults = config().to_dict()
    small = {key: size for key, size in SMALL.items() if isinstance(defaults.get(key), int)}
    return config(**small | sizes)


def small(name: str, sizes: dict[str, Any]) -> Any:
    architecture = getattr(transformers, name)
    return architecture(shrunk(architecture.config_class, sizes))


def backbone(name: str, *stages: int) -> Any:
    features = [f"stage{stage}" for stage in stages]
    if name == "swin":
        sizes = {"embed_dim": 8, "num_heads": [1, 1, 2, 2], "window_size": 4}
        return transformers.SwinConfig(depths=[2, 1, 1, 1], out_features=features, **sizes)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 32]}
    return getattr(transformers, name)(depths=[1] * 4, out_features=features, **sizes)


def called(model: Any, inputs: dict[str, Input], *outputs: str, **options: Any) -> Network:
    """Keeps the named outputs, or else the first."""

    def run(**values: Any) -> Any:
        result = model(**values, **options)
        return tuple(result[name] for name in outputs or (0,))

    return Network(model, inputs, run)


def sentence(length: int = TOKENS[1], before: int = 0) -> dict[str, Input]:
    mask = Input(
        torch.ones(2, before + length).long(), {0: "batch", 1: "all" if before else "tokens"}
    )
    return {"input_ids": tensor(BATCH, ("tokens", length), below=WORDS), "attention_mask": mask}


def encoder(name: str, **sizes: Any) -> Network:
    return called(small(name, sizes), sentence())


def uncached(name: str, **sizes: Any) -> Network:
    return called(small(name, sizes), sentence(), use_cache=False)


def decoder(name: str, **sizes: Any) -> Network:
    """One step, which takes the keys and values of earlier tokens and returns them extended."""
    model = small(name, sizes).eval()
    inputs = sentence(3, before=5)
    earlier = model(sentence(5)["input_ids"].value, use_cache=True).past_key_values
    for index, layer in enumerate(earlier.layers):
        inputs[f"key{index}"] = Input(layer.keys.detach(), {0: "batch", 2: "past"})
        inputs[f"value{index}"] = Input(layer.values.detach(), {0: "batch", 2: "past"})

    def run(input_ids: Any, attention_mask: Any, **past: Any) -> Any:
        cache = transformers.DynamicCache()
        for index in range(len(past) // 2):
            cache.update(past[f"key{index}"], past[f"value{index}"], index)
        logits = model(input_ids, attention_mask=attention_mask, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    return Network(model, inputs, run)


def sampler(name: str, **sizes: Any) -> Network:
    """Draws the next token from the nucleus."""
    model = small(name, sizes)

    def run(**inputs: Any) -> Any:
        chances, words = model(**inputs, use_cache=False).logits[:, -1].softmax(-1).sort(-1, True)
        chances = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
        return words.gather(1, torch.multinomial(chances, 1))

    return Network(model, sentence(), run)


def answer() -> dict[str, Input]:
    return {"decoder_input_ids": tensor(BATCH, ("answer", 6), below=WORDS)}


def translator(name: str, **sizes: Any) -> Network:
    return called(small(name, sizes), sentence() | answer(), use_cache=False)


def whisper() -> Network:
    sizes = {"max_source_positions": 50, "max_target_positions": 32}
    inputs = {"input_features": tensor(BATCH, 80, 100)} | answer()
    return called(small("WhisperForConditionalGeneration", sizes), inputs, use_cache=False)


def listener(name: str, **sizes: Any) -> Network:
    mask = Input(torch.ones(2, 800).long(), {0: "batch", 1: "samples"})
    inputs = {"input_values": tensor(BATCH, ("samples", 800)), "attention_mask": mask}
    return called(small(name, WAVEFORM | sizes), inputs)


def speech_to_text() -> Network:
    model = small(
        "Speech2TextForConditionalGeneration", {"conv_channels": 32, "max_source_positions": 64}
    )
    mask = Input(torch.ones(2, 40).long(), {0: "batch", 1: "frames"})
    inputs = {"input_features": tensor(BATCH, ("frames", 40), 80), "attention_mask": mask}
    return called(model, inputs | answer(), use_cache=False)


def encodec() -> Network:
    model = small(
        "EncodecModel",
        {
            "num_filters": 4,
            "codebook_size": 64,
            "upsampling_ratios": [4, 2],
            "target_bandwidths": [48.0],
        },
    )
    inputs = {"input_values": tensor(BATCH, 1, ("samples", 800))}
    return called(model, inputs, "audio_codes", "audio_values")


def viewer(name: str, *outputs: str, size: int = 64, **sizes: Any) -> Network:
    return called(small(name, sizes), {"pixel_values": picture(size)}, *outputs)


def detr(name: str, features: Any, **sizes: Any) -> Network:
    return viewer(name, "logits", "pred_boxes", backbone_config=features, num_queries=10, **sizes)


def two_towers(name: str, *outputs: str) -> Network:
    towers = {"text_config": SMALL, "vision_config": SMALL | {"image_size": 32, "patch_size": 8}}
    inputs = sentence() | {"pixel_values": tensor(BATCH, 3, 32, 32)}
    return called(small(name, towers), inputs, *outputs)


def sam_decoder() -> Network:
    prompts = {"hidden_size": WIDTH, "image_size": 64, "patch_size": 8}
    vision = (
        prompts | SMALL | {"output_channels": WIDTH, "num_pos_feats": WIDTH // 2, "mlp_dim": 64}
    )
    masks = SMALL | {"mlp_dim": 64, "iou_head_hidden_dim": WIDTH}
    sizes = {
        "vision_config": vision,
        "prompt_encoder_config": prompts,
        "mask_decoder_config": masks,
    }
    inputs = {
        "image_embeddings": tensor(1, WIDTH, 8, 8),
        "input_points": tensor(1, 1, ("points", 3), 2),
        "input_labels": tensor(1, 1, ("points", 3), below=2),
    }
    return called(small("SamModel", sizes), inputs, "pred_masks", "iou_scores")


def classifier(name: str, size: int = 64, **sizes: Any) -> Network:
    model = timm.create_model(name, num_classes=10, **sizes)
    return Network(model, {"x": tensor(BATCH, 3, size, size)}, model)


def detector(name: str) -> Network:
    """One of torchvision's, with the resizing before it and the suppression of boxes after it."""
    features = trunk()
    features.out_channels = WIDTH
    parts: dict[str, Any] = {"min_size": 64, "max_size": 96, "num_classes": 4}
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    if name.endswith("RCNN"):
        parts |= {"num_classes": None, "rpn_anchor_generator": anchors}
        parts["box_head"] = detection.faster_rcnn.TwoMLPHead(WIDTH * 49, WIDTH)
        parts["box_predictor"] = detection.faster_rcnn.FastRCNNPredictor(WIDTH, 4)
    elif name == "SSD":
        boxes = detection.anchor_utils.DefaultBoxGenerator([[2]])
        features.out_channels = [WIDTH]
        parts = {"anchor_generator": boxes, "size": (64, 64), "num_classes": 4}
    else:
        parts |= {"anchor_generator": anchors, "score_thresh": 0.0}
    if name == "MaskRCNN":
        parts["mask_head"] = detection.mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH], 1)
        parts["mask_predictor"] = detection.mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, 4)
    model = getattr(detection.ssd if name == "SSD" else detection, name)(features, **parts)
    inputs = {"image": tensor(3, ("height", 64), ("width", 80))}
    return Network(model, inputs, lambda image: tuple(model([image])[0].values()))


def raft() -> Network:
    model = torchvision.models.optical_flow.raft_small()
    inputs = {"first": picture(128, 1), "second": picture(128, 1)}
    return Network(model, inputs, lambda first, second: model(first, second, 2)[-1])


def conditional_unet() -> Network:
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=WIDTH,
    )
    return called(model, latents() | {"encoder_hidden_states": tensor(BATCH, TOKENS, WIDTH)})


def latents(name: str = "sample") -> dict[str, Input]:
    sample = tensor(BATCH, 4, ("height", 16), ("width", 16))
    return {name: sample, "timestep": tensor(BATCH, below=1000)}


def autoencoder(name: str) -> Network:
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    model = getattr(diffusers, name)(block_out_channels=(16, 32), norm_num_groups=8, **blocks)
    options = {"sample_posterior": True} if name == "AutoencoderKL" else {}
    return called(model, {"sample": picture(32)}, **options)


def diffusion_transformer(name: str, inputs: dict[str, Input], **sizes: Any) -> Network:
    model = getattr(diffusers, name)(
        num_attention_heads=2, attention_head_dim=16, num_layers=2, in_channels=4, **sizes
    )
    return called(model, latents("hidden_states") | inputs)


def dit() -> Network:
    return diffusion_transformer(
        "DiTTransformer2DModel", {"class_labels": tensor(BATCH, below=10)}, sample_size=16
    )


def prompted() -> dict[str, Input]:
    return {
        "encoder_hidden_states": tensor(BATCH, TOKENS, WIDTH),
        "pooled_projections": tensor(BATCH, WIDTH),
    }


def flux() -> Network:
    inputs = prompted() | {"hidden_states": tensor(BATCH, ("patches", 12), 4)}
    inputs |= {"img_ids": tensor(("patches", 12), 3), "txt_ids": tensor(TOKENS, 3)}
    sizes = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH, "num_single_layers": 1}
    return diffusion_transformer(
        "FluxTransformer2DModel", inputs, axes_dims_rope=(4, 6, 6), **sizes
    )


def deberta() -> Network:
    relative = {"position_buckets": 8, "pos_att_type": ["c2p", "p2c"]}
    return called(small("DebertaV2Model", relative | {"relative_attention": True}), sentence())


def swin() -> Network:
    return viewer("SwinModel", embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4)


def longt5() -> Network:
    return translator(
        "LongT5ForConditionalGeneration",
        local_radius=3,
        global_block_size=4,
        encoder_attention_type="transient-global",
    )


def deformable_detr() -> Network:
    return detr(
        "DeformableDetrForObjectDetection", backbone("ResNetConfig", 2, 3), num_feature_levels=2
    )


def mask2former() -> Network:
    return viewer(
        "Mask2FormerForUniversalSegmentation",
        "class_queries_logits",
        "masks_queries_logits",
        size=128,
        backbone_config=backbone("swin", 1, 2, 3, 4),
        feature_size=32,
        mask_feature_size=32,
        hidden_dim=32,
        encoder_feedforward_dim=64,
        dim_feedforward=64,
        num_queries=10,
    )


def swin2sr() -> Network:
    return viewer(
        "Swin2SRForImageSuperResolution",
        size=16,
        embed_dim=16,
        depths=[2],
        num_heads=[2],
        window_size=4,
    )


def rt_detr() -> Network:
    return detr(
        "RTDetrForObjectDetection",
        backbone("RTDetrResNetConfig", 2, 3, 4),
        encoder_in_channels=[16, 32, 32],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
    )


def segformer() -> Network:
    return viewer(
        "SegformerForSemanticSegmentation",
        hidden_sizes=[8, 16, 40, 32],
        depths=[1] * 4,
        decoder_hidden_size=32,
    )


def swin_v2() -> Network:
    return classifier(
        "swinv2_tiny_window8_256", img_size=64, embed_dim=12, depths=(2, 2), num_heads=(2, 4)
    )


def maxvit() -> Network:
    return classifier(
        "maxvit_pico_rw_256", img_size=64, embed_dim=(32, 32, 32, 32), depths=(1, 1, 1, 1)
    )


def glpn() -> Network:
    return viewer(
        "GLPNForDepthEstimation",
        hidden_sizes=[8, 16, 40, 32],
        depths=[1] * 4,
        decoder_hidden_size=8,
    )


def gpt_neo() -> Network:
    return decoder("GPTNeoForCausalLM", attention_types=[[["global", "local"], 1]])


def switch_transformer() -> Network:
    return translator(
        "SwitchTransformersForConditionalGeneration",
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        num_experts=2,
    )


def conditional_detr() -> Network:
    return detr("ConditionalDetrForObjectDetection", backbone("ResNetConfig", 4))


def levit() -> Network:
    return classifier(
        "levit_128s", img_size=64, embed_dim=(32, 48, 64), depth=(1, 1, 1), num_heads=(2, 2, 2)
    )


def pipeline(*names: str, data: str = "numbers", opset: int = 18) -> Any:
    """Fits scikit-learn's estimators in a row to "numbers", a mixed "table" or "text"."""
    known = dict(all_estimators())
    steps = [known[name]() for name in names]
    for step in steps:
        sizes = {"n_estimators": 5, "n_components": 3, "random_state": 0}
        step.set_params(**{key: sizes[key] for key in sizes.keys() & step.get_params().keys()})
    random = np.random.default_rng(0)
    x: Any = random.normal(size=(90, 6)).astype(np.float32)
    words = random.choice(["red", "green", "blue", "grey", "pink", "teal"], (90, 4))
    if data == "table":
        x = pandas.DataFrame({"age": x[:, 0], "income": x[:, 1], "colour": words[:, 0]})
        x = x.astype({"colour": object})
        numbers = make_pipeline(known["SimpleImputer"](), known["StandardScaler"]())
        columns = (numbers, ["age", "income"]), (known["OneHotEncoder"](), ["colour"])
        steps.insert(0, make_column_transformer(*columns))
    elif data == "text":
        x = np.array([" ".join(row) for row in words])
    fitted = make_pipeline(*steps).fit(x, np.arange(90) % 3)
    return skl2onnx.to_onnx(fitted, x[:1], "pipeline", target_opset={"": opset, "ai.onnx.ml": 3})
