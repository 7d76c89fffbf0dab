"""Trains SmolLM2 in f32 and in INT8, and compares the results' held-out losses in transformers.

TRAIN and TEST are GSM8K's JSONL files, of "question" and "answer". The benchmark fails if INT8 is
over 0.5% from f32, or if training gains less than 10%, which would make that an empty claim.
"""

# Each run takes 100 steps of 2 of the first 1,000 training rows of GSM8K (Cobbe et al.), at a rate
# of 1e-3 for LoRA and 1e-4 in full. transformers loads the result in f32, and scores the answers
# of the first 100 test rows. On a Zen 5:
#
#                 f32      INT8
#   LoRA, 135M    0.8330   0.8340   +0.12%
#   Full, 135M    0.8233   0.8238   +0.06%
#   LoRA, 360M    0.6411   0.6399   -0.19%
#   Full, 360M    0.6430   0.6441   +0.18%

import argparse
import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from benches.support.harness import add_job_flags, arguments, finetune, run
from benches.support.held_out import mean_loss

LIMIT = 0.005
LEARNING_RATES = {"lora": 1e-3, "full": 1e-4}
JOBS = [f"{method}-{size}" for size in ("135M", "360M") for method in LEARNING_RATES]


def held_out_loss(binary: Path, run_folder: Path) -> float:
    printed, _ = run([str(binary), "data", str(run_folder / "recipe.toml"), "--held-out", "--json"])
    is_adapter = (run_folder / "adapter").is_dir()
    loader = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    result = run_folder / ("adapter" if is_adapter else "model")
    model = loader.from_pretrained(result, dtype=torch.float32)
    if is_adapter:
        model = model.merge_and_unload()
    return mean_loss(model, map(json.loads, printed.splitlines()))


def train(given: argparse.Namespace, job: str, precision: str) -> float:
    method, size = job.split("-")
    recipe = f"""
        model = {{ path = "HuggingFaceTB/SmolLM2-{size}", chat_template = "none" }}
        data.train = {json.dumps(str(given.train.resolve()))}
        data.columns = {{ prompt = "question", completion = "answer" }}
        output.save_every = "never"
        [train]
        method = "{method}"
        precision = "{precision}"
        steps = 100
        batch_size = 2
        learning_rate = {LEARNING_RATES[method]}
    """
    with tempfile.TemporaryDirectory(dir=given.dir) as name:
        folder = Path(name).absolute()
        steps, _ = finetune(given.rpipe, folder, recipe)
        rows = given.test.read_text().splitlines(keepends=True)[: given.test_rows]
        (folder / "run/test.jsonl").write_text("".join(rows))
        (folder / "run/recipe.toml").write_text(f'data.eval = "test.jsonl"\n{recipe}')
        loss = held_out_loss(given.rpipe, folder / "run")
    if not loss < 0.9 * steps[0]["loss"]:
        sys.exit(f"{job} in {precision} has learnt little: {steps[0]['loss']:.4f} to {loss:.4f}")
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--test-rows", type=int, default=100)
    add_job_flags(parser, JOBS)
    given, met = arguments(parser), True
    for job in given.job or JOBS:
        plain, rounded = (train(given, job, precision) for precision in ("f32", "int8"))
        gap = rounded / plain - 1
        print(f"{job}: {plain:.4f} in f32, {rounded:.4f} in int8, {gap:+.2%}", flush=True)
        met &= abs(gap) <= LIMIT
    if not met:
        sys.exit("TARGET MISSED")


if __name__ == "__main__":
    main()
