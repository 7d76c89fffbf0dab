"""Trains or evaluates with PyTorch + PEFT, and prints a JSON line for each step.

The set-up is rpipe's default: rank 16 on all linear layers or else every weight, AdamW, clipping at
1. There is no activation checkpointing, and only tokens with a label get logits.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers

IGNORED = -100
NOT_ADAPTED = ("lm_head", "router.proj", "index_qk_proj")


class Row(NamedTuple):
    ids: torch.Tensor
    labels: torch.Tensor


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--random-weights", action="store_true", help="read config.json alone")
    parser.add_argument("--rows", type=Path, help="JSONL of input_ids and labels; else random")
    parser.add_argument("--length", type=int, default=512, help="of random rows")
    parser.add_argument("--method", choices=["lora", "full", "eval"], default="lora")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["bf16", "autocast", "f32"], default="bf16")
    parser.add_argument("--batched", action="store_true", help="pad a step's rows into one batch")
    parser.add_argument("--compiled", action="store_true", help="torch.compile layers and loss")
    parser.add_argument("--nf4", action="store_true", help="quantise with bitsandbytes")
    parser.add_argument("--experts", help="transformers' experts_implementation")
    return parser.parse_args()


def load_model(arguments: argparse.Namespace) -> transformers.PreTrainedModel:
    dtype = torch.bfloat16 if arguments.precision == "bf16" else torch.float32
    options = {"dtype": dtype}
    if arguments.experts:
        options["experts_implementation"] = arguments.experts
    if arguments.nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    loader = transformers.AutoModelForCausalLM
    if arguments.random_weights:
        config = transformers.AutoConfig.from_pretrained(arguments.model)
        with torch.device(arguments.device):
            model = loader.from_config(config, **options)
    else:
        model = loader.from_pretrained(arguments.model, **options).to(arguments.device)
    if arguments.method == "lora":
        add_adapter(model)
    if arguments.compiled:
        for layer in model.model.layers:
            layer.compile()
    return model.train(arguments.method != "eval")


def add_adapter(model: transformers.PreTrainedModel) -> None:
    experts = [name for name, _ in model.named_parameters() if ".experts." in name]
    linear = [name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)]
    lora = peft.LoraConfig(
        r=16,
        lora_alpha=32,
        target_modules=[name for name in linear if not name.endswith(NOT_ADAPTED)],
        target_parameters=experts or None,
    )
    # Left to itself PEFT runs the adapters of a bf16 model in f32, which is slower.
    peft.get_peft_model(model, lora, autocast_adapter_dtype=False)


def load_rows(arguments: argparse.Namespace, vocabulary: int) -> list[Row]:
    if arguments.rows is None:
        ids = torch.randint(vocabulary, (arguments.steps * arguments.batch_size, arguments.length))
        return [Row(row, row) for row in ids]
    rows = map(json.loads, arguments.rows.read_text().splitlines())
    return [Row(torch.tensor(row["input_ids"]), torch.tensor(row["labels"])) for row in rows]


class MicroBatch:
    """Rows padded on the right, which causal attention needs no mask for."""

    def __init__(self, rows: list[Row], device: str) -> None:
        pad = torch.nn.utils.rnn.pad_sequence
        labels = pad([row.labels for row in rows], batch_first=True, padding_value=IGNORED)
        following = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        places = (following != IGNORED).nonzero().flatten()
        self.ids = pad([row.ids for row in rows], batch_first=True).to(device)
        self.places = places.to(device)
        self.labels = following[places].to(device)


def summed_loss(
    hidden: torch.Tensor, head: torch.nn.Module, labels: torch.Tensor, cap: float | None
) -> torch.Tensor:
    logits = head(hidden).float()
    if cap:
        logits = cap * torch.tanh(logits / cap)
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")


def run_passes(
    model: transformers.PreTrainedModel,
    loss_of: Callable[..., torch.Tensor],
    rows: list[Row],
    arguments: argparse.Namespace,
) -> float:
    """The mean loss of a step's rows, whose gradients are left in the model if it is training."""
    groups = [rows] if arguments.batched else [[row] for row in rows]
    # Sent ahead, so that no copy stalls a GPU between rows.
    micro_batches = [MicroBatch(group, arguments.device) for group in groups]
    loss_tokens = sum(len(micro.labels) for micro in micro_batches)
    total = torch.zeros((), device=arguments.device)
    for micro in micro_batches:
        with torch.autocast(total.device.type, torch.bfloat16, arguments.precision == "autocast"):
            hidden = model.model(input_ids=micro.ids, use_cache=False).last_hidden_state
            picked = hidden.flatten(0, 1)[micro.places]
            if scaling := getattr(model.config, "logits_scaling", None):
                picked = picked / scaling
            cap = getattr(model.config, "final_logit_softcapping", None)
            loss = loss_of(picked, model.lm_head, micro.labels, cap) / loss_tokens
        if model.training:
            loss.backward()
        total += loss.detach()
    return float(total)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(1)
    model = load_model(arguments)
    torch.set_grad_enabled(model.training)
    loss_of = torch.compile(summed_loss) if arguments.compiled else summed_loss
    rows = load_rows(arguments, model.config.vocab_size)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rate = 2e-4 if arguments.method == "lora" else 1e-5
    optimizer = torch.optim.AdamW(weights, lr=rate, weight_decay=0.0, fused=True)
    for step in range(arguments.steps):
        start = time.perf_counter()
        batch = rows[step * arguments.batch_size :][: arguments.batch_size]
        loss = run_passes(model, loss_of, batch, arguments)
        if model.training:
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if arguments.device != "cpu":
            torch.cuda.synchronize(arguments.device)
        tokens = sum(len(row.ids) for row in batch)
        line = {"loss": loss, "tokens": tokens, "seconds": time.perf_counter() - start}
        line["loss_tokens"] = sum(int((row.labels[1:] != IGNORED).sum()) for row in batch)
        if arguments.device != "cpu":
            line["vram_bytes"] = torch.cuda.max_memory_reserved(arguments.device)
        print(json.dumps(line, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main()
