#!/usr/bin/env python3
"""The CNN's training step of benches/training in PyTorch, from the same weights and batch."""

from collections.abc import Callable
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

import timed_steps


def unit(inputs: int, outputs: int, stride: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def block(inputs: int, outputs: int, stride: int) -> nn.ModuleDict:
    units = {"first": unit(inputs, outputs, stride, 3), "second": unit(outputs, outputs, 1, 3)}
    shortcut = unit(inputs, outputs, stride, 1) if stride > 1 else nn.Identity()
    return nn.ModuleDict(units | {"shortcut": shortcut})


def loss_of(net: nn.ModuleDict, blocks: list[nn.ModuleDict], batch: dict[str, Tensor]) -> Tensor:
    x = net["stem"](batch["images"]).relu_()
    for units in blocks:
        x = units["second"](units["first"](x).relu_()).add_(units["shortcut"](x)).relu_()
    return functional.cross_entropy(net["head"](x.mean((2, 3))).float(), batch["labels"])


def main() -> None:
    args = timed_steps.parser(__doc__).parse_args()

    def build() -> tuple[list[Tensor], Callable[[], Tensor]]:
        batch = load_file(args.start / "batch.safetensors", args.device)
        blocks = [block(32, 32, 1), block(32, 64, 2), block(64, 128, 2)]
        ends = {"stem": unit(3, 32, 1, 3), "head": nn.Linear(128, 10)}
        net = nn.ModuleDict(ends | {"blocks": nn.ModuleList(blocks)}).to(batch["images"])
        net.load_state_dict(load_file(args.start / "start.safetensors"))
        return list(net.parameters()), lambda: loss_of(net, blocks, batch)

    sgd = partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4)
    timed_steps.run(args, build, 0.01, sgd)


if __name__ == "__main__":
    main()
