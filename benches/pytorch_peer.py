"""Trains with PyTorch + PEFT at their best, and prints a JSON line for each step.

The set-up is rpipe's default: rank 16 on all linear layers or else every weight, AdamW, clipping at
1. Rows go through one at a time, so there is no padding; nothing is recomputed; only targets get
logits.
"""

import argparse
import json
import time
from pathlib import Path

import peft
import torch
import transformers

Row = tuple[torch.Tensor, torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--random-weights", action="store_true", help="read config.json alone")
    parser.add_argument("--rows", type=Path, help="JSONL of input_ids and labels; else random")
    parser.add_argument("--length", type=int, default=512, help="of random rows")
    parser.add_argument("--method", choices=["lora", "full"], default="lora")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--device", default="cpu", help="f32 on cpu, bf16 on cuda")
    return parser.parse_args()


def load_model(arguments: argparse.Namespace) -> torch.nn.Module:
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    loader = transformers.AutoModelForCausalLM
    if arguments.random_weights:
        config = transformers.AutoConfig.from_pretrained(arguments.model)
        with torch.device(arguments.device):
            model = loader.from_config(config).to(dtype)
    else:
        model = loader.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
    if arguments.method == "full":
        whole: torch.nn.Module = model.train()
        return whole
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    # Left to itself PEFT runs the adapters of a bf16 model in f32, which is slower.
    adapted: torch.nn.Module = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    return adapted.train()


def load_rows(arguments: argparse.Namespace, vocabulary: int) -> list[Row]:
    if arguments.rows is None:
        ids = torch.randint(vocabulary, (arguments.steps * arguments.batch_size, arguments.length))
        return [(row, row) for row in ids]
    rows = map(json.loads, arguments.rows.read_text().splitlines())
    return [(torch.tensor(row["input_ids"]), torch.tensor(row["labels"])) for row in rows]


def backward(model: torch.nn.Module, batch: list[Row], device: str) -> float:
    places = [(labels[1:] != -100).nonzero().flatten() for _, labels in batch]
    targets = sum(map(len, places))
    # Sent ahead, so that no copy stalls a GPU between rows.
    rows = [
        [tensor.to(device) for tensor in (ids[None], at, labels[at + 1])]
        for (ids, labels), at in zip(batch, places, strict=True)
    ]
    total = torch.zeros((), device=device)
    for ids, at, labels in rows:
        logits = model(input_ids=ids, logits_to_keep=at, use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum") / targets
        loss.backward()
        total += loss.detach()
    return float(total)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(1)
    model = load_model(arguments)
    rows = load_rows(arguments, transformers.AutoConfig.from_pretrained(arguments.model).vocab_size)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rate = 2e-4 if arguments.method == "lora" else 1e-5
    optimizer = torch.optim.AdamW(weights, lr=rate, weight_decay=0.0, fused=True)
    for step in range(arguments.steps):
        start = time.perf_counter()
        batch = rows[step * arguments.batch_size :][: arguments.batch_size]
        loss = backward(model, batch, arguments.device)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if arguments.device != "cpu":
            torch.cuda.synchronize(arguments.device)
        tokens = sum(len(ids) for ids, _ in batch)
        line = {"loss": loss, "tokens": tokens, "seconds": time.perf_counter() - start}
        if arguments.device != "cpu":
            line["vram_bytes"] = torch.cuda.max_memory_reserved(arguments.device)
        print(json.dumps(line, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main()
