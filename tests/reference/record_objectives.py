"""Records what TRL's DPO, KTO and GRPO trainers make of a tiny model, for tests/cli/objectives.rs.

    python tests/reference/record_objectives.py target/release/rpipe

This writes the folder `objectives` again. Each job has a recipe, TRL's figures for each step, and
what TRL added to each tensor. In GRPO, TRL is given the answers that rpipe drew, and scores them
by itself.
"""

import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import record
import tokenizers
import torch
import transformers
import trl
from cases import CASES
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "objectives"
END = "<end>"
TOKENS = [END, "<user>", "<reply>", *"abcdefghijkl "]
TEMPLATE = (
    "{% for m in messages %}{{ '<reply>' if m.role == 'assistant' else '<user>' }}{{ m.content }}"
    "<end>{% endfor %}{% if add_generation_prompt %}<reply>{% endif %}"
)
# Patterns and their weights. They are rare enough that some groups earn nothing.
REWARDS = {"^[ab]": 1.0, "[cd][ef]": -0.5}
ROWS = {"dpo": "pairs.jsonl", "kto": "verdicts.jsonl", "grpo": "prompts.jsonl"}
TRL_KEYS = {
    "loss": "loss_type",
    "generations": "num_generations",
    "max_tokens": "max_completion_length",
}
FIGURES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "rewards/margins": "reward_margin",
    "rewards/accuracies": "reward_accuracy",
    "reward": "reward",
    "reward_std": "reward_std",
    "completions/mean_length": "completion_tokens",
    "frac_reward_zero_std": "equal_groups",
}
LOGGER = """import sys
with open(sys.argv[1], "w") as log:
    for line in sys.stdin:
        log.write(line)
        print(0)
"""


@dataclass(frozen=True)
class Job:
    objective: str
    method: str = "lora"
    # Of the recipe's section for the objective.
    keys: dict[str, Any] = field(default_factory=dict)


DRAWS = {"generations": 4, "max_tokens": 10}
JOBS = {
    "dpo": Job("dpo"),
    "dpo-ipo": Job("dpo", keys={"loss": "ipo", "beta": 0.5}),
    "dpo-hinge": Job("dpo", keys={"loss": "hinge", "beta": 2.0}),
    "dpo-full": Job("dpo", "full"),
    "kto": Job("kto", keys={"desirable_weight": 1.3, "undesirable_weight": 0.6}),
    "kto-full": Job("kto", "full", {"beta": 0.3}),
    "grpo": Job("grpo", keys=DRAWS | {"temperature": 0.8}),
    "grpo-kl": Job("grpo", keys=DRAWS | {"temperature": 1.2, "beta": 0.3}),
    "grpo-full": Job("grpo", "full", DRAWS | {"beta": 0.1}),
}


def write_tokenizer() -> None:
    letters = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: id_ for id_, token in enumerate(TOKENS)}, [])
    )
    letters.decoder = tokenizers.decoders.Fuse()
    letters.add_special_tokens(TOKENS[:3])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token=END, pad_token=END, chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(FOLDER / "model")


def write_rows() -> None:
    draw = random.Random(2)

    def turn(role: str, letters: str) -> list[dict[str, str]]:
        text = "".join(draw.choices(letters, k=draw.randint(2, 14)))
        return [{"role": role, "content": text}]

    def prompt(index: int) -> list[dict[str, str]]:
        history = turn("user", "abl") + turn("assistant", "cdk") if index % 3 == 0 else []
        return history + turn("user", "abcdefghijkl ")

    good, bad = "abcdefg", "efghijk"
    pairs = [
        {
            "prompt": prompt(at),
            "chosen": turn("assistant", good),
            "rejected": turn("assistant", bad),
        }
        for at in range(record.ROWS)
    ]
    labels = [draw.random() < 0.7 for _ in pairs]
    verdicts = [
        {
            "prompt": it["prompt"],
            "completion": it["chosen" if label else "rejected"],
            "label": label,
        }
        for it, label in zip(pairs, labels, strict=True)
    ]
    # TRL leaves a last, short batch of prompts out.
    prompts = [{"prompt": it["prompt"]} for it in pairs[:20]]
    for name, rows in zip(ROWS.values(), [pairs, verdicts, prompts], strict=True):
        record.write_lines(FOLDER / name, rows)


def recipe_of(job: Job) -> str:
    keys = {
        "model.path": "model",
        "data.train": ROWS[job.objective],
        "data.shuffle": False,
        "train.objective": job.objective,
        "train.method": job.method,
        "train.steps": record.STEPS,
        "train.batch_size": record.BATCH_SIZE,
        "train.learning_rate": record.LEARNING_RATE,
        "train.lr_schedule": "linear",
        "train.warmup_steps": record.WARMUP_STEPS,
        "train.weight_decay": record.WEIGHT_DECAY,
        "train.betas": record.BETAS,
        **({"lora.from": "start"} if job.method == "lora" else {"output.dtype": "f32"}),
        **{f"{job.objective}.{key}": value for key, value in job.keys.items()},
    }
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items()]
    for pattern, weight in REWARDS.items() if job.objective == "grpo" else []:
        lines.append(f"\n[[rewards]]\nkind = 'regex'\npattern = '{pattern}'\nweight = {weight}\n")
    return "".join(lines)


