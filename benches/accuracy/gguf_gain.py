"""Measures how much of a LoRA run's gain in held-out loss each GGUF type keeps.

RUN is the folder of a finished run with held-out rows, such as the tutorial's. transformers reads
each file, which needs `pip install gguf`. The benchmark fails if a type keeps under 95%.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benches.support.harness import arguments, run
from benches.support.held_out import Row, mean_loss

TARGET = 0.95


def held_out_loss(file: Path, rows: list[Row]) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    return mean_loss(model, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    given = arguments(parser)
    rpipe = str(given.rpipe)
    lines = [json.loads(line) for line in (given.run / "metrics.jsonl").read_text().splitlines()]
    start, *_, end = (line["eval_loss"] for line in lines if "eval_loss" in line)
    print(f"the run: from {start:.4f} to {end:.4f}")
    printed, _ = run([rpipe, "data", str(given.run / "recipe.toml"), "--json", "--held-out"])
    rows = [json.loads(line) for line in printed.splitlines()]
    shares = []
    for kind in ("f16", "bf16", "q8_0"):
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "model.gguf")
            run([rpipe, "export", str(given.run), f"--out={file}", f"--type={kind}"])
            loss = held_out_loss(file, rows)
        shares.append((start - loss) / (start - end))
        print(f"{kind}: {loss:.4f}, which keeps {shares[-1]:.1%}", flush=True)
    if min(shares) < TARGET:
        sys.exit("TARGET MISSED")


if __name__ == "__main__":
    main()
