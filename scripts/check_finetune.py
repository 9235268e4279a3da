#!/usr/bin/env python3
"""Hold examples/finetune to transformers and peft, in full and with LoRA.

Both sides take ten F32 steps from the same start, and their losses must agree within 1e-3. Then
transformers and peft load what the example wrote, and must give the logits of their own run. It
needs the `compare` group of pyproject.toml, and downloads the model unless that is a folder.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import processes
from training import PRETRAINED

STEPS, WARM_UP, BATCH, LENGTH = 10, 2, 3, 96
LOSS_TOLERANCE = 1e-3
LOGIT_TOLERANCE = 5e-3
IGNORED = -100


def records(has_template: bool) -> list[dict[str, Any]]:
    """One of each kind in turn, of unequal lengths."""
    made: list[dict[str, Any]] = []
    for number in range(STEPS * BATCH):
        question = f"What is {number} times {number + 3}?"
        answer = f" It is {number * (number + 3)}." + " That is all." * (number % 4)
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        kinds: list[dict[str, Any]] = [
            {"text": question + answer},
            {"prompt": question, "completion": answer},
            *[{"messages": chat}] * has_template,
        ]
        made.append(kinds[number % len(kinds)])
    return made


def labelled(record: dict[str, Any], tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens, and the same with those ignored that are not learnt."""
    if "messages" in record:
        tokens = tokenizer.apply_chat_template(record["messages"], return_dict=False)
        return tokens, tokens
    prompt = record.get("prompt", "")
    tokens = tokenizer.encode(record.get("text") or prompt + record["completion"])
    tokens.append(tokenizer.eos_token_id)
    given = len(tokenizer.encode(prompt))
    return tokens, [IGNORED] * given + tokens[given:]


def padded(rows: list[list[int]], filler: int) -> Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, filler)[:, : LENGTH + 1]


def train(model: Any, rows: list[tuple[list[int], list[int]]], rate: float) -> list[float]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": 0.01},
        {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, rate)
    schedule = get_cosine_schedule_with_warmup(optimiser, WARM_UP, STEPS)
    losses = []
    for first in range(0, len(rows), BATCH):
        tokens, labels = zip(*rows[first : first + BATCH], strict=True)
        loss = model(padded(list(tokens), 0), labels=padded(list(labels), IGNORED)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def load(model: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def check(example: Path, model: str, lora: bool, scratch: Path) -> bool:
    name, rate = ("LoRA", 1e-3) if lora else ("full", 1e-4)
    tokenizer = AutoTokenizer.from_pretrained(model)
    data, made = scratch / "data.jsonl", records(tokenizer.chat_template is not None)
    data.write_text("".join(json.dumps(record) + "\n" for record in made))

    def finetune(output: Path, steps: int) -> Path:
        settings = {"model": model, "output": output, "steps": steps, "warm-up": WARM_UP}
        settings |= {"batch": BATCH, "micro-batch": 2, "length": LENGTH, "validation": 0}
        flags = [f"--{flag}={value}" for flag, value in settings.items()]
        flags += [f"--learning-rate={rate}", "--in-order", *["--lora=8"] * lora]
        subprocess.run([example, data, *flags], check=True, stdout=subprocess.DEVNULL)
        return output

    output, theirs = finetune(scratch / name, STEPS), load(model)
    if lora:
        # A first step has a rate of zero, so this leaves the adapters as they start.
        start = finetune(scratch / "start", 1) / "adapter"
        theirs = PeftModel.from_pretrained(theirs, start, is_trainable=True)
    rows = [labelled(record, tokenizer) for record in made]
    expected = train(theirs, rows, rate)
    ours = [loss for _, loss in json.loads((output / "losses.json").read_text())["training"]]
    gap = max(abs(a - b) for a, b in zip(ours, expected, strict=True))
    print(f"{name}: the loss goes from {ours[0]:.4f} to {ours[-1]:.4f}, within {gap:.1e} of theirs")

    written = {"the model": load(output)}
    if lora:
        written["the adapter"] = AutoPeftModelForCausalLM.from_pretrained(
            output / "adapter", dtype=torch.float32
        )
    agrees, tokens = gap <= LOSS_TOLERANCE, torch.tensor([rows[-1][0]])
    with torch.no_grad():
        for what, loaded in written.items():
            gap = (loaded(tokens).logits - theirs(tokens).logits).abs().max().item()
            print(f"{name}: the logits of {what} that it wrote are within {gap:.1e} of theirs")
            agrees &= gap <= LOGIT_TOLERANCE
    return bool(agrees)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=PRETRAINED, help="a name on the Hub, or a folder")
    model = parser.parse_args().model
    built = processes.cargo_build({"example"}, "build", "--release", "--example=finetune")
    with tempfile.TemporaryDirectory() as scratch:
        agreed = [check(built["finetune"], model, lora, Path(scratch)) for lora in [True, False]]
    if not all(agreed):
        raise SystemExit("the example does not agree with transformers and peft")


if __name__ == "__main__":
    main()
