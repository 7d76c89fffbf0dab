"""The tests use the installed package, on scratch copies of the tiny models in tests/reference."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REFERENCE = Path(__file__).parents[2] / "tests/reference"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("RPIPE_CALIBRATION", "off")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def case(monkeypatch, tmp_path):
    """Works in a tiny Llama's folder, whose recipe.toml takes 8 steps into runs/recipe."""
    shutil.copy(REFERENCE / "rows.jsonl", tmp_path)
    monkeypatch.chdir(shutil.copytree(REFERENCE / "llama3", tmp_path / "llama3"))
    with open("recipe.toml", "a") as recipe:
        recipe.write('[hardware]\ndevices = ["cpu"]\n')


@pytest.fixture
def chat_case(monkeypatch, tmp_path):
    """Works in the folder of a tiny model that has a tokenizer."""
    monkeypatch.chdir(shutil.copytree(REFERENCE / "objectives", tmp_path / "objectives"))


@pytest.fixture
def rows():
    return [json.loads(line) for line in (REFERENCE / "rows.jsonl").read_text().splitlines()]


@pytest.fixture
def command():
    """Runs the wheel's own `rpipe`."""

    def run(*arguments, status=0):
        program = Path(sys.executable).with_name("rpipe")
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout

    return run


@pytest.fixture
def weights():
    return lambda run: Path(run, "adapter/adapter_model.safetensors").read_bytes()


@pytest.fixture
def expected(case, command, weights):
    """The adapter that the command saves."""
    command("finetune", "recipe.toml", "--set", "output.dir=command")
    return weights("command")
