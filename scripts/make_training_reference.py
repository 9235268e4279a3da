#!/usr/bin/env python3
"""Write what PyTorch and peft compute for the tests of training, into tests/reference.

It needs the `fixtures` group of pyproject.toml.
"""

import json

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    get_cosine_schedule_with_warmup,
    get_linear_schedule_with_warmup,
)

from processes import ROOT

REFERENCE = ROOT / "tests" / "reference"


def optimiser_run(is_cosine: bool) -> dict[str, Tensor]:
    """100 steps with two groups, clipping, two micro-batches, and a parameter that often idles."""
    torch.manual_seed(0)
    start = {"weight": torch.randn(3, 5), "bias": torch.randn(3), "seldom": torch.randn(3)}
    data = {"x": torch.randn(2, 4, 5), "y": torch.randn(2, 4, 3)}
    live = {name: value.clone().requires_grad_() for name, value in start.items()}
    weight, bias, seldom = live.values()
    groups = [
        {"params": [weight], "lr": 0.05, "weight_decay": 0.1},
        {"params": [bias, seldom], "lr": 0.02, "weight_decay": 0.0, "betas": (0.8, 0.95)},
    ]
    optimiser = torch.optim.AdamW(groups)
    decay = get_cosine_schedule_with_warmup if is_cosine else get_linear_schedule_with_warmup
    schedule, norms = decay(optimiser, 10, 100), []
    for step in range(100):
        for x, y in zip(data["x"], data["y"], strict=True):
            guess = functional.linear(x, weight, bias) + (seldom if step % 7 == 6 else 0)
            torch.autograd.backward(functional.mse_loss(guess, y) / 2)
        norms.append(torch.nn.utils.clip_grad_norm_(live.values(), 1.0))
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    kind = "cosine" if is_cosine else "linear"
    ends = {f"{kind}.{name}": value.detach() for name, value in live.items()}
    return start | data | ends | {f"{kind}.norms": torch.stack(norms)}


def sgd_run(name: str, momentum: float, nesterov: bool) -> dict[str, Tensor]:
    """100 steps with two groups, on the start and the data of `optimiser_run`."""
    given = optimiser_run(True)
    weight, bias = (given[key].clone().requires_grad_() for key in ("weight", "bias"))
    groups = [{"params": [weight], "weight_decay": 0.1}, {"params": [bias], "lr": 0.002}]
    optimiser = torch.optim.SGD(groups, 0.004, momentum, nesterov=nesterov)
    for step in range(100):
        guess = functional.linear(given["x"][step % 2], weight, bias)
        torch.autograd.backward(functional.mse_loss(guess, given["y"][step % 2]))
        optimiser.step()
        optimiser.zero_grad()
    return {f"{name}.weight": weight.detach(), f"{name}.bias": bias.detach()}


def image_ops() -> dict[str, Tensor]:
    """Outputs, and the gradients of half their squares. Whole numbers make the windows tie."""
    torch.manual_seed(0)
    x = torch.randint(-3, 4, (2, 2, 7, 14)).float().requires_grad_()
    mean, variance = torch.zeros(2), torch.ones(2)
    outputs = {
        "max": functional.max_pool2d(x, (3, 2), (2, 1), (1, 0)),
        "avg": functional.avg_pool2d(x, (3, 4), (2, 3), (1, 2)),
        "nearest": functional.interpolate(x, (5, 46)),
        "bilinear": functional.interpolate(x, (16, 9), mode="bilinear"),
        "aligned": functional.interpolate(x, (16, 9), mode="bilinear", align_corners=True),
        "batch_norm": functional.batch_norm(x, mean, variance, training=True).relu(),
    }
    results = {"x": x.detach(), "running_mean": mean, "running_var": variance}
    for name, y in outputs.items():
        results |= {name: y.detach(), f"{name}.grad": torch.autograd.grad(y, x, y)[0]}
    return results


def adapter() -> None:
    """A rank-stabilised one for the small Llama, with the logits and gradients that it gives."""
    folder = REFERENCE / "models" / "llama"
    base = LlamaForCausalLM(LlamaConfig(**json.loads((folder / "config.json").read_text())))
    base.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    torch.manual_seed(0)
    layers = ["q_proj", "v_proj", "down_proj"]
    config = LoraConfig(
        r=3, lora_alpha=5, target_modules=layers, use_rslora=True, init_lora_weights=False
    )
    model = get_peft_model(base, config)
    model.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink()

    inputs = load_file(folder / "expected.safetensors")
    output = model(inputs["input_ids"].long()).logits[:, -1]
    (output * inputs["cotangent"]).sum().backward()
    gradients = {
        "grad." + name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    expected = gradients | {"output": output.detach().contiguous()}
    save_file(expected, folder / "adapter" / "expected.safetensors")


def main() -> None:
    save_file(optimiser_run(True) | optimiser_run(False), REFERENCE / "optimiser.safetensors")
    small_nets = image_ops() | sgd_run("plain", 0, False)
    small_nets |= sgd_run("momentum", 0.9, False) | sgd_run("nesterov", 0.9, True)
    save_file(small_nets, REFERENCE / "small_nets.safetensors")
    adapter()


if __name__ == "__main__":
    main()
