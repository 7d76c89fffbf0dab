"""`rpipe finetune` and `rpipe eval`, beside transformers and PEFT."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benches.suite import pytorch
from benches.suite.contest import Bench, Case, Sides, Turn, has_fast_bf16, has_vnni, python
from benches.suite.inputs import LARGE_MODEL, SMALL_MODEL, VOCABULARY, Rows, write_recipe
from benches.support import harness

STEPS = 5
FULL_ROWS = Rows(4, 448, 448)
SHORT_CHATS = Rows(8, 80, 320)
LONG_CHATS = Rows(1, 1200, 2000)
EXPERT_KERNELS = [["--experts=eager"], ["--experts=grouped_mm"]]


@dataclass(frozen=True)
class Job:
    model: str
    rows: Rows
    method: str = "lora"
    is_nf4: bool = False
    # Holds both sides to f32, and PyTorch to eager mode and one row at a time.
    is_f32: bool = False
    # For rpipe alone: the peer has no such training on a CPU.
    is_int8: bool = False

    def precision(self) -> str:
        if self.is_int8:
            return "int8"
        return "bf16" if has_fast_bf16() and not self.is_f32 else "f32"

    def recipe(self, bench: Bench, steps: int = STEPS, **data: object) -> Path:
        keys: dict[str, object] = {
            "model.path": self.model,
            "model.quantize": "nf4" if self.is_nf4 else "none",
            "data.train": str(self.rows.write(bench.scratch / "rows.jsonl", steps)),
            "data.shuffle": False,
            "train.method": self.method,
            "train.precision": self.precision(),
            "train.batch_size": self.rows.batch_size,
            "train.lr_schedule": "constant",
            "train.warmup_steps": 0,
        }
        return write_recipe(bench.scratch, keys | {f"data.{key}": data[key] for key in data})

    def peer(self) -> pytorch.Peer:
        flags = [f"--method={self.method}"] + ["--nf4"] * self.is_nf4
        return pytorch.Peer(self.model, self.rows, flags)

    def turn(self, bench: Bench) -> Turn:
        _, peak = harness.run(
            [str(bench.rpipe), "finetune", str(self.recipe(bench)), "--overwrite"]
        )
        metrics = (bench.scratch / "run/metrics.jsonl").read_text()
        return pytorch.turn_of(harness.parse(metrics), peak)

    def finetune(self, bench: Bench, *more: list[pytorch.Flags]) -> Sides:
        peer = self.peer()
        settings = ["--precision=f32"] if self.is_f32 else peer.fastest(bench, *more)
        name = pytorch.describe(settings)
        return Sides(
            lambda: self.turn(bench), lambda: peer.run(bench, STEPS, settings), name, "tokens"
        )

    def beside_itself(self, bench: Bench) -> Sides:
        """In INT8, beside the fastest other precision."""
        other = replace(self, is_int8=False)
        name = f"rpipe: {other.precision()}"
        return Sides(lambda: self.turn(bench), lambda: other.turn(bench), name, "tokens")

    def evaluate(self, bench: Bench) -> Sides:
        held_out = self.rows.write(bench.scratch / "held-out.jsonl", STEPS)
        rows = [json.loads(line) for line in held_out.read_text().splitlines()]
        tokens = sum(len(row["input_ids"]) for row in rows)
        recipe = self.recipe(bench, steps=1, eval=str(held_out))
        peer = replace(self.peer(), flags=["--method=eval"])
        settings = peer.fastest(bench)

        def ours() -> Turn:
            output, peak = harness.run([str(bench.rpipe), "eval", str(recipe), "--json"])
            figures = json.loads(output)
            return Turn([figures["eval_seconds"] / tokens], peak, figures["eval_loss"])

        def theirs() -> Turn:
            steps, peak = peer.steps(bench, STEPS, settings)
            summed = sum(step["loss"] * step["loss_tokens"] for step in steps)
            loss = summed / sum(step["loss_tokens"] for step in steps)
            return replace(pytorch.turn_of(steps, peak), result=loss)

        return Sides(ours, theirs, pytorch.describe(settings), "tokens")


@dataclass(frozen=True)
class Mixture:
    """A Qwen3-MoE of 4 layers, with random weights."""

    hidden: int
    experts: int
    chosen: int

    def finetune(self, bench: Bench) -> Sides:
        folder = bench.cache / f"mixture-{self.hidden}-{self.experts}-{self.chosen}"
        if not folder.exists():
            sizes = [VOCABULARY, self.hidden, self.experts, self.chosen]
            harness.run(python("peer_tools.py", "mixture", folder, SMALL_MODEL, *sizes))
        return Job(str(folder), FULL_ROWS).finetune(bench, EXPERT_KERNELS)


@dataclass(frozen=True)
class CutModel:
    """A few layers of a large model at their true width, with random weights and fewer tokens."""

    shape: str
    vocabulary: int
    # The other keys of its config that differ from the shape's.
    keys: dict[str, object]

    def folder(self, bench: Bench) -> Path:
        folder = bench.cache / f"{self.shape}-cut"
        if not folder.exists():
            shape = harness.ROOT / "benches/shapes" / self.shape
            keys = json.dumps(self.keys | {"vocab_size": self.vocabulary})
            harness.run(python("peer_tools.py", "cut_model", folder, SMALL_MODEL, shape, keys))
        return folder

    def finetune(self, rows: Rows, is_int8: bool, bench: Bench) -> Sides:
        rows = replace(rows, vocabulary=self.vocabulary)
        # With 256 adapted experts, the eager kernel takes minutes for a step.
        kernels = [EXPERT_KERNELS[1:]] if "a3b" in self.shape else []
        return Job(str(self.folder(bench)), rows, is_int8=is_int8).finetune(bench, *kernels)

    def cases(self, job: str) -> list[Case]:
        """In the processor's fastest floats, and in INT8."""
        inputs = [
            ("small", "4 rows of 80 to 320", Rows(4, 80, 320)),
            ("large", "A row of 2,048", Rows(1, 2048, 2048)),
        ]
        return [
            Case(prefix + job, size, title, partial(self.finetune, rows, bool(prefix)), 2.0)
            for prefix in ("", "int8-")
            for size, title, rows in inputs
        ]


