"""Small tokenizers of each kind that the families publish, trained on the licences' texts."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SIZE = 1024
START, END, TURN = CONTROL = ["<s>", "</s>", "<|turn|>"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
# The alternatives of each pattern of words.
WORDS = {
    "llama3": [SUFFIXES, BEFORE + r"\p{L}+", r"\p{N}{1,3}", SIGNS + r"[\r\n]*"],
    "qwen2": [SUFFIXES, BEFORE + r"\p{L}+", r"\p{N}", SIGNS + r"[\r\n]*"],
    "qwen3.5": [SUFFIXES, BEFORE + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"],
    "tekken": [
        f"{BEFORE}{UPPER}*{LOWER}+",
        f"{BEFORE}{UPPER}+{LOWER}*",
        r"\p{N}",
        SIGNS + r"[\r\n/]*",
    ],
    "o200k": [
        f"{BEFORE}{UPPER}*{LOWER}+{SUFFIXES}?",
        f"{BEFORE}{UPPER}+{LOWER}*{SUFFIXES}?",
        r"\p{N}{1,3}",
        SIGNS + r"[\r\n/]*",
    ],
}
TEXTS = sorted(str(file) for file in Path(__file__).parents[2].glob("LICENSE-*"))


def of_bytes(kind: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex("|".join([*WORDS[kind], SPACES])), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=CONTROL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train(TEXTS, trainer)
    return tokenizer


def of_characters(kind: str) -> Tokenizer:
    """As converted from SentencePiece. Llama 2's puts a space before the text, and Gemma's none."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = CONTROL + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=SIZE, special_tokens=first, show_progress=False)
    learner.train(TEXTS, trainer)
    learnt = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"] if "\n" not in "".join(pair)]
    vocabulary = {
        token if token == "\n" or "\n" not in token else f"<unused{id_}>": id_
        for token, id_ in learnt["vocab"].items()
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    front = [normalizers.Prepend("▁")] if kind == "llama2" else []
    tokenizer.normalizer = normalizers.Sequence([*front, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(CONTROL)
    return tokenizer


def write_tokenizer(kind: str, folder: Path) -> None:
    tokenizer = of_bytes(kind) if kind in WORDS else of_characters(kind)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": START,
        "eos_token": END,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
