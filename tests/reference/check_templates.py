"""Checks rpipe's text and targets against transformers, on each chat template that trl ships.

    pip install transformers trl
    python tests/reference/check_templates.py [--rpipe BINARY] [--show] [NAME ...]

Each template gets a made-up model, whose tokenizer has a token for each byte and for each control
token that the template writes. On each chat:

- rpipe's tokens must be those of `apply_chat_template`. Reasoning and arguments can be given in
  several forms, and it must be a form that the template reads, if there is one;
- rpipe may refuse the chat only if transformers refuses it in every form;
- the targets must hold each answer that is in a text just once, and nothing from any other turn;
- if the template shows a last turn's reasoning, each turn's must be a target just once. Such a turn
  may get a text of its own, which is transformers' for the chat up to that turn;
- where the generation prompt starts the text, the last turn's targets must begin at its end;
- the last turn's targets must end with a control token, or with a warning if none follows;
- whatever the template leaves out must be warned of.

Some templates write a call only if its content is null, and `apply_chat_template` drops null
fields. Where it thus loses the call in every form, rpipe's text must be that of the renderer
beneath it. Those chats are counted apart.

Some templates strip all reasoning, though their models write it. A turn's text must then be the
generation prompt, the reasoning, and the template's own text from the answer on. Those too are
counted apart, like those that get the empty thought that ends Gemma 4's prompt.

Templates for images, which cannot render a message that is a string, are skipped.
"""

import argparse
import importlib.util
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

CONTROL = re.compile(
    r"<[|\uff5c][^<>\s]*>|<[^<>\s]*\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?s>|</assistant>"
)
# What the model is given starts with GIVEN, and what it should learn to say with SAID.
WORD = re.compile(r"(?:GIVEN|SAID)\w+")
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
FIELDS = ["reasoning_content", "thinking", "reasoning"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 16384,
}
RECIPE = 'model.path = "model"\ndata = { train = "row.jsonl", max_length = 16384 }\n'
PLACE = {"type": "string", "description": "A <café> & its town"}
FUNCTION = {
    "name": "weather",
    "description": "GIVENtool tells the weather",
    "parameters": {"type": "object", "properties": {"place": PLACE}, "required": ["place"]},
}


