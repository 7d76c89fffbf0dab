"""How much of a run's gain in held-out loss its saved model keeps, measured in transformers.

    pip install torch transformers
    cargo build --release && python -m benches.accuracy.saved_gain

It fails if a full fine-tune or a merged adapter keeps less than 97%.

It trains SmolLM2-135M-Instruct in f32 at the default rates, on 48 rows of recipes/example.jsonl,
two a step. transformers loads each bf16 result, and takes its loss on the other 16 rows. The
untrained loss is 4.491.

    Steps  Full: the run's loss  Saved   Gain kept  LoRA: the run's loss  Merged  Gain kept
    3      4.1483                4.1485  100.0%     4.2116                4.2123  99.7%
    24     2.6999                2.6979  100.1%     2.5528                2.5495  100.2%
    72     1.5624                1.5622  100.0%     1.3684                1.3692  100.0%
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benches.suite.inputs import SMALL_MODEL, write_recipe
from benches.support import harness
from benches.support.held_out import Row, mean_loss

TARGET = 0.97
STEPS = [3, 24, 72]
TRAINING_ROWS = 48
EXAMPLE = harness.ROOT / "recipes/example.jsonl"


def held_out_loss(folder: Path, rows: list[Row]) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return mean_loss(model, rows)


def kept_share(rpipe: str, scratch: Path, method: str, steps: int) -> float:
    """Trains at the default rate, and prints a row of the table."""
    chats = EXAMPLE.read_text().splitlines(keepends=True)
    (scratch / "train.jsonl").write_text("".join(chats[:TRAINING_ROWS]))
    (scratch / "test.jsonl").write_text("".join(chats[TRAINING_ROWS:]))
    keys: dict[str, object] = {
        "model.path": SMALL_MODEL,
        "data.train": "train.jsonl",
        "data.eval": "test.jsonl",
        "data.system": "You are a help desk.",
        "train.method": method,
        "train.batch_size": 2,
        "train.steps": steps,
        "train.eval_every": steps,
        "output.save_every": "never",
    }
    recipe = str(write_recipe(scratch, keys))
    harness.run([rpipe, "finetune", recipe])
    saved = scratch / "run/model"
    if method == "lora":
        saved = scratch / "merged"
        harness.run([rpipe, "merge", str(scratch / "run"), f"--out={saved}"])

    metrics = map(json.loads, (scratch / "run/metrics.jsonl").read_text().splitlines())
    before, after = [line["eval_loss"] for line in metrics if "eval_loss" in line]
    listing, _ = harness.run(
        [rpipe, "data", recipe, "--json", f"--set=data.train={scratch / 'test.jsonl'}"]
    )
    rows = [json.loads(line) for line in listing.splitlines() if line.startswith("{")]
    found = held_out_loss(saved, rows)
    share: float = (before - found) / (before - after)
    print(f"| {method} | {steps} | {before:.4f} | {after:.4f} | {found:.4f} | {share:.1%} |")
    return share


def main() -> None:
    given = harness.arguments(argparse.ArgumentParser(description=__doc__.splitlines()[0]))
    print("| Method | Steps | Untrained | The run | Saved | Gain kept |\n|---|---|---|---|---|---|")
    shares = []
    for method in ("full", "lora"):
        for steps in STEPS:
            with tempfile.TemporaryDirectory() as scratch:
                shares.append(kept_share(str(given.rpipe), Path(scratch), method, steps))
    if min(shares) < TARGET:
        sys.exit(f"TARGET MISSED: a saved model keeps {min(shares):.1%} of its gain")


if __name__ == "__main__":
    main()
