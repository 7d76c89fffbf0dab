"""The models and the seeded rows that the cases run on."""

import itertools
import json
import random
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VOCABULARY = 49152


@dataclass(frozen=True)
class Rows:
    """Random tokens. Rows of one length all have labels; the others are a prompt and a response."""

    batch_size: int
    shortest: int
    longest: int
    vocabulary: int = field(default=VOCABULARY, repr=False)

    def write(self, path: Path, steps: int) -> Path:
        draw = random.Random(1)
        with path.open("w") as file:
            for _ in range(steps * self.batch_size):
                length = draw.randint(self.shortest, self.longest)
                ids = [draw.randrange(self.vocabulary) for _ in range(length)]
                is_chat = self.shortest < self.longest
                prompt = int(length * draw.uniform(0.3, 0.7)) if is_chat else 0
                row = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
                file.write(json.dumps(row) + "\n")
        return path


def manual_sentences() -> list[str]:
    """Those of Python's own manual."""
    from pydoc_data.topics import topics

    sentences = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
    return [sentence for sentence in sentences if len(sentence) < 400]


def write_questions(path: Path, count: int, answer_sentences: int = 0) -> Path:
    """Prompts that ask about one of the manual's sentences; with two answers, if those have any."""
    sentences = manual_sentences()
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            question = f"Explain this, with an example: {draw.choice(sentences)}"
            row = {"prompt": [{"role": "user", "content": question}]}
            for side in ("chosen", "rejected") if answer_sentences else ():
                said = draw.choices(sentences, k=draw.randint(1, answer_sentences))
                row[side] = [{"role": "assistant", "content": " ".join(said)}]
            file.write(json.dumps(row) + "\n")
    return path


def write_chats(path: Path, megabytes: int) -> Path:
    """Chats of one to four exchanges, in sentences drawn from the manual."""
    sentences = manual_sentences()
    draw = random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        said = draw.choices(sentences, k=draw.randint(1, most))
        return {"role": role, "content": f"{' '.join(said)} ({draw.randrange(10**6)})"}

    with path.open("w") as file:
        written = 0
        while written < megabytes * 10**6:
            turns = [("user", 3), ("assistant", 8)] * draw.randint(1, 4)
            messages = list(itertools.starmap(message, turns))
            written += file.write(json.dumps({"messages": messages}) + "\n")
    return path


def write_recipe(folder: Path, keys: dict[str, object]) -> Path:
    """A recipe for the CPU, whose run goes to `folder`/run."""
    keys = {"hardware.devices": ["cpu"], "output.dir": str(folder / "run"), **keys}
    path = folder / "recipe.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    return path


def write_code(path: Path, megabytes: int) -> Path:
    """Chats that quote the installed packages' Python files, so that far fewer words repeat."""
    with path.open("w") as file:
        written = 0
        for source in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            text = source.read_text(errors="replace").replace("<|", "")
            for at in range(0, len(text) - 400, 3000):
                asked = {"role": "user", "content": text[at : at + 400]}
                answered = {"role": "assistant", "content": text[at + 400 : at + 3000]}
                written += file.write(json.dumps({"messages": [asked, answered]}) + "\n")
            if written >= megabytes * 10**6:
                return path
    raise SystemExit(f"the installed packages have less than {megabytes} MB of Python")
