"""Times rpipe beside PyTorch + PEFT on this machine's cores, and fails if it misses a target.

Both train SmolLM2-135M in f32, on the same rows. They take turns, so that a slow spell of
the machine hits both, and the first step of each turn is not timed.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import Steps, arguments, finetune, parse, run

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
STEPS = 4
TURNS = 2


class Job(NamedTuple):
    method: str
    batch_size: int
    shortest: int
    longest: int
    target: float


JOBS = {
    "chats": Job("lora", 8, 80, 320, 1.5),
    "full rows": Job("lora", 4, 512, 512, 1.35),
    "full fine-tune": Job("full", 4, 512, 512, 1.25),
}


def write_rows(path: Path, count: int, shortest: int, longest: int) -> None:
    """Rows of one length are all targets. The others are chats: a prompt, then a response."""
    draw = random.Random(1)
    with path.open("w") as file:
        for _ in range(count):
            ids = [draw.randrange(VOCABULARY) for _ in range(draw.randint(shortest, longest))]
            prompt = 0 if shortest == longest else int(len(ids) * draw.uniform(0.3, 0.7))
            row = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
            file.write(json.dumps(row) + "\n")


def run_rpipe(binary: Path, rows: Path, job: Job) -> tuple[Steps, float]:
    recipe = f"""
        model.path = "{MODEL}"
        data = {{ train = "{rows.name}", shuffle = false }}
        [train]
        method = "{job.method}"
        batch_size = {job.batch_size}
        lr_schedule = "constant"
        warmup_steps = 0
    """
    return finetune(binary, rows.parent, recipe)


def run_pytorch(rows: Path, job: Job) -> tuple[Steps, float]:
    flags = [f"--rows={rows}", f"--steps={STEPS}", f"--batch-size={job.batch_size}"]
    flags.append(f"--method={job.method}")
    lines, peak = run([sys.executable, str(HERE / "pytorch_peer.py"), MODEL, *flags])
    return parse(lines), peak


def speed(turns: list[tuple[Steps, float]]) -> float:
    timed = [step for steps, _ in turns for step in steps[1:]]
    return sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed)


def compare(binary: Path, name: str, rows: Path) -> bool:
    job = JOBS[name]
    write_rows(rows, STEPS * job.batch_size, job.shortest, job.longest)
    ours, theirs = [], []
    for _ in range(TURNS):
        ours.append(run_rpipe(binary, rows, job))
        theirs.append(run_pytorch(rows, job))
    # Both start from the same weights, so equal first losses show that the work is the same.
    first = [turns[0][0][0]["loss"] for turns in (ours, theirs)]
    if abs(first[0] / first[1] - 1) > 1e-4:
        sys.exit(f"the first losses differ: {first}")
    ratio = speed(ours) / speed(theirs)
    peaks = [max(peak for _, peak in turns) for turns in (ours, theirs)]
    share = statistics.mean(step["matrix_share"] for steps, _ in ours for step in steps[1:])
    print(
        f"{name}: rpipe {speed(ours):.0f} tokens/s in {peaks[0]:.1f} GiB, "
        f"at {share:.0%} of its matrix rate; "
        f"PyTorch + PEFT {speed(theirs):.0f} tokens/s in {peaks[1]:.1f} GiB: {ratio:.2f}x "
        f"(target {job.target}x)",
        flush=True,
    )
    return ratio >= job.target


def main() -> None:
    binary = arguments(argparse.ArgumentParser(description=__doc__)).rpipe
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(binary, name, Path(folder, "rows.jsonl")) for name in JOBS]
    if not all(met):
        sys.exit("TARGET MISSED")


if __name__ == "__main__":
    main()
