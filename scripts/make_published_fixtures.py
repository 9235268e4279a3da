#!/usr/bin/env python3
"""Have compressed-tensors and ModelOpt write narrow checkpoints of a tiny random Llama.

Each folder also gets `expected.st`, a safetensors file with the writer's own decompressed weights.
Those of compressed-tensors also hold transformers' logits for the tokens 0 to 7. A folder that
exists is left as it is.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

PRESETS = {
    "tensor": ("FP8", torch.bfloat16),
    "channel": ("FP8_DYNAMIC", torch.bfloat16),
    "block": ("FP8_BLOCK", torch.float32),
    "mx": ("MXFP8", torch.bfloat16),
    "nvfp4": ("NVFP4", torch.bfloat16),
    "mxfp4": ("MXFP4A16", torch.bfloat16),
}
MODELOPT_PRESETS = {
    "modelopt-tensor": "FP8_DEFAULT_CFG",
    "modelopt-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "modelopt-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "modelopt-mx": "MXFP8_DEFAULT_CFG",
    "modelopt-nvfp4": "NVFP4_DEFAULT_CFG",
    "modelopt-mxfp4": "MXFP4_DEFAULT_CFG",
}


def tiny_llama(width: int) -> Any:
    config: Any = LlamaConfig
    model: Any = LlamaForCausalLM
    return model(
        config(
            vocab_size=8,
            hidden_size=width,
            intermediate_size=width,
            num_hidden_layers=1,
            num_attention_heads=4,
            num_key_value_heads=1,
            initializer_range=0.2,
        )
    )


def amax(weight: Tensor, arguments: Any) -> Tensor:
    """Each block's largest magnitude. In real use llm-compressor's observers supply this."""
    rows, cols = weight.shape
    block = {
        "tensor": (rows, cols),
        "channel": (1, cols),
        "group": (1, arguments.group_size),
        "tensor_group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    return torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def write(folder: Path, preset: str, dtype: torch.dtype, width: int, block: list[int]) -> None:
    model = tiny_llama(width).to(dtype)
    names = list(model.state_dict())
    scheme: Any = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.block_structure:
        scheme.weights.block_structure = block
        scheme.input_activations.group_size = block[1]
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            bound = amax(module.weight, scheme.weights)
            overall = getattr(module, "weight_global_scale", None)
            if overall is not None:
                overall.copy_(generate_gparam(-bound.max(), bound.max()))
            scale, _ = calculate_qparams(-bound, bound, scheme.weights, global_scale=overall)
            module.weight_scale.copy_(scale.reshape(module.weight_scale.shape))
        for name in ["input_scale", "input_global_scale"]:
            if hasattr(module, name):
                getattr(module, name).fill_(1)

    compressor = ModelCompressor.from_pretrained_model(model)
    assert compressor is not None
    compressor.compress_model(model)
    # The block checkpoint is cut so finely that some scales lie in another shard than their codes.
    model.save_pretrained(folder, max_shard_size=3 * width**2 if preset == "FP8_BLOCK" else "5GB")
    compressor.update_config(str(folder))
    (folder / "generation_config.json").unlink()

    compressor.decompress_model(model)
    expected = {name: model.state_dict()[name].contiguous() for name in names}
    plain = tiny_llama(width)
    plain.load_state_dict(expected)
    logits = plain(torch.arange(8)[None]).logits[:, -1]
    save_file(expected | {"logits": logits}, folder / "expected.st")


def write_with_modelopt(folder: Path, preset: str, width: int) -> None:
    # ModelOpt scripts some functions that this PyTorch cannot.
    torch.jit.script = lambda function: function
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, config = tiny_llama(width), copy.deepcopy(getattr(mtq, preset))
    model.config.architectures = ["LlamaForCausalLM"]
    if "BLOCKWISE" in preset:
        for entry in config["quant_cfg"]:
            if "block_sizes" in (entry.get("cfg") or {}):
                entry["cfg"]["block_sizes"] = {-1: 8, -2: 8}
    mtq.quantize(model, config, lambda model: model(torch.arange(8)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    stored = load_file(folder / "model.safetensors")
    weights = [name for name in stored if name.endswith(".weight")]
    expected = {name: dequantized(stored, name, preset).contiguous() for name in weights}
    save_file(expected, folder / "expected.st")


def dequantized(stored: dict[str, Tensor], name: str, preset: str) -> Tensor:
    """By ModelOpt's own classes of quantised tensors."""
    from modelopt.torch.quantization import qtensor

    codes, scale = stored[name], stored.get(f"{name}_scale")
    if scale is None:
        return codes
    rows, cols = codes.shape
    if "NVFP4" in preset:
        return qtensor.NVFP4QTensor((rows, 2 * cols), torch.float32, codes).dequantize(
            scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
        )
    if "MXFP4" in preset:
        return qtensor.MXFP4QTensor((rows, 2 * cols), torch.float32, codes).dequantize(
            scale=scale.reshape(-1, 1), block_sizes={-1: 32}
        )
    if "MXFP8" in preset:
        return qtensor.MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    tensor = qtensor.FP8QTensor(codes.shape, torch.float32, codes)
    if "BLOCKWISE" in preset:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 8, -2: 8})
    return tensor.dequantize(scale=scale.reshape(-1, 1))


def main() -> None:
    torch.set_grad_enabled(False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("tests/fixtures/published"))
    parser.add_argument("--width", type=int, default=32, help="the model's hidden size")
    parser.add_argument("--block", type=int, nargs=2, default=[12, 16], metavar=("ROWS", "COLS"))
    args = parser.parse_args()
    torch.manual_seed(0)
    for name, (preset, dtype) in PRESETS.items():
        if not (args.out / name).exists():
            write(args.out / name, preset, dtype, args.width, args.block)
    for name, preset in MODELOPT_PRESETS.items():
        if not (args.out / name).exists():
            write_with_modelopt(args.out / name, preset, args.width)


if __name__ == "__main__":
    main()
