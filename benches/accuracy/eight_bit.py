"""Fine-tunes SmolLM2-135M whole with f32 and with 8-bit moments, and compares held-out losses.

TRAIN and TEST are GSM8K's JSONL files, of "question" and "answer". The benchmark fails if the two
differ by over 1%, or if training gains less than 10%, which would make that an empty claim.

Each run takes 100 steps of 4 of the first 1,000 training rows of GSM8K (Cobbe et al.), at a rate of
1e-4. transformers loads each result, and takes the loss on the answers of the first 200 test rows.
On a Zen 3 it falls from 1.7281 to 0.7833 with f32 moments, and to 0.7832 with 8-bit ones.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benches.support.harness import arguments, finetune
from benches.support.held_out import mean_loss

MODEL = "HuggingFaceTB/SmolLM2-135M"


def recipe(data: Path, state: str, steps: int) -> str:
    return f"""
        model = {{ path = "{MODEL}", chat_template = "none" }}
        data.train = {json.dumps(str(data.resolve()))}
        data.columns = {{ prompt = "question", completion = "answer" }}
        [train]
        method = "full"
        optimizer_state = "{state}"
        steps = {steps}
        batch_size = 4
        learning_rate = 1e-4
    """


def held_out_loss(model: str, test: Path) -> float:
    """By transformers, over the answers and their end tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    rows = []
    for row in map(json.loads, test.read_text().splitlines()):
        prompt = len(tokenizer(row["question"])["input_ids"])
        ids = [*tokenizer(row["question"] + row["answer"])["input_ids"], tokenizer.eos_token_id]
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return mean_loss(network, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--steps", type=int, default=100, help="of 4 rows")
    given = arguments(parser)
    losses = {"untrained": held_out_loss(MODEL, given.test)}
    for state in ["f32", "8bit"]:
        with tempfile.TemporaryDirectory() as folder:
            finetune(given.rpipe, Path(folder), recipe(given.train, state, given.steps))
            losses[state] = held_out_loss(f"{folder}/run/model", given.test)
    difference = losses["8bit"] / losses["f32"] - 1
    print(", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()), f"({difference:+.2%})")
    if abs(difference) > 0.01 or losses["f32"] > 0.9 * losses["untrained"]:
        sys.exit("TARGET MISSED")


if __name__ == "__main__":
    main()
