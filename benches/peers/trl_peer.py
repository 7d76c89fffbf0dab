"""Trains LoRA with TRL's DPO or GRPO trainer on the CPU, and prints a JSON line for each step.

The set-up is rpipe's default, as in pytorch_peer.py. DPO's reference is scored ahead of the steps.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--objective", choices=["dpo", "grpo"], required=True)
    parser.add_argument("--rows", type=Path, required=True, help="JSONL of pairs or prompts")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True, help="pairs or prompts")
    parser.add_argument("--generations", type=int, default=1)
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--pattern", help="what GRPO rewards")
    parser.add_argument("--precision", choices=["bf16", "autocast", "f32"], default="bf16")
    parser.add_argument("--batched", action="store_true", help="a step in one forward pass")
    parser.add_argument("--compiled", action="store_true", help="torch.compile the layers")
    return parser.parse_args()


def load_model(arguments: argparse.Namespace) -> Any:
    dtype = torch.bfloat16 if arguments.precision == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    for layer in model.model.layers if arguments.compiled else []:
        layer.compile(dynamic=True)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False)


def trainer_of(arguments: argparse.Namespace, folder: str) -> Any:
    passes = 1 if arguments.batched else arguments.batch_size
    settings = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": arguments.precision == "autocast",
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "max_steps": arguments.steps,
        "per_device_train_batch_size": arguments.batch_size * arguments.generations // passes,
        "gradient_accumulation_steps": passes,
        "learning_rate": 1e-5,
    }
    rows = [json.loads(line) for line in arguments.rows.read_text().splitlines()]
    parts = {"model": load_model(arguments), "train_dataset": datasets.Dataset.from_list(rows)}
    if arguments.objective == "dpo":
        config = trl.DPOConfig(precompute_ref_log_probs=True, max_length=None, **settings)
        return trl.DPOTrainer(args=config, **parts)

    def reward(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
        return [float(bool(re.search(arguments.pattern, it[0]["content"]))) for it in completions]

    config = trl.GRPOConfig(
        num_generations=arguments.generations,
        max_completion_length=arguments.max_tokens,
        shuffle_dataset=False,
        **settings,
    )
    return trl.GRPOTrainer(args=config, reward_funcs=reward, **parts)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(arguments, folder)
        trainer.remove_callback(transformers.PrinterCallback)
        ends = [time.perf_counter()]
        clock = transformers.TrainerCallback()
        clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
        trainer.add_callback(clock)
        trainer.train()
    for logged, start, end in zip(trainer.state.log_history, ends, ends[1:], strict=False):
        line = {"loss": logged["loss"], "seconds": end - start}
        if arguments.objective == "grpo":
            line["completion_tokens"] = logged["completions/mean_length"]
        print(json.dumps(line))


if __name__ == "__main__":
    main()