def drawn_answers(rpipe: str, job: Job) -> list[dict[str, Any]]:
    """Each answer of a run, as a reward command of no weight is told it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FOLDER, Path(scratch) / "case")
        command = json.dumps([sys.executable, "-c", LOGGER, "answers.jsonl"])
        logger = f"\n[[rewards]]\ncommand = {command}\nweight = 0\n"
        (folder / "logged.toml").write_text(recipe_of(job) + logger)
        arguments = ["finetune", str(folder / "logged.toml"), "--set=hardware.devices=['cpu']"]
        subprocess.run([rpipe, *arguments, f"--set=output.dir={folder}/run"], check=True)
        return [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]


class ReplayingTrainer(trl.GRPOTrainer):
    answers: list[dict[str, Any]]

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> tuple[Any, None, None]:
        tokenizer = self.processing_class
        completions = []
        for ids in prompt_ids:
            answer = self.answers.pop(0)
            asked = tokenizer.apply_chat_template(answer["prompt"], add_generation_prompt=True)
            assert asked["input_ids"] == ids
            ended = tokenizer(answer["completion"] + END)["input_ids"]
            completions.append(ended[: self.max_completion_length])
        return completions, None, None


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    texts = ["".join(TOKENS[id_] for id_ in ids).removesuffix(END) for ids in completion_ids]
    return [
        sum(weight for pattern, weight in REWARDS.items() if re.search(pattern, text))
        for text in texts
    ]


def trainer_of(job: Job, model: Any, scratch: str) -> Any:
    settings = {
        "output_dir": scratch,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "max_steps": record.STEPS,
        "per_device_train_batch_size": record.BATCH_SIZE * job.keys.get("generations", 1),
        "learning_rate": record.LEARNING_RATE,
        "warmup_steps": record.WARMUP_STEPS,
        "weight_decay": record.WEIGHT_DECAY,
        "adam_beta1": record.BETAS[0],
        "adam_beta2": record.BETAS[1],
        **{TRL_KEYS.get(key, key): value for key, value in job.keys.items()},
    }
    lines = (FOLDER / ROWS[job.objective]).read_text().splitlines()
    parts = {
        "model": model,
        "train_dataset": datasets.Dataset.from_list([json.loads(line) for line in lines]),
        "processing_class": transformers.PreTrainedTokenizerFast.from_pretrained(FOLDER / "model"),
    }
    if job.objective == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(**settings), **parts)
    if job.objective == "kto":
        # It would shuffle the rows once, whatever its sampler.
        with mock.patch.object(datasets.Dataset, "shuffle", lambda rows, seed: rows):
            return trl.KTOTrainer(args=trl.KTOConfig(**settings), **parts)
    config = trl.GRPOConfig(shuffle_dataset=False, **settings)
    return ReplayingTrainer(args=config, reward_funcs=reward, **parts)


def trained_tensors(job: Job, model: Any) -> dict[str, torch.Tensor]:
    if job.method == "lora":
        tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    else:
        tensors = dict(model.named_parameters())
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def record_job(rpipe: str, name: str, job: Job) -> None:
    (FOLDER / f"{name}.toml").write_text(recipe_of(job))
    model = record.load_model(FOLDER / "model")
    if job.method == "lora":
        model = peft.PeftModel.from_pretrained(model, FOLDER / "start", is_trainable=True)
    start = trained_tensors(job, model)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trainer_of(job, model, scratch)
        if job.objective == "grpo":
            trainer.answers = drawn_answers(rpipe, job)
        trainer.train()
    steps = [
        {ours: float(step[theirs]) for theirs, ours in FIGURES.items() if theirs in step}
        for step in trainer.state.log_history
        if "loss" in step
    ]
    record.write_lines(FOLDER / f"{name}.jsonl", steps)
    updates = {key: (it - start[key]).half() for key, it in trained_tensors(job, model).items()}
    save_file(updates, FOLDER / f"{name}.safetensors")


def main(rpipe: str) -> None:
    torch.manual_seed(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    plain = CASES["qwen3"]
    case = replace(plain, config=plain.config | {"vocab_size": len(TOKENS), "eos_token_id": 0})
    record.write_model(case, FOLDER / "model")
    record.write_start(case, FOLDER)
    write_tokenizer()
    write_rows()
    for name, job in JOBS.items():
        record_job(rpipe, name, job)


if __name__ == "__main__":
    main(*sys.argv[1:])
