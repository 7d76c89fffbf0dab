"""Trains a layer of Qwen4's sparse attention on rows of 4 and of 16 times the indexer's budget.

The benchmark fails if the time for each query and key that meet grows by over a quarter.
"""

# The layer has one of Qwen4-35B-A3B's two key heads, with its 8 query heads. All else is cut to 64
# wide, and the indexer to one head, so that attention proper is nearly all of the work. Random
# weights scatter the chosen blocks, which is the worst case. Each length's shortest step counts. On
# a Zen 5:
#
#   Tokens    Pairs          A step    Peak memory
#   8,192     14.7 million   4.26 s    0.53 GiB
#   32,768    65.1 million   21.49 s   1.99 GiB
#
# A pair takes 1.14 times as long in the longer row, whose keys and values no longer fit a cache.

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benches.suite.contest import has_fast_bf16
from benches.support.harness import ROOT, arguments, finetune

TARGET = 1.25
BUDGET = 2048
NARROW = {
    "num_hidden_layers": 1,
    "layer_types": ["indexed_attention"],
    "ple_layer_ids": [],
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "indexer_n_heads": 1,
    "indexer_head_dim": 64,
    "num_experts": 1,
    "num_experts_per_tok": 1,
} | dict.fromkeys(
    [
        "hidden_size",
        "vocab_size",
        "hc_lowrank",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    ],
    64,
)


def seconds_a_pair(binary: Path, folder: Path, tokens: int) -> float:
    precision = "bf16" if has_fast_bf16() else "f32"
    recipe = f"""
        model = {{ path = ".", weights = "random" }}
        data = {{ train = "random", max_length = {tokens} }}
        train = {{ steps = 2, batch_size = 1, precision = "{precision}" }}
    """
    steps, peak = finetune(binary, folder, recipe)
    seconds = min(step["seconds"] for step in steps)
    pairs = sum(min(position + 1, BUDGET + (position + 1) % 4) for position in range(tokens))
    print(f"{tokens} tokens, {pairs:.3g} pairs: {seconds:.2f} s, peak {peak:.2f} GiB", flush=True)
    return seconds / pairs


def main() -> None:
    given = arguments(argparse.ArgumentParser(description=__doc__))
    config = json.loads((ROOT / "benches/shapes/qwen4-35b-a3b/config.json").read_text())
    config["text_config"] |= NARROW
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        short, long = (seconds_a_pair(given.rpipe, folder, it * BUDGET) for it in (4, 16))
    print(f"in four times the row, a pair takes {long / short:.2f} times as long")
    if long / short > TARGET:
        sys.exit("TARGET MISSED")


if __name__ == "__main__":
    main()
