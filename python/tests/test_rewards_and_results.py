import json
import re
import tomllib
from pathlib import Path

import pytest
import rpipe

CPU = {"hardware.devices": ["cpu"]}


def as_function(term):
    def reward(completions, **_):
        texts = [it if isinstance(it, str) else it[0]["content"] for it in completions]
        return [float(bool(re.search(term["pattern"], text))) for text in texts]

    return reward


def test_reward_functions_drive_grpo_as_the_built_in_ones_do(chat_case, weights):
    built_in = rpipe.finetune("grpo.toml", set=CPU)
    recipe = tomllib.loads(Path("grpo.toml").read_text())
    terms = recipe.pop("rewards")
    own = {
        "rewards": [as_function(term) for term in terms],
        "reward_weights": [term["weight"] for term in terms],
        "set": CPU | {"output.dir": "own"},
    }
    calls = []

    def fails_once(prompts, **_):
        calls.append(prompts)
        return [1 / (len(calls) - 4) * 0] * len(prompts)

    own["rewards"].append(fails_once)
    own["reward_weights"].append(1.0)
    with pytest.raises(ZeroDivisionError):
        rpipe.finetune(recipe, **own)
    run = rpipe.finetune(recipe, resume=True, **own)
    assert len(calls) == 9 and calls[3] == calls[4]
    assert weights(run.dir) == weights(built_in.dir)


def test_a_run_answers_evaluates_and_merges_as_the_commands_do(chat_case, command):
    rows = [{"prompt": "a b", "completion": "c d"}, {"prompt": "b", "completion": "e"}]
    recipe = {"model": {"path": "model"}, "train": {"steps": 2}, "output": {"dir": "run"}}
    run = rpipe.finetune(recipe, train=rows[:1], eval=rows[1:], set=CPU)
    assert run.evaluate()["eval_loss"] == run.metrics[-1]["eval_loss"]
    printed = command("generate", "run", "--prompt=a", "--max-tokens=5", "--device=cpu", "--json")
    prompts = ["a", [{"role": "user", "content": "a"}]]
    assert run.generate(prompts, max_tokens=5, device="cpu") == [json.loads(printed)] * 2
    with pytest.raises(rpipe.SetupError, match="max_new_tokens"):
        run.generate(prompts, max_new_tokens=5)
    command("merge", "run", "--out", "theirs")
    merged = run.merge("ours") / "model.safetensors"
    assert merged.read_bytes() == Path("theirs/model.safetensors").read_bytes()
    with pytest.raises(rpipe.SetupError, match="llama-quantize"):
        run.export("model.gguf", type="q4_0")