# An eighth of it: three DeltaNet layers and one of attention.
QWEN3_5 = CutModel("qwen3.5-9b", 248320 // 8, {"num_hidden_layers": 4})
# A seventh of it, in which the second three layers reuse the keys and values of the first.
GEMMA4 = CutModel(
    "gemma-4-e4b-it",
    37376,
    {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 3,
        "vocab_size_per_layer_input": 37376,
    },
)
# A twentieth of it: a layer of each kind, with all their experts, and a small n-gram table.
QWEN4 = CutModel(
    "qwen4-35b-a3b",
    248320 // 20,
    {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 20000,
        "split_ngram_parts": 4,
        "eos_token_id": 0,
    },
)

SMALL_LORA = Job(SMALL_MODEL, FULL_ROWS)
LARGE_LORA = Job(LARGE_MODEL, FULL_ROWS)
SMALL_CHATS = Job(SMALL_MODEL, SHORT_CHATS)
LARGE_CHATS = Job(LARGE_MODEL, LONG_CHATS)
LARGE_INT8 = replace(LARGE_LORA, is_int8=True)
GRANITE = Job("ibm-granite/granite-3.1-1b-a400m-instruct", Rows(1, 1024, 1024))
F32_ROWS = Job(SMALL_MODEL, Rows(4, 512, 512), is_f32=True)


def in_bf16(job: Job, size: str, model: str, target: float) -> Case:
    """A case whose targets hold only where bf16 is fast."""
    case = Case(job.method, size, f"{model}, rows of 448", job.finetune)
    return replace(case, target=target, is_leaner=job.method == "lora") if has_fast_bf16() else case


CASES = [
    in_bf16(SMALL_LORA, "small", "135M", 2.0),
    in_bf16(LARGE_LORA, "large", "360M", 1.7),
    in_bf16(replace(SMALL_LORA, method="full"), "small", "135M", 1.5),
    in_bf16(replace(LARGE_LORA, method="full"), "large", "360M", 1.5),
    Case("f32", "small", "135M, short chats", replace(SMALL_CHATS, is_f32=True).finetune, 1.5),
    Case("f32", "large", "135M, rows of 512", F32_ROWS.finetune, 1.35),
    Case("f32", "large", "The same, in full", replace(F32_ROWS, method="full").finetune, 1.25),
    Case("chats", "small", "135M, short chats", SMALL_CHATS.finetune),
    Case("chats", "large", "360M, long chats", LARGE_CHATS.finetune),
    Case("experts", "small", "512 wide, 2 of 8", Mixture(512, 8, 2).finetune),
    Case("experts", "large", "1,024 wide, 8 of 64", Mixture(1024, 64, 8).finetune),
    *QWEN3_5.cases("qwen3.5"),
    *GEMMA4.cases("gemma4"),
    *QWEN4.cases("qwen4"),
    Case("int8", "large", "360M, rows of 448", LARGE_INT8.finetune, 2.3 if has_vnni() else None),
    Case(
        "int8-gain",
        "large",
        "360M, rows of 448",
        LARGE_INT8.beside_itself,
        1.25 if has_fast_bf16() else 1.3,
    ),
    Case(
        "granite",
        "large",
        "1B-A400M, a row of 1,024",
        lambda it: GRANITE.finetune(it, EXPERT_KERNELS),
        2.0,
    ),
    Case("nf4", "small", "135M, short chats", replace(SMALL_CHATS, is_nf4=True).finetune),
    Case("nf4", "large", "360M, long chats", replace(LARGE_CHATS, is_nf4=True).finetune),
    Case("eval", "small", "135M, short chats", SMALL_CHATS.evaluate),
    Case("eval", "large", "360M, long chats", LARGE_CHATS.evaluate),
]
