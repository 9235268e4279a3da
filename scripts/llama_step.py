#!/usr/bin/env python3
"""The training step of benches/training in PyTorch, from the same weights and batch.

It uses PyTorch's fused attention, norm and AdamW, and prints the same line of JSON.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import timed_steps

HEAD_SIZE = 64
WEIGHTS_PER_LAYER = 9
EPS = 1e-5


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), -1)


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def loss_of(weights: list[Tensor], tokens: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    embedding, *layers, last_norm, head = weights
    x = functional.embedding(tokens[:, :-1], embedding)
    for first in range(0, len(layers), WEIGHTS_PER_LAYER):
        attention_norm, *qkv, o, mlp_norm, gate, up, down = layers[first:][:WEIGHTS_PER_LAYER]
        normed = norm(x, attention_norm)
        q, k, v = (
            functional.linear(normed, weight).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for weight in qkv
        )
        heads = functional.scaled_dot_product_attention(
            rope(q, cos, sin), rope(k, cos, sin), v, is_causal=True
        )
        x = x + functional.linear(heads.transpose(1, 2).flatten(2), o)
        normed = norm(x, mlp_norm)
        gated = functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up)
        x = x + functional.linear(gated, down)
    logits = functional.linear(norm(x, last_norm), head).float()
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    # Only this needs the package, and the peers' cases import the rest.
    from safetensors.torch import load_file

    parser = timed_steps.parser(__doc__)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    def build() -> tuple[list[Tensor], Callable[[], Tensor]]:
        start = load_file(args.start / "start.safetensors", args.device)
        tokens = start.pop("tokens").clone()
        weights = [start.pop(str(index)).clone().requires_grad_() for index in range(len(start))]
        pairs = torch.arange(HEAD_SIZE // 2) / (HEAD_SIZE // 2)
        angles = torch.outer(torch.arange(tokens.shape[1] - 1.0), 1e4**-pairs)
        cos, sin = angles.cos().to(weights[0]), angles.sin().to(weights[0])
        forward: Callable[..., Tensor] = torch.compile(loss_of) if args.compile else loss_of
        return weights, lambda: forward(weights, tokens, cos, sin)

    timed_steps.run(args, build, 1e-3)


if __name__ == "__main__":
    main()
