"""What gpu.py runs in processes of their own: exporting a model, and running it in the peers."""

import importlib
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_models import Model, make_inputs, make_model

WARM_UP_RUNS = 10
MOST_SECONDS = 0.5  # Of timed runs, beyond the first ten.
Run = Callable[[], Any]  # From pinned inputs to pinned outputs. Returns the first.


def import_libraries(libraries: set[str]) -> None:
    """Once, before the processes are forked. Nothing here may open the GPU."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in [*libraries, "torch._inductor.compile_fx", "torch.onnx", "onnxscript"]:
        importlib.import_module(name)


def quantize(path: Path, feeds: dict[str, Any]) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self) -> Any:
            return next(self.batches, None)

    quantization.quantize_static(path, path, Reader(), per_channel=True)


def export(spec: Model, device: str, folder: Path) -> None:
    """Writes the model and, for each batch, inputs and the result in full float precision."""
    model = make_model(spec, device)
    example = make_inputs(spec, 2 if spec.inputs[0].axes else 1)
    names = [f"input_{index}" for index in range(len(example))]
    axes = [each.axes for each in spec.inputs]
    options: dict[str, Any] = {"dynamo": False, "opset_version": 17}
    options["dynamic_axes"] = dict(zip(names, axes, strict=True))
    if spec.exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes),), "verbose": False}
    elif spec.library == "transformers":
        # That exporter writes the fused operator with invalid types for half precision.
        model.model.set_attn_implementation("eager")
    path = folder / "model.onnx"
    torch.onnx.export(
        model, tuple(x.to(device) for x in example), str(path), input_names=names, **options
    )
    if spec.precision == "int8":
        quantize(path, {name: x.numpy() for name, x in zip(names, example, strict=True)})
    torch.backends.cudnn.allow_tf32 = False
    for batch in spec.batches:
        inputs = [x.numpy() for x in make_inputs(spec, batch)]
        np.savez(folder / f"inputs_{batch}.npz", **dict(zip(names, inputs, strict=True)))
        outputs = model.float()(*(x.to(device) for x in make_inputs(spec, batch, torch.float32)))
        np.save(folder / f"expected_{batch}.npy", outputs[0].cpu().numpy())


def on_host(tensor: Any, device: str) -> Any:
    return tensor.pin_memory() if device == "cuda" else tensor


def run_compiled(spec: Model, batch: int, device: str) -> Run:
    """Images are channels-last on the host already."""
    from torch._inductor import config

    config.freezing = True
    config.compile_threads = 1  # The rows are compiled side by side.
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    model = make_model(spec, device).to(memory_format=torch.channels_last)
    if hasattr(model.model, "postprocess_detections"):
        # A detector's last steps have sizes that depend on data, and stay in eager mode.
        model.model.backbone.compile(mode="reduce-overhead")
        model.model.head.compile(mode="reduce-overhead")
    else:
        model.compile(mode="reduce-overhead")
    inputs = make_inputs(spec, batch)
    inputs = [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
    pinned = [on_host(x, device) for x in inputs]
    resident = [x.to(device) for x in pinned]
    torch.compiler.cudagraph_mark_step_begin()
    results = [on_host(torch.empty_like(y, device="cpu"), device) for y in model(*resident)]

    def run() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        for to, source in zip(resident, pinned, strict=True):
            to.copy_(source, non_blocking=True)
        for to, source in zip(results, model(*resident), strict=True):
            to.copy_(source, non_blocking=True)
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        return results[0]

    return run


def bind(method: Callable[..., None], tensors: dict[str, Any]) -> None:
    """`method` is an IOBinding's bind_input or bind_output."""
    for name, x in tensors.items():
        dtype = torch.empty(0, dtype=x.dtype).numpy().dtype
        method(name, x.device.type, 0, dtype, list(x.shape), x.data_ptr())


def run_onnx_runtime(folder: Path, batch: int, device: str) -> Run:
    """By a captured graph, unless ONNX Runtime refuses that for this model."""
    import onnxruntime as ort

    path = str(folder / "model.onnx")
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    feeds = {
        name: on_host(torch.from_numpy(x), device)
        for name, x in np.load(folder / f"inputs_{batch}.npz").items()
    }

    def open_session(captures: bool) -> Any:
        cuda = ("CUDAExecutionProvider", {"enable_cuda_graph": captures})
        providers = [cuda] if device == "cuda" else ["CPUExecutionProvider"]
        session = ort.InferenceSession(path, options, providers, enable_fallback=False)
        if device == "cuda" and cuda[0] not in session.get_providers():
            raise RuntimeError("ONNX Runtime has no CUDA provider")
        return session

    def plain(session: Any) -> list[Any]:
        return session.run(None, {name: x.numpy() for name, x in feeds.items()})

    session = open_session(False)
    results = [on_host(torch.from_numpy(y), device) for y in plain(session)]
    try:
        session = open_session(True)
    except Exception as refusal:
        print(f"no captured graph: {refusal}")
        return lambda: torch.from_numpy(plain(session)[0])
    resident = [torch.empty_like(x, device=device) for x in [*feeds.values(), *results]]
    binding = session.io_binding()
    names = [output.name for output in session.get_outputs()]
    bind(binding.bind_input, dict(zip(feeds, resident, strict=False)))
    bind(binding.bind_output, dict(zip(names, resident[len(feeds) :], strict=True)))

    def run() -> Any:
        for to, source in zip(resident, feeds.values(), strict=False):
            to.copy_(source)
        session.run_with_iobinding(binding)
        for to, source in zip(results, resident[len(feeds) :], strict=True):
            to.copy_(source)
        return results[0]

    return run


def median_us(run: Run, repeats: int) -> float:
    for _ in range(WARM_UP_RUNS):
        run()
    times: list[float] = []
    while len(times) < repeats and (len(times) < 10 or sum(times) < MOST_SECONDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