def turn(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def chats() -> dict[str, Json]:
    first = [turn("user", "GIVEN1 Où?"), turn("assistant", "SAID1 Ici.")]
    second = [turn("user", " GIVEN2\nand then? "), turn("assistant", "SAID2 *one*\n\ntwo\n")]
    thought = [first[0], {**first[1], "reasoning_content": "SAIDthought1 Hm."}]
    again = [second[0], {**second[1], "reasoning_content": "SAIDthought2 So."}]
    function = {"name": "weather", "arguments": {"place": "SAIDplace <é>", "days": [1, 2.5]}}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    call = turn("assistant", "", tool_calls=calls)
    result = turn("tool", "GIVENresult 20°", tool_call_id="call00001", name="weather")
    tools = [{"type": "function", "function": FUNCTION}]
    reasoned_call = {**call, "reasoning_content": "SAIDthought3 Ask."}
    return {
        "plain": {"messages": first},
        "system": {"messages": [turn("system", "GIVENsystem Be brief."), *first]},
        "multi-turn": {"messages": first + second},
        "reasoning": {"messages": thought},
        "multi-turn reasoning": {"messages": thought + again},
        "call": {"messages": [first[0], call], "tools": tools},
        "tool": {"messages": [first[0], call, result, first[1], *second], "tools": tools},
        "reasoned tool": {
            "messages": [first[0], reasoned_call, result, thought[1]],
            "tools": tools,
        },
    }


def in_form(chat: Json, reasoning: str, arguments: str, silence: str | None = "") -> Json:
    """The same chat, with another form of reasoning, of arguments and of a call's content."""
    changed: Json = json.loads(json.dumps(chat))
    for message in changed["messages"]:
        if thought := message.pop("reasoning_content", None):
            if reasoning == "inline":
                message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
            else:
                message[reasoning] = thought
        message["content"] = message["content"] or silence
        for call in message.get("tool_calls", []) if arguments == "string" else []:
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return changed


def tokenizer_for(template: str, control: list[str]) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(control)
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def render(tokenizer: Any, chat: Json, prompt: bool = False) -> str | None:
    messages = chat["messages"][:-1] if prompt else chat["messages"]
    options = {"tools": chat.get("tools"), "add_generation_prompt": prompt}
    try:
        if chat.get("keeps_nulls"):
            options |= {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
            return str(render_jinja_template([messages], **options)[0][0])
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except Exception:  # A template can raise anything.
        return None


def accepted(tokenizer: Any, chat: Json, given: str) -> dict[str, Json]:
    """The texts that rpipe may give for a chat whose reasoning is in the form `given`."""
    forms = [given, *FIELDS]
    if "think>" in tokenizer.chat_template:
        forms.append("inline")
    texts = {}
    for choice in itertools.product(forms, ["object", "string"], ["", None]):
        form = in_form(chat, *choice)
        if (text := render(tokenizer, form)) is not None:
            texts[text] = form
    # Arguments that are quoted twice, or written as Python writes them, were in the wrong form.
    sound = {t: form for t, form in texts.items() if '\\"place' not in t and "{'place" not in t}
    texts = sound or texts
    # Tags left in the content pass through any template, which does not show that it reads them.
    kept = [len(set(WORD.findall(t))) for t in texts if "<think>\nSAID" not in t] or [0]
    return {t: form for t, form in texts.items() if len(set(WORD.findall(t))) >= max(kept)}


def beginnings(chat: Json) -> list[Json]:
    """The chat up to each of its assistant's turns."""
    messages = chat["messages"]
    ends = [at + 1 for at, message in enumerate(messages) if message["role"] == "assistant"]
    return [{**chat, "messages": messages[:end]} for end in ends]


def spliced(tokenizer: Any, chat: Json, text: str) -> Json | None:
    """The form of a chat for which `text` is the prompt, the last reasoning, and its answer."""
    *before, last = chat["messages"]
    thought = last.get("reasoning_content")
    bare = {key: value for key, value in last.items() if key != "reasoning_content"}
    for choice in itertools.product([*FIELDS, "inline"], ["object", "string"], ["", None]):
        form = in_form({**chat, "messages": [*before, bare]}, *choice)
        form["keeps_nulls"] = choice[2] is None
        prompt, whole = render(tokenizer, form, prompt=True), render(tokenizer, form)
        if thought and prompt and whole and text.startswith(prompt):
            opening, found, answer = text[len(prompt) :].partition(thought)
            answer = answer.lstrip().removeprefix("</think>").lstrip()
            is_open = (prompt + opening).rstrip().endswith("<think>")
            if found and is_open and "SAID" in answer and whole.endswith(answer):
                return form
    return None


def targets_of(tokenizer: Any, example: Json) -> str:
    return str(tokenizer.decode([label for label in example["labels"] if label != -100]))


def reasoning_forms(tokenizer: Any) -> list[str]:
    """The fields, and tags too if the template knows them and keeps them in a plain answer."""
    inline = render(tokenizer, in_form(chats()["reasoning"], "inline", "string")) or ""
    keeps_tags = "think>" in tokenizer.chat_template and "SAIDthought" in inline
    return [*FIELDS, "inline"] if keeps_tags else FIELDS


def judge_words(tokenizer: Any, chat: Json, examples: list[Json], warnings: str) -> str | None:
    """What is wrong with the choice of targets over all of a chat's examples, if anything."""
    shown = set(WORD.findall("".join(tokenizer.decode(it["input_ids"]) for it in examples)))
    said = {word for word in shown if word.startswith("SAID")}
    for beginning in beginnings(chat):
        thought = beginning["messages"][-1].get("reasoning_content", "")
        forms = itertools.product(reasoning_forms(tokenizer), ["object", "string"], ["", None])
        if any(thought in (render(tokenizer, in_form(beginning, *it)) or "") for it in forms):
            said |= set(WORD.findall(thought))
    trained = WORD.findall(" ".join(targets_of(tokenizer, it) for it in examples))
    if sorted(trained) != sorted(said):
        return f"the targets should hold just {sorted(said)}, each once"
    if set(WORD.findall(json.dumps(chat))) - shown and not warnings:
        return "something is left out with no warning"
    return None


def judge(tokenizer: Any, texts: dict[str, Json], example: Json, warnings: str) -> str | None:
    """What is wrong with one of rpipe's examples, if anything."""
    ids, labels = example["input_ids"], example["labels"]
    text = tokenizer.decode(ids)
    if text not in texts or ids != tokenizer.encode(text, add_special_tokens=False):
        return f"the text is not one of transformers', such as {next(iter(texts), None)!r}"
    if re.search("response|output|result", CONTROL.sub("", targets_of(tokenizer, example))):
        return "the targets hold the frame of a tool's result"
    end = max(at for at, label in enumerate(labels) if label != -100) + 1
    start = max(at for at in range(end) if labels[at] == -100) + 1
    prompt = render(tokenizer, texts[text], prompt=True) or ""
    before = tokenizer.decode(ids[:start])
    if prompt.endswith(EMPTY_THOUGHT) and before == prompt.removesuffix(EMPTY_THOUGHT):
        return "the last turn lacks its prompt's empty thought"
    if text.startswith(prompt) and "SAID" not in prompt[len(before) :] and before != prompt:
        closed = render(tokenizer, {**texts[text], "messages": texts[text]["messages"][:-1]})
        if prompt != closed:
            return "the last turn's targets do not start at the end of the generation prompt"
    ends_well = CONTROL.fullmatch(tokenizer.decode(ids[end - 1]))
    if not ends_well and "may not learn to stop" not in warnings:
        return "the last turn has no end-of-turn token, and there is no warning"
    if CONTROL.search(tokenizer.decode(ids[end:])) and not ends_well:
        return "the last turn's targets stop before its end-of-turn token"
    return None


def marked(tokenizer: Any, example: Json) -> str:
    pairs = zip(example["input_ids"], example["labels"], strict=True)
    runs = itertools.groupby(pairs, key=lambda pair: pair[1] != -100)
    texts = ((is_target, tokenizer.decode([pair[0] for pair in run])) for is_target, run in runs)
    return "".join(f"«{text}»" if is_target else text for is_target, text in texts)


def allowed(
    tokenizer: Any, chat: Json, given: str, examples: list[Json]
) -> tuple[dict[str, Json], str]:
    """The texts that a chat's examples may have, and the name under which the chat is counted."""
    verdict = "chats equal"
    texts: dict[str, Json] = {}
    parts = beginnings(chat) if "reasoning_content" in json.dumps(chat) else [chat]
    if not accepted(tokenizer, chat, given):
        parts = [chat]
    for part in parts:
        found = accepted(tokenizer, part, given)
        if "tools" in part and not any("SAIDplace" in text for text in found):
            form = {**in_form(part, "reasoning_content", "string", None), "keeps_nulls": True}
            if "SAIDplace" in (text := render(tokenizer, form) or ""):
                found, verdict = {text: form}, "chats equal to the renderer's with null content"
        texts |= found
    for text in (tokenizer.decode(example["input_ids"]) for example in examples):
        forms = (spliced(tokenizer, part, text) for part in parts if text not in texts)
        if matched := next(filter(None, forms), None):
            texts[text], verdict = matched, "chats with reasoning put back"
        before, found, after = text.rpartition(EMPTY_THOUGHT)
        if found and text not in texts and before + after in texts:
            texts[text], verdict = texts[before + after], "chats with an empty thought put back"
    return texts, verdict


def check(path: Path, rpipe: Path, folder: Path, show: bool) -> Counter[str]:
    template = path.read_text()
    probe = tokenizer_for(template, [])
    samples = [render(probe, chat) or "" for chat in chats().values()]
    if "SAID1" not in samples[0]:
        print(f"{path.stem}: skipped, as transformers cannot render a plain chat with it")
        return Counter(["templates skipped"])
    tokenizer = tokenizer_for(template, sorted(set(CONTROL.findall("".join(samples)))))
    tokenizer.save_pretrained(folder / "model")
    (folder / "model/config.json").write_text(json.dumps(CONFIG))
    (folder / "recipe.toml").write_text(RECIPE)
    counts = Counter(["templates"])
    for name, chat in chats().items():
        for given in ["reasoning_content", "inline"] if "reason" in name else ["reasoning_content"]:
            (folder / "row.jsonl").write_text(json.dumps(in_form(chat, given, "string")))
            command = [str(rpipe), "data", str(folder / "recipe.toml"), "--json"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            examples = [json.loads(line) for line in done.stdout.splitlines()]
            texts, verdict = allowed(tokenizer, chat, given, examples)
            if done.returncode == 0:
                faults = [judge(tokenizer, texts, example, done.stderr) for example in examples]
                faults.append(judge_words(tokenizer, chat, examples, done.stderr))
                fault = next(filter(None, faults), None)
                shown = "\n".join(marked(tokenizer, example) for example in examples)
            else:
                is_right = done.returncode == 2 and not texts
                fault, shown = None if is_right else "rpipe refuses it", done.stderr
            counts["chats wrong" if fault else verdict if texts else "chats refused by both"] += 1
            if fault or show:
                print(f"{path.stem}, {name}, {given}: {fault or 'right'}\n  {shown!r}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="templates, such as qwen3; by default all")
    built = Path(__file__).parents[2] / "target/release/rpipe"
    parser.add_argument("--rpipe", type=Path, default=built)
    parser.add_argument("--show", action="store_true", help="print each chat with its targets")
    given = parser.parse_args()
    trl = importlib.util.find_spec("trl")
    if trl is None or trl.origin is None:
        sys.exit("the templates come from trl: run `pip install trl`")
    paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    counts: Counter[str] = Counter()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for path in (path for path in paths if path.stem in given.names or not given.names):
        with tempfile.TemporaryDirectory() as folder:
            counts += check(path, given.rpipe, Path(folder), given.show)
    print(", ".join(f"{count} {what}" for what, count in sorted(counts.items())))
    sys.exit(1 if counts["chats wrong"] or not counts["templates"] else 0)


if __name__ == "__main__":
    main()
