#!/usr/bin/env python3
"""The LoRA step of benches/training with transformers and peft, from the same adapters."""

from collections.abc import Callable

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from transformers import LlamaForCausalLM

import timed_steps


def main() -> None:
    parser = timed_steps.parser(__doc__)
    parser.add_argument("--model", required=True, help="a folder")
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    args = parser.parse_args()

    def build() -> tuple[list[Tensor], Callable[[], Tensor]]:
        dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[args.dtype]
        base = LlamaForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
        model = PeftModel.from_pretrained(base, args.start, is_trainable=True)
        tokens = load_file(args.start / "start.safetensors", args.device)["tokens"]

        def loss() -> Tensor:
            logits = model(tokens[:, :-1], use_cache=False).logits
            return functional.cross_entropy(logits[0].float(), tokens[0, 1:])

        return [weight for weight in model.parameters() if weight.requires_grad], loss

    timed_steps.run(args, build, 1e-4)


if __name__ == "__main__":
    main()
