#!/usr/bin/env python3
"""The generate example's greedy loop in llama.cpp or in transformers, with the same report."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Model(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    next_token: Callable[[list[int]], int]
    """Reads more tokens, and gives the likeliest to follow."""
    reset: Callable[[], None]


def in_llama_cpp(path: Path, threads: int, positions: int) -> Model:
    import llama_cpp
    import numpy

    model = llama_cpp.Llama(
        str(path),
        n_ctx=positions,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
    )

    def next_token(tokens: list[int]) -> int:
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(numpy.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    return Model(
        lambda text: model.tokenize(text.encode(), add_bos=False),
        lambda tokens: model.detokenize(tokens).decode(errors="replace"),
        next_token,
        model.reset,
    )


def in_transformers(folder: Path, threads: int, dtype: str) -> Model:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    tokenizer, caches = AutoTokenizer.from_pretrained(folder), [DynamicCache()]

    def next_token(tokens: list[int]) -> int:
        with torch.inference_mode():
            output = model(torch.tensor([tokens]), past_key_values=caches[-1], logits_to_keep=1)
        return int(output.logits.argmax())

    return Model(
        tokenizer.encode,
        lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True),
        next_token,
        lambda: caches.append(DynamicCache()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", type=Path, required=True, help="a GGUF file, or a folder")
    parser.add_argument("--dtype", default="float32", help="for a folder")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--new-tokens", type=int, required=True)
    args = parser.parse_args()
    if args.model.is_dir():
        model = in_transformers(args.model, args.threads, args.dtype)
    else:
        model = in_llama_cpp(
            args.model, args.threads, len(args.prompt.split()) * 2 + args.new_tokens
        )

    # Both map their files, so the first pass reads the weights in.
    prompt = model.encode(args.prompt)
    model.next_token(prompt)
    model.reset()

    start = time.perf_counter()
    tokens = [model.next_token(prompt)]
    read = time.perf_counter()
    while len(tokens) < args.new_tokens:
        tokens.append(model.next_token(tokens[-1:]))
    end = time.perf_counter()

    print(args.prompt + model.decode(tokens))
    for part, count, seconds in [
        ("prompt", len(prompt), read - start),
        ("decoding", len(tokens) - 1, end - read),
    ]:
        print(f"{part}: {count} tokens, {count / seconds:.1f} a second", file=sys.stderr)
    resident = Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]
    print(f"memory: {int(resident) / 1024:.2f} MiB resident", file=sys.stderr)


if __name__ == "__main__":
    main()
