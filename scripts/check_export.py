#!/usr/bin/env python3
"""Have transformers load SmolLM2 as the llm_fp8 example saves it in each format.

Its loss on a text must be ours, or else it must refuse the folder. It needs the `fixtures` group of
pyproject.toml, and downloads 270 MB unless it is given a folder.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

import processes
import training

# With the tolerance of each. compressed-tensors rounds NVFP4 weights to BF16 as it widens them.
SHARED = {
    "e4m3:tensor": 1e-4,
    "e4m3:row": 1e-4,
    "e4m3:128x128": 1e-4,
    "e4m3:mx-floor": 1e-4,
    "e2m1:mx-floor": 1e-4,
    "e2m1:nvfp4": 5e-3,
}
OURS_ALONE = ["e5m2:row", "e2m3:mx-floor"]


def their_losses(folder: Path, text: str) -> list[float]:
    """In F32, and as a plain `from_pretrained` gives it, in the model's BF16."""
    plain = AutoModelForCausalLM.from_pretrained(folder)
    widened = CompressedTensorsConfig(dequantize=True)
    exact = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=widened
    )
    # compressed-tensors widens MX and NVFP4 weights to BF16, whatever is asked for.
    models = [torch.nn.Module.float(exact), plain]
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return [float(model(tokens, labels=tokens).loss) for model in models]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=training.PRETRAINED, help="a name, or a folder")
    args = parser.parse_args()
    example = processes.cargo_build({"example"}, "build", "--release", "--example=llm_fp8")[
        "llm_fp8"
    ]
    text = json.loads((processes.ROOT / "tests/reference/smollm2.json").read_text())["text"].strip()

    failures = []
    for scheme in [*SHARED, *OURS_ALONE]:
        with tempfile.TemporaryDirectory() as scratch:
            folder, sample = Path(scratch, "model"), Path(scratch, "text")
            sample.write_text(text)
            subprocess.check_output(
                [example, f"--model={args.model}", f"--format={scheme}", f"--save={folder}"]
            )
            row = subprocess.check_output(
                [example, f"--model={folder}", "--compare=original", sample], text=True
            )
            ours = float(row.splitlines()[-1].split()[1])
            try:
                exact, plain = their_losses(folder, text)
                is_right = abs(exact - ours) <= SHARED.get(scheme, -1) and abs(plain - ours) <= 3e-2
                print(
                    f"{scheme}: ours {ours:.6f}; transformers {exact:.6f}, and {plain:.6f} in BF16"
                )
            except OSError as refusal:
                is_right = scheme in OURS_ALONE
                print(f"{scheme}: transformers refuses it: {refusal}")
            failures += [scheme] * (not is_right)
    if failures:
        raise SystemExit(f"wrong: {', '.join(failures)}")


if __name__ == "__main__":
    main()
