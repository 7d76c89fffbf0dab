"""PyTorch as a peer, and the search for its fastest settings on this machine."""

import importlib.metadata
import itertools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benches.suite.contest import Bench, Turn, instructions, processor, python
from benches.suite.inputs import SMALL_MODEL, Rows
from benches.support import harness

Flags = list[str]
# The first step warms up and compiles. If shapes vary, so does the second.
UNTIMED_STEPS = 2
TRIAL_STEPS = 3


@dataclass(frozen=True)
class Peer:
    """benches/peers/pytorch_peer.py on one job."""

    model: str
    rows: Rows
    flags: Flags

    def run(self, bench: Bench, steps: int, settings: Flags) -> Turn:
        return turn_of(*self.steps(bench, steps, settings))

    def steps(self, bench: Bench, steps: int, settings: Flags) -> tuple[harness.Steps, float]:
        path = self.rows.write(bench.scratch / "peer.jsonl", steps)
        sizes = [f"--rows={path}", f"--steps={steps}", f"--batch-size={self.rows.batch_size}"]
        command = python("pytorch_peer.py", self.model, *sizes, *self.flags, *settings)
        output, peak = harness.run(command)
        return harness.parse(output), peak

    def fastest(self, bench: Bench, *more: list[Flags]) -> Flags:
        """Batched or not, compiled or not, and one of each of `more`, in the fastest precision."""
        batching = [[], ["--batched"]] if self.rows.batch_size > 1 else [[]]
        choices = [[best_precision(bench)], batching, [[], ["--compiled"]], *more]
        return self.best_of(bench, [sum(each, []) for each in itertools.product(*choices)])

    def best_of(self, bench: Bench, candidates: list[Flags]) -> Flags:
        def trial(settings: Flags) -> float:
            turn = turn_of(*self.steps(bench, TRIAL_STEPS, settings), untimed=1)
            note = f"{1 / min(turn.costs):.0f} tokens/s in {turn.peak_gib:.2f} GiB"
            print(f"  tried {' '.join(self.flags + settings)}: {note}", file=sys.stderr, flush=True)
            return min(turn.costs)

        def cost(settings: Flags) -> float:
            return remembered(bench, f"{self} {settings}", lambda: trial(settings))

        return min(candidates, key=cost)


def best_precision(bench: Bench) -> Flags:
    """Which is fastest depends on the processor's instructions, so one job settles it for all."""
    if not any("bf16" in name for name in instructions()):
        return ["--precision=f32"]
    peer = Peer(SMALL_MODEL, Rows(1, 448, 448), ["--method=lora"])
    return peer.best_of(bench, [[f"--precision={it}"] for it in ("f32", "autocast", "bf16")])


def describe(settings: Flags) -> str:
    return "PyTorch: " + ", ".join(flag.removeprefix("--").split("=")[-1] for flag in settings)


def turn_of(steps: harness.Steps, peak: float, untimed: int = UNTIMED_STEPS) -> Turn:
    """The first step's loss is the same on both sides, as their weights are."""
    costs = [step["seconds"] / step["tokens"] for step in steps[untimed:]]
    return Turn(costs, peak, steps[0]["loss"])


def remembered(bench: Bench, name: str, measure: Callable[[], float]) -> float:
    """A trial only chooses settings, so it is kept until the machine or a library changes."""
    versions = [importlib.metadata.version(it) for it in ("torch", "transformers", "peft")]
    key = f"{processor()} {versions} {name}"
    path = bench.cache / "trials.json"
    trials: dict[str, float] = json.loads(path.read_text()) if path.exists() else {}
    if key not in trials:
        trials[key] = measure()
        path.write_text(json.dumps(trials, indent=1))
    return trials[key]
