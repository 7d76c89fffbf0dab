"""What Python's libraries do in place of rpipe's commands, for benches/compare.py.

Each prints its seconds, which leave the imports out, and any figure to compare with rpipe's.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import accelerate
import datasets
import pyarrow.parquet
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig


def merge(adapter: str, out: str) -> None:
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="auto")
    model.merge_and_unload().save_pretrained(out)
    AutoTokenizer.from_pretrained(adapter).save_pretrained(out)


def data(model: str, chats: str) -> int:
    """Tokenises chats as TRL does, but makes no labels. Returns the count of tokens."""
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokenise(batch: dict[str, list[object]]) -> dict[str, object]:
        ids = tokenizer.apply_chat_template(batch["messages"], return_dict=True)["input_ids"]
        return {"input_ids": ids, "length": list(map(len, ids))}

    with tempfile.TemporaryDirectory(dir=Path(chats).parent) as cache:
        kind = "parquet" if chats.endswith(".parquet") else "json"
        rows = datasets.load_dataset(kind, data_files=chats, split="train", cache_dir=cache)
        cores = len(os.sched_getaffinity(0))
        rows = rows.map(tokenise, batched=True, num_proc=cores, remove_columns=["messages"])
        return sum(rows["length"])


def shards(chats: str, count: str) -> None:
    """Saves a JSONL file as Parquet shards beside it, for both sides to read."""
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(dir=Path(chats).parent) as cache:
        rows = datasets.load_dataset("json", data_files=chats, split="train", cache_dir=cache)
        for index in range(int(count)):
            rows.shard(int(count), index).to_parquet(Path(chats).with_name(f"{index:05}.parquet"))


def huge_row(path: str, ids: str) -> None:
    """Saves a Parquet file of short rows, and one with that many ids."""
    rows = {"input_ids": [[1, 2]] * 999 + [[1] * int(ids)]}
    pyarrow.parquet.write_table(pyarrow.table(rows), path)


def estimate(model: str) -> None:
    """What `accelerate estimate-memory` does: it sizes the weights, and plans nothing."""
    with accelerate.init_empty_weights():
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    accelerate.utils.calculate_maximum_sizes(empty)


def mixture(
    folder: str, tokenizer: str, vocabulary: str, hidden: str, experts: str, chosen: str
) -> None:
    """Saves a mixture of experts with seeded random weights, for both sides to train."""
    config = Qwen3MoeConfig(
        vocab_size=int(vocabulary),
        hidden_size=int(hidden),
        num_hidden_layers=4,
        num_attention_heads=int(hidden) // 64,
        num_key_value_heads=4,
        num_experts=int(experts),
        num_experts_per_tok=int(chosen),
        moe_intermediate_size=int(hidden) // 2,
        norm_topk_prob=True,
    )
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def cut_model(folder: str, tokenizer: str, shape: str, keys: str) -> None:
    """Saves a shape's text model with these keys, in JSON, and seeded random weights."""
    written = json.loads(Path(shape, "config.json").read_text())
    written["text_config"] |= json.loads(keys)
    config = AutoConfig.for_model(**written).get_text_config()
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def answers(model: str, prompts: str, max_tokens: str, dtype: str, cache: str) -> int:
    """Loads a model, and answers greedily in one batch. Returns the answers' count of tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    chats = [json.loads(line)["prompt"] for line in Path(prompts).read_text().splitlines()]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    with torch.inference_mode():
        texts = loaded.generate(
            **batch, do_sample=False, max_new_tokens=int(max_tokens), cache_implementation=cache
        )
    end = tokenizer.eos_token_id
    written = texts[:, batch["input_ids"].shape[1] :].tolist()
    return sum(ids.index(end) + 1 if end in ids else len(ids) for ids in written)


def main() -> None:
    tools: list[Callable[..., int | None]] = [merge, data, shards, huge_row, estimate]
    tools += [mixture, cut_model, answers]
    name, *arguments = sys.argv[1:]
    start = time.perf_counter()
    result = next(tool for tool in tools if tool.__name__ == name)(*arguments)
    print(json.dumps({"seconds": time.perf_counter() - start, "result": result}))


if __name__ == "__main__":
    main()
