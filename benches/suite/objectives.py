"""A step of DPO and of GRPO with LoRA, beside TRL."""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

from benches.suite import pytorch
from benches.suite.contest import Bench, Case, Sides, Turn, has_fast_bf16, python
from benches.suite.inputs import LARGE_MODEL, SMALL_MODEL, write_questions, write_recipe
from benches.support import harness

STEPS = 5
GENERATIONS = 8
# About half of all answers start with one of these, so that few groups are spared their passes.
PATTERN = r"^[\W_]*[A-Sa-s]"


@dataclass(frozen=True)
class Job:
    objective: str
    model: str
    batch_size: int
    # The most sentences in DPO's answers, or the most tokens in GRPO's.
    answer_size: int

    def rows(self, bench: Bench, steps: int) -> Path:
        sentences = self.answer_size if self.objective == "dpo" else 0
        return write_questions(bench.scratch / "rows.jsonl", steps * self.batch_size, sentences)

    def turn_of(self, steps: harness.Steps, peak: float) -> Turn:
        """All steps together are one cost, since their rows differ in length."""
        timed = steps[pytorch.UNTIMED_STEPS :]
        seconds = sum(step["seconds"] for step in timed) / len(timed)
        if self.objective == "dpo":
            return Turn([seconds], peak, steps[0]["loss"])
        return Turn([seconds], peak, sum(step["completion_tokens"] for step in timed))

    def ours(self, bench: Bench) -> Turn:
        keys: dict[str, object] = {
            "model.path": self.model,
            "data.train": str(self.rows(bench, STEPS)),
            "data.shuffle": False,
            "train.objective": self.objective,
            "train.precision": "bf16" if has_fast_bf16() else "f32",
            "train.batch_size": self.batch_size,
        }
        reward = ""
        if self.objective == "grpo":
            keys |= {"grpo.generations": GENERATIONS, "grpo.max_tokens": self.answer_size}
            reward = f"rewards = [{{ kind = 'regex', pattern = '{PATTERN}' }}]\n"
        recipe = write_recipe(bench.scratch, keys).read_text() + reward
        return self.turn_of(*harness.finetune(bench.rpipe, bench.scratch, recipe))

    def theirs(self, bench: Bench, steps: int, settings: pytorch.Flags) -> Turn:
        flags = [f"--objective={self.objective}", f"--rows={self.rows(bench, steps)}"]
        flags += [f"--steps={steps}", f"--batch-size={self.batch_size}"]
        if self.objective == "grpo":
            flags += [f"--generations={GENERATIONS}", f"--max-tokens={self.answer_size}"]
            flags += [f"--pattern={PATTERN}"]
        output, peak = harness.run(python("trl_peer.py", self.model, *flags, *settings))
        return self.turn_of(harness.parse(output), peak)

    def sides(self, bench: Bench) -> Sides:
        def trial(settings: pytorch.Flags) -> float:
            seconds = self.theirs(bench, pytorch.TRIAL_STEPS, settings).costs[0]
            print(f"  tried {' '.join(settings)}: {seconds:.2f} s", file=sys.stderr, flush=True)
            return seconds

        choices = [[pytorch.best_precision(bench)], [[], ["--batched"]], [[], ["--compiled"]]]
        settings = min(
            (sum(each, []) for each in itertools.product(*choices)),
            key=lambda it: pytorch.remembered(bench, f"{self} {it}", lambda: trial(it)),
        )
        return Sides(
            lambda: self.ours(bench),
            lambda: self.theirs(bench, STEPS, settings),
            pytorch.describe(settings).replace("PyTorch", "TRL"),
            # Each side draws its own answers, whose lengths must be about the same.
            tolerance=0.15 if self.objective == "grpo" else 0.02,
        )


CASES = [
    Case("dpo", "small", "135M, 4 short pairs", Job("dpo", SMALL_MODEL, 4, 4).sides, 2.0),
    Case("dpo", "large", "360M, 2 long pairs", Job("dpo", LARGE_MODEL, 2, 16).sides, 2.0),
    Case("grpo", "small", "135M, 2 × 8 answers of 32", Job("grpo", SMALL_MODEL, 2, 32).sides, 2.0),
    Case("grpo", "large", "360M, 2 × 8 answers of 64", Job("grpo", LARGE_MODEL, 2, 64).sides, 2.0),
]
