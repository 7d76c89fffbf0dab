"""Trains a model whose n-gram table is four times its memory, and times the lookups.

The benchmark fails if they take 5% of a step, or if the process outgrows its memory. It needs
transformers, and 12 GiB of disk.
"""

# The model is 8 of Qwen4-35B-A3B's 40 layers at their true width, with 16 of the 256 experts, and
# with random weights in real files. A token makes the whole model's 16 lookups, for a fifth of its
# arithmetic. `ram` and `vram` are 2 GiB together, so the weights are read from the same disk. Rows
# are random, so no row of the table is met twice. All of the time in which the host embeds tokens
# counts, by the run's trace, whether or not a worker waits for it. On a Zen 5:
#
#   Lookups take 0.36 s of a step's 11.95, or 3.0%, and the process peaks at 1.94 GiB.

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benches.suite.contest import has_fast_bf16
from benches.support.harness import ROOT, arguments, finetune, run

TARGET = 0.05
MEMORY_GIB = 2
STEPS = 4
KEYS = {
    "num_hidden_layers": 8,
    "num_experts": 16,
    "vocab_size": 8192,
    "eos_token_id": 0,
    # Each of 16 heads has so many rows of 128 values in bf16.
    "ngram_vocab_size_base": (4 * MEMORY_GIB << 30) // (16 * 128 * 2),
    "split_ngram_parts": 16,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=ROOT / "target", help="on an SSD")
    given = arguments(parser)
    precision = "bf16" if has_fast_bf16() else "f32"
    recipe = f"""
        model.path = "model"
        data = {{ train = "random", max_length = 1024 }}
        train = {{ steps = {STEPS}, batch_size = 2, precision = "{precision}" }}
        hardware = {{ ram = "{MEMORY_GIB * 448}MiB", vram = "{MEMORY_GIB * 576}MiB" }}
        output.save_every = "never"
    """
    with tempfile.TemporaryDirectory(dir=given.dir) as name:
        folder = Path(name).absolute()
        tool = [sys.executable, ROOT / "benches/peers/peer_tools.py", "cut_model", folder / "model"]
        tool += ["HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "benches/shapes/qwen4-35b-a3b"]
        run([*map(str, tool), json.dumps(KEYS)])
        steps, peak = finetune(given.rpipe, folder, recipe)
        events = json.loads((folder / "run/trace.json").read_text())["traceEvents"]
    lookups = sum(it["dur"] for it in events if it["name"] == "embed") / 1e6
    seconds = sum(step["seconds"] for step in steps)
    share = lookups / seconds
    print(f"lookups take {lookups / STEPS:.3f} s of a step's {seconds / STEPS:.2f}: {share:.1%}")
    print(f"peak memory: {peak:.2f} GiB")
    if not 0 < share < TARGET or peak > MEMORY_GIB:
        sys.exit("TARGET MISSED")


if __name__ == "__main__":
    main()
