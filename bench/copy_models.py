"""Makes small, realistic models, most of which get Memcpy nodes from ONNX Runtime's CUDA provider.

    python bench/copy_models.py FOLDER [NAME...]

Writes FOLDER/tuned/NAME/model.onnx and FOLDER/held/NAME/model.onnx, unless they exist. Needs
environments/copies.yml, and downloads about 1 GB of published models. The others have seeded random
weights. The prediction of copies is tuned on the first folder and judged on the second.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import copy_libraries as lib
import copy_networks as net
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer

Step = Callable[[Path, dict[str, Any]], None]  # Rewrites a file, given a sample of its inputs.


class Model(NamedTuple):
    kind: str
    write: Callable[[Path], object]


class Call(torch.nn.Module):
    """Gives every network positional inputs."""

    def __init__(self, network: net.Network) -> None:
        super().__init__()
        self.module, self.names, self.run = network.module, list(network.inputs), network.run

    def forward(self, *inputs: Any) -> Any:
        assert self.run
        return self.run(**dict(zip(self.names, inputs, strict=True)))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, sample: dict[str, Any]) -> None:
        self.left = [sample]

    def get_next(self) -> dict[str, Any] | None:
        return self.left.pop() if self.left else None


def int8_dynamic(path: Path, sample: dict[str, Any]) -> None:
    # ONNX's inference gives no type to what a fused operator returns.
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_dynamic(path, path, weight_type=unsigned, extra_options=options)


def int8_qdq(path: Path, sample: dict[str, Any]) -> None:
    quantization.quantize_static(path, path, Calibration(sample))


def int8_operators(path: Path, sample: dict[str, Any]) -> None:
    form, unsigned = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    quantization.quantize_static(path, path, Calibration(sample), form, activation_type=unsigned)


def int4(path: Path, sample: dict[str, Any]) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def to_half(path: Path, sample: dict[str, Any]) -> None:
    onnx.save(float16.convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


def fuse(family: str) -> Step:
    def step(path: Path, sample: dict[str, Any]) -> None:
        optimizer.optimize_model(str(path), family, opt_level=0).save_model_to_file(str(path))

    return step


def exported(
    kind: str,
    build: Callable[[], net.Network],
    opset: int,
    *steps: Step,
    dynamo: bool = False,
    fixed: bool = False,
    half: bool = False,
) -> Model:
    def write(path: Path) -> None:
        torch.manual_seed(0)
        network = build()
        dtype = torch.float16 if half else torch.float32
        network.module.requires_grad_(False).eval().to(dtype)
        for parameter in network.module.parameters():
            # Exporters merge equal weights and drop zero biases, which a trained model has not.
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
        values = [each.value for each in network.inputs.values()]
        values = [x.to(dtype) if x.is_floating_point() else x for x in values]
        axes = {name: each.axes for name, each in network.inputs.items()}
        dynamic = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
        torch.onnx.export(
            Call(network).eval() if network.run else torch.jit.script(network.module),
            tuple(values),
            path,
            input_names=list(axes),
            opset_version=opset,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            **({} if fixed else dynamic),
        )
        for step in steps:
            step(path, {name: x.numpy() for name, x in zip(axes, values, strict=True)})

    return Model(kind, write)


def fitted(*names: str, **rest: Any) -> Model:
    return Model("scikit-learn", lambda path: onnx.save(lib.pipeline(*names, **rest), path))


def published(kind: str, repository: str, file: str, *steps: Step) -> Model:
    def write(path: Path) -> None:
        shutil.copyfile(hf_hub_download(repository, file), path)
        for step in steps:
            step(path, {})

    return Model(kind, write)


MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER = "rhasspy/piper-voices"
WHISPER = "Xenova/whisper-tiny"

# ONNX Runtime 1.32 adds a copy to each of these, with its optimisations off, on, or both.
WITH_COPIES = {
    "bert": exported("text", partial(lib.encoder, "BertModel"), 14),
    "bert_fused": exported("text", partial(lib.encoder, "BertModel"), 17, fuse("bert"), to_half),
    "distilbert_int8": exported("text", partial(lib.encoder, "DistilBertModel"), 14, int8_dynamic),
    "roberta_qdq": exported(
        "text", partial(lib.encoder, "RobertaForSequenceClassification"), 17, int8_qdq
    ),
    "albert_operators": exported("text", partial(lib.encoder, "AlbertModel"), 14, int8_operators),
    "deberta_v2": exported("text", lib.deberta, 12),
    "mpnet": exported("text", partial(lib.encoder, "MPNetModel"), 13),
    "longformer": exported("text", partial(lib.encoder, "LongformerModel", attention_window=4), 14),
    "xlnet": exported("text", partial(lib.encoder, "XLNetModel"), 14),
    "gpt2": exported("decoder", partial(lib.decoder, "GPT2LMHeadModel"), 14),
    "gpt2_fused": exported("decoder", partial(lib.decoder, "GPT2LMHeadModel"), 17, fuse("gpt2")),
    "llama_half": exported(
        "decoder", partial(lib.decoder, "LlamaForCausalLM", num_key_value_heads=2), 17, half=True
    ),
    "qwen2_int4": exported("decoder", partial(lib.decoder, "Qwen2ForCausalLM"), 18, int4),
    "bloom": exported("decoder", partial(lib.decoder, "BloomForCausalLM"), 14),
    "opt_int8": exported(
        "decoder", partial(lib.decoder, "OPTForCausalLM", word_embed_proj_dim=32), 14, int8_dynamic
    ),
    "gptj": exported("decoder", partial(lib.decoder, "GPTJForCausalLM", rotary_dim=4), 13),
    "neox_sampler": exported("decoder", partial(lib.sampler, "GPTNeoXForCausalLM"), 17),
    "llama_opset23": exported(
        "decoder",
        partial(lib.decoder, "LlamaForCausalLM", num_key_value_heads=2),
        23,
        dynamo=True,
        half=True,
    ),
    "gemma3": exported("decoder", partial(lib.decoder, "Gemma3ForCausalLM"), 24, dynamo=True),
    "phi3": exported("decoder", partial(lib.decoder, "Phi3ForCausalLM"), 18, dynamo=True),
    "qwen3": exported("decoder", partial(lib.decoder, "Qwen3ForCausalLM"), 25, dynamo=True),
    "mixtral": exported(
        "decoder",
        partial(lib.decoder, "MixtralForCausalLM", experts_implementation="batched_mm"),
        20,
        dynamo=True,
    ),
    "t5": exported("encoder-decoder", partial(lib.translator, "T5ForConditionalGeneration"), 14),
    "bart_fused": exported(
        "encoder-decoder", partial(lib.translator, "BartForConditionalGeneration"), 17, fuse("bart")
    ),
    "m2m100": exported(
        "encoder-decoder", partial(lib.translator, "M2M100ForConditionalGeneration"), 18
    ),
    "longt5": exported("encoder-decoder", lib.longt5, 18, dynamo=True, fixed=True),
    "faster_rcnn": exported("detection", partial(lib.detector, "FasterRCNN"), 11),
    "mask_rcnn": exported("detection", partial(lib.detector, "MaskRCNN"), 17),
    "retinanet": exported("detection", partial(lib.detector, "RetinaNet"), 13),
    "ssd": exported("detection", partial(lib.detector, "SSD"), 16, fixed=True),
    "yolo_half": exported("detection", net.yolo, 17, to_half, fixed=True),
    "yolo_qdq": exported("detection", net.yolo, 13, int8_qdq, fixed=True),
    "centernet": exported("detection", net.centernet, 14),
    "detr": exported(
        "detection", lambda: lib.detr("DetrForObjectDetection", lib.backbone("ResNetConfig", 4)), 14
    ),
    "deformable_detr": exported("detection", lib.deformable_detr, 16),
    "unet": exported("segmentation", net.unet, 11),
    "unet_operators": exported("segmentation", net.unet, 13, int8_operators, fixed=True),
    "sam_decoder": exported("segmentation", lib.sam_decoder, 17),
    "mask2former": exported("segmentation", lib.mask2former, 16),
    "spatial_transformer": exported("vision", net.spatial_transformer, 20),
    "swin2sr": exported("vision", lib.swin2sr, 19),
    "dinov2": exported(
        "vision", partial(lib.viewer, "Dinov2Model", image_size=32, patch_size=8), 19
    ),
    "clip": exported("vision", partial(lib.two_towers, "CLIPModel", "logits_per_image"), 14),
    "raft": exported("vision", lib.raft, 16, to_half),
    "mobilenet_v3_qdq": exported(
        "vision", partial(lib.classifier, "mobilenetv3_small_050"), 13, int8_qdq
    ),
    "resnet_operators": exported(
        "vision", partial(lib.classifier, "test_resnet"), 12, int8_operators
    ),
    "convnext_int8": exported("vision", partial(lib.classifier, "test_convnext"), 17, int8_dynamic),
    "vit_qdq": exported(
        "vision", partial(lib.classifier, "test_vit", 160), 19, int8_qdq, fixed=True
    ),
    "swin": exported("vision", lib.swin, 14),
    "swin_dynamo": exported("vision", lib.swin, 25, dynamo=True, fixed=True),
    "clip_dynamo": exported(
        "vision",
        partial(lib.two_towers, "CLIPModel", "logits_per_image"),
        21,
        dynamo=True,
        half=True,
    ),
    "keyword_spotter": exported("speech", net.keyword_spotter, 17),
    "encodec": exported("speech", lib.encodec, 17),
    "wav2vec2": exported("speech", partial(lib.listener, "Wav2Vec2ForCTC"), 20, dynamo=True),
    "wavlm": exported("speech", partial(lib.listener, "WavLMModel"), 18, dynamo=True, fixed=True),
    "keyword_spotter_dynamo": exported("speech", net.keyword_spotter, 20, dynamo=True),
    "packed_lstm": exported("recurrent", net.packed_lstm, 14),
    "packed_lstm_int8": exported("recurrent", net.packed_lstm, 13, int8_dynamic),
    "crnn": exported("recurrent", net.crnn, 12),
    "viterbi": exported("control flow", partial(net.scripted, net.Viterbi), 14),
    "greedy_translator": exported("control flow", partial(net.scripted, net.GreedyTranslator), 16),
    "early_exit": exported("control flow", partial(net.scripted, net.EarlyExit), 13),
    "voice_detector": exported("control flow", net.voice_detector, 16),
    "beam_search": exported("control flow", partial(net.scripted, net.BeamSearch), 17),
    "sd_unet": exported("diffusion", lib.conditional_unet, 14, half=True),
    "vae": exported("diffusion", partial(lib.autoencoder, "AutoencoderKL"), 19),
    "dit": exported("diffusion", lib.dit, 17),
    "dlrm": exported("other", net.dlrm, 14),
    "tfidf_logistic": fitted("TfidfVectorizer", "LogisticRegression", data="text"),
    "table_forest": fitted("RandomForestClassifier", data="table", opset=15),
    "scaled_perceptron": fitted("StandardScaler", "MLPClassifier"),
    "pca_svm": fitted("PCA", "SVC", opset=13),
    "neighbours": fitted("MinMaxScaler", "KNeighborsClassifier"),
    "isolation_forest": fitted("IsolationForest"),
    "kmeans": fitted("RobustScaler", "KMeans"),
    "minilm_int8": published("text", MINILM, "onnx/model_quantized.onnx"),
    "minilm_fused_int8": published("text", MINILM, "onnx/model.onnx", fuse("bert"), int8_dynamic),
    "kokoro": published("speech", KOKORO, "onnx/model.onnx"),
    "kokoro_int8": published("speech", KOKORO, "onnx/model_quantized.onnx"),
    "piper_ljspeech": published(
        "speech", PIPER, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "piper_john": published("speech", PIPER, "en/en_US/john/medium/en_US-john-medium.onnx"),
    "piper_cori": published("speech", PIPER, "en/en_GB/cori/high/en_GB-cori-high.onnx"),
    "whisper_tiny_decoder": published("speech", WHISPER, "onnx/decoder_model_merged.onnx"),
    "whisper_tiny_decoder_int8": published(
        "speech", WHISPER, "onnx/decoder_model_merged_quantized.onnx"
    ),
}
# It adds none to these, which show false alarms.
WITHOUT_COPIES = {
    "modernbert": exported(
        "text",
        partial(lib.encoder, "ModernBertModel", local_attention=8),
        21,
        dynamo=True,
        half=True,
    ),
    "electra": exported("text", partial(lib.encoder, "ElectraModel"), 23, dynamo=True),
    "xlm_roberta": exported(
        "text", partial(lib.encoder, "XLMRobertaModel"), 18, dynamo=True, fixed=True
    ),
    "deberta_v2_dynamo": exported("text", lib.deberta, 24, dynamo=True),
    "mamba": exported("decoder", partial(lib.uncached, "MambaForCausalLM"), 17, fixed=True),
    "t5_dynamo": exported(
        "encoder-decoder", partial(lib.translator, "T5ForConditionalGeneration"), 22, dynamo=True
    ),
    "yolo": exported("detection", net.yolo, 12),
    "yolo_dynamo": exported("detection", net.yolo, 21, dynamo=True, fixed=True),
    "rt_detr": exported("detection", lib.rt_detr, 18, dynamo=True, fixed=True),
    "segformer": exported("segmentation", lib.segformer, 19),
    "unet_dynamo": exported("segmentation", net.unet, 21, dynamo=True, half=True),
    "swin_v2": exported("vision", lib.swin_v2, 20, dynamo=True),
    "maxvit": exported("vision", lib.maxvit, 22, dynamo=True, fixed=True),
    "resnet": exported("vision", partial(lib.classifier, "test_resnet"), 18, dynamo=True),
    "efficientnet": exported("vision", partial(lib.classifier, "test_efficientnet"), 11, half=True),
    "vit": exported("vision", partial(lib.classifier, "test_vit", 160), 23, dynamo=True, half=True),
    "spatial_transformer_dynamo": exported(
        "vision", net.spatial_transformer, 22, dynamo=True, fixed=True
    ),
    "whisper": exported("speech", lib.whisper, 18, to_half, dynamo=True),
    "pointnet": exported("control flow", net.pointnet, 18),
    "flux": exported("diffusion", lib.flux, 23, dynamo=True),
    "sd_unet_dynamo": exported("diffusion", lib.conditional_unet, 22, dynamo=True),
    "graph_attention": exported("other", net.graph_attention, 16),
    "minilm": published("text", MINILM, "onnx/model.onnx"),
    "minilm_fused_half": published("text", MINILM, "onnx/model.onnx", fuse("bert"), to_half),
    "whisper_tiny_encoder": published("speech", WHISPER, "onnx/encoder_model.onnx"),
}
TUNED = WITH_COPIES | WITHOUT_COPIES
# Other architectures, with copies either way. Two lists, so that one stays unseen if the other
# leads to a change.
HELD_FIRST = {
    "funnel": exported("text", partial(lib.encoder, "FunnelModel", block_sizes=[1, 1]), 14),
    "convbert_int8": exported("text", partial(lib.encoder, "ConvBertModel"), 13, int8_dynamic),
    "falcon": exported("decoder", partial(lib.decoder, "FalconForCausalLM"), 14),
    "olmo2": exported(
        "decoder", partial(lib.decoder, "Olmo2ForCausalLM"), 23, dynamo=True, half=True
    ),
    "pegasus": exported(
        "encoder-decoder", partial(lib.translator, "PegasusForConditionalGeneration"), 14, half=True
    ),
    "fcos": exported("detection", partial(lib.detector, "FCOS"), 14),
    "owlvit": exported(
        "detection",
        partial(lib.two_towers, "OwlViTForObjectDetection", "logits", "pred_boxes"),
        18,
        dynamo=True,
    ),
    "glpn_qdq": exported("segmentation", lib.glpn, 13, int8_qdq),
    "twins": exported(
        "vision",
        partial(lib.classifier, "twins_svt_small", embed_dims=(8, 16, 32, 32), depths=(2, 2, 1, 1)),
        19,
    ),
    "speech_to_text": exported("speech", lib.speech_to_text, 17),
    "pondering": exported("control flow", partial(net.scripted, net.Pondering), 17),
    "counts_bayes": fitted("CountVectorizer", "MultinomialNB", data="text"),
}
HELD_SECOND = {
    "roformer_fused": exported(
        "text", partial(lib.encoder, "RoFormerModel"), 17, fuse("bert"), to_half
    ),
    "mobilebert_qdq": exported(
        "text", partial(lib.encoder, "MobileBertModel", intra_bottleneck_size=16), 14, int8_qdq
    ),
    "mpt": exported("decoder", partial(lib.decoder, "MptForCausalLM"), 14),
    "gpt_neo": exported("decoder", lib.gpt_neo, 20, dynamo=True),
    "codegen_int8": exported(
        "decoder", partial(lib.decoder, "CodeGenForCausalLM", rotary_dim=4), 14, int8_dynamic
    ),
    "switch_transformer": exported("encoder-decoder", lib.switch_transformer, 16),
    "conditional_detr": exported("detection", lib.conditional_detr, 17),
    "levit_operators": exported("vision", lib.levit, 13, int8_operators, fixed=True),
    "transducer": exported("control flow", net.transducer, 15),
    "vq_autoencoder": exported("diffusion", partial(lib.autoencoder, "VQModel"), 17),
    "table_boosting": fitted("GradientBoostingClassifier", data="table", opset=17),
    "gaussian_mixture": fitted("Normalizer", "GaussianMixture"),
}
HELD = HELD_FIRST | HELD_SECOND
MODELS = TUNED | HELD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help="all models, if none is given")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"no such model: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or MODELS:
        path = args.folder / ("held" if name in HELD else "tuned") / name / "model.onnx"
        if path.exists():
            continue
        # An interrupted run must leave nothing that the next one would skip.
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            draft = Path(scratch, "draft.onnx")
            MODELS[name].write(draft)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
        print(path, flush=True)


if __name__ == "__main__":
    main()
