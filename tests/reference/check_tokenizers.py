"""Checks rpipe's token ids against transformers', however a folder's files and class set them.

    pip install transformers
    python tests/reference/check_tokenizers.py [--rpipe BINARY] [MODEL ...]

Small tokenizers are trained on Python's manual, and saved under each family, class and way to list
added tokens. Each MODEL, a folder or a name on the hub, is checked too, as it is.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

Json = dict[str, Any]

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|go|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|go|>{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<unk>", "<s>", "</s>", "<|go|>", "<in-file>"]
PIECES = [
    *SPECIAL,
    *[
        "<think>",
        "<tool>",
        "<image>",
        "<extra>",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        "\u00a0",
        ".",
        "'s",
    ],
    *[
        "12345",
        " 7",
        "e\u0301",
        "é",
        "कि",
        "x\u0301",
        "字",
        " 字",
        "🙂",
        " the",
        " The",
        "class",
        " object",
        "x",
    ],
]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "olmo2", "olmo3", "phi3"]
WRAPPERS = ["mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
WRAPPERS += ["gemma3", "qwen3_5", "qwen3_5_moe", "gemma4", "qwen4", "qwen4_moe", "qwen4_exp"]
FAMILIES += ["granitemoe", "gemma4_text", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"]
FAMILIES += ["ministral3", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", *WRAPPERS]
CLASSES = {
    "bytes": [None, "PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizer"],
    "pieces": ["PreTrainedTokenizerFast", "LlamaTokenizerFast", "GemmaTokenizer"],
}


def trained(kind: str) -> Tokenizer:
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE(ignore_merges=True))
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet = sorted(set("".join(PIECES)))
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(topics.values(), trainer)
    if kind == "pieces":
        saved = json.loads(tokenizer.to_str())
        vocabulary = saved["model"]["vocab"]
        for token in ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]:
            vocabulary[token] = len(vocabulary)
        tokenizer = Tokenizer.from_str(json.dumps(saved))
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in SPECIAL])
    return tokenizer


def listings(tokenizer: Tokenizer) -> dict[str, dict[str, Json]]:
    """The contents of the files beside tokenizer.json, in each way to set its tokens."""
    size = tokenizer.get_vocab_size()
    own = {
        str(id_): {"content": token.content, "special": True, "normalized": False}
        for id_, token in tokenizer.get_added_tokens_decoder().items()
    }
    more = {str(size): {"content": "<think>"}, str(size + 5): {"content": "<tool>", "lstrip": True}}
    stripping = {id_: {**token, "rstrip": True} for id_, token in own.items()}
    fewer = dict(list(own.items())[:-1])
    older = {
        "added_tokens.json": {"<tool>": size + 1, "<think>": size},
        "special_tokens_map.json": {"eos_token": {"content": "<|endoftext|>"}, "bos_token": "<s>"},
    }
    configs: dict[str, Json] = {
        "plain": {},
        "listed": {"added_tokens_decoder": own | more},
        "stripping": {"added_tokens_decoder": stripping},
        "fewer": {"added_tokens_decoder": fewer},
        "named": {"additional_special_tokens": ["<extra>"], "image_token": "<image>"},
        "split": {"split_special_tokens": True},
        "spaced": {"add_prefix_space": True, "legacy": True},
        "unspaced": {"add_prefix_space": False, "bos_token": None},
    }
    files = {name: {"tokenizer_config.json": config} for name, config in configs.items()}
    return files | {"older": files["plain"] | older, "both": files["listed"] | older}


def chats(count: int) -> list[list[Json]]:
    draw = random.Random(0)
    sentences = " ".join(topics.values()).split(". ")

    def said(role: str) -> Json:
        pieces = draw.choices(PIECES, k=12) + draw.choices(sentences, k=1)
        draw.shuffle(pieces)
        return {"role": role, "content": "".join(pieces)[:400]}

    return [[said("user"), said("assistant")] for _ in range(count)]


def is_equal(rpipe: Path, model: str, rows: list[list[Json]], scratch: Path) -> bool:
    (scratch / "rows.jsonl").write_text("\n".join(json.dumps({"messages": it}) for it in rows))
    (scratch / "recipe.toml").write_text(f'model.path = "{model}"\ndata.train = "rows.jsonl"')
    command = [str(rpipe), "data", str(scratch / "recipe.toml"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    ours = [json.loads(line)["input_ids"] for line in done.stdout.splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if done.returncode != 0:
        print(done.stderr)
    return bool(ours == tokenizer.apply_chat_template(rows)["input_ids"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL")
    built = Path(__file__).parents[2] / "target/release/rpipe"
    parser.add_argument("--rpipe", type=Path, default=built)
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    rows = chats(40)
    counts: Counter[bool] = Counter()
    for kind, classes in CLASSES.items():
        tokenizer = trained(kind)
        cases = itertools.product(FAMILIES, classes, listings(tokenizer).items())
        for family, class_name, (listing, files) in cases:
            # transformers would drop most characters of such a text.
            if family.startswith(("qwen2", "qwen3_5", "qwen4") if kind == "pieces" else "gemma3"):
                continue
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                tokenizer.save(str(folder / "tokenizer.json"))
                config = {
                    "model_type": family,
                    "vocab_size": 2048,
                    "pad_token_id": None,
                    "hidden_size": 8,
                }
                config |= {"intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
                config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
                if "moe" in family:
                    config |= {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
                    config |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
                if family in WRAPPERS:
                    text = {key: value for key, value in config.items() if key != "model_type"}
                    config = {"model_type": family, "text_config": text}
                usual = {"eos_token": "</s>", "chat_template": TEMPLATE}
                usual |= {"tokenizer_class": class_name} if class_name else {}
                named = {"tokenizer_config.json": usual | files["tokenizer_config.json"]}
                for name, contents in (files | named | {"config.json": config}).items():
                    (folder / name).write_text(json.dumps(contents))
                equal = is_equal(given.rpipe, scratch, rows, folder)
            counts[equal] += 1
            if not equal:
                print(f"{kind}, {family}, {class_name}, {listing}: the ids differ")
    for model in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            equal = is_equal(given.rpipe, model, chats(5000), Path(scratch))
        counts[equal] += 1
        print(f"{model}: the ids {'are equal' if equal else 'differ'}")
    print(f"{counts[True]} folders equal, {counts[False]} differ")
    sys.exit(1 if counts[False] else 0)


if __name__ == "__main__":
    main()
