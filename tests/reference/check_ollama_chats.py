"""Checks that exported models hold two turns, stop, and call a tool in Ollama.

Usage: python tests/reference/check_ollama_chats.py RPIPE [NAME...], with ollama on the path.
A tiny model of each family learns two model-written chats by heart, under its maker's template
from the trl package. Ollama must then give the same answers.
"""

import json
import re
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from cases import CASES
from check_gguf import FORMS, post, rpipe
from check_ollama import WIDER_WINDOWS, create, main
from gguf_tokenizers import SIZE, write_tokenizer
from record import write_model
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Form:
    case: str
    # With the BOS first, and then those that end an answer.
    control: str
    ends: int = 1
    # Tokens that are shown in an answer.
    plain: str = ""
    takes_tools: bool = True
    # Whether thinking is turned off, in training and in Ollama.
    has_switch: bool = False
    # Whether Ollama has its own code for it.
    has_renderer: bool = False


QWEN = "<|endoftext|> <|im_end|> <|im_start|>"
QWEN_PLAIN = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
GEMMA4 = (
    "<bos> <turn|> <|tool_response> <|turn> <tool_response|> <|tool> <tool|> <|tool_call> "
    '<tool_call|> <|channel> <channel|> <|think|> <|"|>'
)
HARMONY = "<|startoftext|> <|return|> <|call|> <|start|> <|end|> <|message|> <|channel|>"
LLAMA3 = "<|begin_of_text|> <|eot_id|> <|start_header_id|> <|end_header_id|>"
OLMO3 = "<|pad|> <|endoftext|> <|im_end|> <|im_start|>"
OLMO3_PLAIN = "<functions> </functions> <function_calls> </function_calls>"
MISTRAL = (
    "<s> </s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
    "[TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [MODEL_SETTINGS] [/MODEL_SETTINGS]"
)
# By the names of trl's templates.
TEMPLATES = {
    "qwen2_5": Form("qwen2_5_vl", QWEN, plain=QWEN_PLAIN),
    "qwen3_instruct_2507": Form("qwen3_moe", QWEN, plain=QWEN_PLAIN),
    "qwen3": Form("qwen3", QWEN, plain=QWEN_PLAIN, has_switch=True),
    "qwen3_coder": Form("qwen3_moe", QWEN, plain=QWEN_PLAIN, has_renderer=True),
    "qwen3_5_think": Form("qwen3_5", QWEN, plain=QWEN_PLAIN, has_switch=True, has_renderer=True),
    "gemma3": Form("gemma3", "<bos> <end_of_turn> <start_of_turn>", takes_tools=False),
    "gemma4_v5": Form("gemma4", GEMMA4, ends=2, has_switch=True, has_renderer=True),
    # After a tool's result, its prompt lacks the empty thought that it is trained with, as in trl.
    "gemma4_v10": Form(
        "gemma4_unified", GEMMA4, ends=2, takes_tools=False, has_switch=True, has_renderer=True
    ),
    "gptoss": Form("gpt_oss", HARMONY, ends=2),
    "olmo3_instruct": Form("olmo3", OLMO3, ends=2, plain=OLMO3_PLAIN, has_renderer=True),
    "olmo3_instruct_v3": Form("olmo3", OLMO3, ends=2, plain=OLMO3_PLAIN, has_renderer=True),
    "mistral_medium_3_5": Form("ministral3", MISTRAL),
    "llama3_2": Form("llama3", LLAMA3),
}
CITY = {"city": {"type": "string", "description": "The city"}}
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather",
    "parameters": {"type": "object", "required": ["city"], "properties": CITY},
}
CALL = {"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
TALK = {
    "messages": [
        {"role": "user", "content": "My parcel is late."},
        {"role": "assistant", "content": "What is its number?"},
        {"role": "user", "content": "It is 52."},
        {"role": "assistant", "content": "That comes on Friday."},
    ]
}
TOOL_USE = {
    "tools": [{"type": "function", "function": WEATHER}],
    "messages": [
        {"role": "user", "content": "Is it wet in Paris?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "get_weather", "content": "rain"},
        {"role": "assistant", "content": "Yes, take a coat."},
    ],
}


def write_base(template: str, folder: Path) -> None:
    form = TEMPLATES[template]
    case = CASES[form.case]
    kind, keys = FORMS[form.case]
    rows = SIZE + 32
    keys = keys | {"vocab_size": rows, "hidden_size": 64, "max_position_embeddings": 2048}
    if "vocab_size_per_layer_input" in keys:
        keys |= {"vocab_size_per_layer_input": rows, "final_logit_softcapping": 30.0}
    if form.case.startswith(WIDER_WINDOWS):
        # In a tiny window, the one more token that Ollama sees changes an answer.
        keys["sliding_window"] = 512
    torch.manual_seed(1)
    write_model(replace(case, config=case.config | keys, respell={}), folder)
    write_tokenizer(kind, folder)
    control = form.control.split()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(control)
    tokenizer.add_tokens(form.plain.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    source = (files("trl") / f"chat_templates/{template}.jinja").read_text()
    if not form.has_renderer:
        # A Go template writes JSON with no spaces, and a tiny model does not get over that.
        source = re.sub(r"tojson(\(indent=4\))?", 'tojson(separators=(",", ":"))', source)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": control[0],
        "eos_token": control[1],
        "chat_template": source,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ends = [tokenizer.token_to_id(token) for token in control[1 : 1 + form.ends]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))


def train(binary: str, form: Form, chats: list[Any], folder: Path) -> None:
    # A template may write an answer otherwise once a later one follows it.
    rows = [
        {
            "tools": chat.get("tools"),
            "prompt": chat["messages"][:at],
            "completion": [chat["messages"][at]],
        }
        for chat in chats
        for at in (1, 3)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "recipe.toml").write_text(f"""\
model.path = "model"
{"model.template_args.enable_thinking = false" if form.has_switch else ""}
data.train = "rows.jsonl"
train = {{ method = "full", steps = 150, batch_size = {len(rows)}, learning_rate = 0.005 }}
hardware.devices = ["cpu"]
output.dir = "run"
""")
    rpipe(binary, "finetune", folder / "recipe.toml")


def calls(message: Any) -> list[Any]:
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], function["arguments"]) for function in functions]


def check(binary: str, template: str, url: str, folder: Path) -> str:
    form = TEMPLATES[template]
    chats = [TALK, TOOL_USE] if form.takes_tools else [TALK]
    write_base(template, folder / "model")
    train(binary, form, chats, folder)
    create(binary, folder / "run", "tiny")
    settings = {"stream": False, "options": {"temperature": 0, "num_predict": 100}}
    if form.has_switch:
        settings["think"] = False
    for chat in chats:
        messages = []
        for asked, expected in zip(chat["messages"][::2], chat["messages"][1::2], strict=True):
            # Ollama has a key of its own for a tool's name.
            messages.append(asked | {"tool_name": asked.get("name", "")})
            reply = post(f"{url}/chat", model="tiny", **settings, **chat | {"messages": messages})
            answer = reply["message"]
            is_same = answer["content"] == expected["content"] and calls(answer) == calls(expected)
            assert is_same and reply["done_reason"] == "stop", f"{answer} should be {expected}"
            messages.append(answer)
    return "it holds two turns, and stops" + ("; it uses its tool" if form.takes_tools else "")


if __name__ == "__main__":
    main(check, TEMPLATES)
