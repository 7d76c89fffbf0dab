"""Apps on the library: one with its own loop, one with its own burn layers, and one in Python."""

import itertools
import json
import shutil
import sys
from dataclasses import replace
from functools import partial

from benches.suite import pytorch, training
from benches.suite.contest import Bench, Case, Sides, Turn, whole_command
from benches.support import harness


def example(bench: Bench, name: str) -> str:
    path = bench.rpipe.parent / "examples" / name
    if not path.is_file():
        sys.exit(f"there is no {path}: run `cargo build --release --features burn --examples`")
    return str(path)


def timed_steps(command: list[str], work: list[int]) -> Turn:
    """A program that prints `step N: loss X` as each step ends."""
    lines, peak = harness.stamped_lines(command)
    steps = [line for line in lines if line.text.startswith("step ")]
    seconds = [later.time - earlier.time for earlier, later in itertools.pairwise(steps)]
    costs = [took / count for took, count in zip(seconds, work[1:], strict=True)]
    return Turn(costs[pytorch.UNTIMED_STEPS - 1 :], peak, float(steps[0].text.split()[-1]))


def own_loop(job: training.Job, bench: Bench) -> Sides:
    out = bench.scratch / "own"
    command = [example(bench, "embed"), str(job.recipe(bench)), str(out)]
    lines = (bench.scratch / "rows.jsonl").read_text().splitlines()
    lengths = [len(json.loads(line)["input_ids"]) for line in lines]
    size = job.rows.batch_size
    tokens = [sum(lengths[first : first + size]) for first in range(0, len(lengths), size)]
    peer = job.peer()
    settings = peer.fastest(bench)

    def ours() -> Turn:
        shutil.rmtree(out, ignore_errors=True)
        return timed_steps(command, tokens)

    name = pytorch.describe(settings)
    return Sides(ours, lambda: peer.run(bench, training.STEPS, settings), name, "tokens")


def own_layers(width: int, examples: int, steps: int, bench: Bench) -> Sides:
    def side(name: str) -> Turn:
        command = [example(bench, "own_layers"), name, *map(str, (width, examples, steps))]
        return timed_steps(command, [examples] * steps)

    return Sides(lambda: side("rpipe"), lambda: side("burn"), "Plain burn", "examples")


def from_python(job: training.Job, bench: Bench) -> Sides:
    """Whole processes, of which one starts Python and imports the installed package."""
    recipe = str(job.recipe(bench))
    out = str(bench.scratch / "python")
    call = f"rpipe.finetune({recipe!r}, set={{'output.dir': {out!r}}}, overwrite=True)"
    return Sides(
        lambda: whole_command([sys.executable, "-c", f"import rpipe; {call}"]),
        lambda: whole_command([str(bench.rpipe), "finetune", recipe, "--overwrite"]),
        "rpipe: the command",
    )


PYTHON = Case(
    "python", "small", "135M, short chats", partial(from_python, training.SMALL_CHATS), 0.98
)
CASES = [
    PYTHON,
    replace(PYTHON, job="python-at-once", is_simultaneous=True),
    Case("loop", "small", "135M, short chats", partial(own_loop, training.SMALL_CHATS)),
    Case("loop", "large", "360M, long chats", partial(own_loop, training.LARGE_CHATS)),
    Case("layers", "small", "8 MLPs 128 wide, 64 a step", partial(own_layers, 128, 64, 100)),
    Case("layers", "large", "8 MLPs 1,024 wide, 512 a step", partial(own_layers, 1024, 512, 6)),
]
