import json
import os
import signal
import threading
import time
import tomllib
from pathlib import Path

import datasets
import pytest
import rpipe


class Mine(Exception):
    pass


def steps_of(folder):
    return [line["step"] for line in rpipe.Run(folder).metrics if "loss" in line]


def test_a_file_and_a_dict_save_the_commands_bytes(expected, weights):
    events = []
    run = rpipe.finetune("recipe.toml", on_event=events.append)
    assert weights(run.dir) == expected
    losses = [event["loss"] for event in events if event["event"] == "stepped"]
    assert losses == [line["loss"] for line in run.metrics] and len(losses) == 8
    sections = tomllib.loads(Path("recipe.toml").read_text())
    assert weights(rpipe.finetune(sections, set={"output.dir": Path("dict")}).dir) == expected


@pytest.mark.parametrize(
    "wrap",
    [
        iter,
        lambda rows: [row | {"score": float("nan")} for row in rows],
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    ],
)
def test_rows_train_as_their_file_does(wrap, rows, expected, weights):
    assert weights(rpipe.finetune("recipe.toml", train=wrap(rows)).dir) == expected


def test_an_exception_in_a_callback_reaches_the_caller_and_the_run_resumes(rows, expected, weights):
    def fail(event):
        if event["event"] == "stepped" and event["step"] == 3:
            raise Mine

    with pytest.raises(Mine):
        rpipe.finetune("recipe.toml", train=rows, on_event=fail)
    done = steps_of("runs/recipe")[-1]
    assert 3 <= done < 8

    def broken():
        yield rows[0]
        raise Mine

    with pytest.raises(Mine):
        rpipe.finetune("recipe.toml", train=broken(), resume=True)
    events = []
    run = rpipe.finetune("recipe.toml", train=rows, resume=True, on_event=events.append)
    assert [event["done"] for event in events if event["event"] == "started"] == [done]
    assert weights(run.dir) == expected


def test_an_exception_before_the_first_step_leaves_a_run_that_can_start(expected, weights):
    def fail(_):
        raise Mine

    with pytest.raises(Mine):
        rpipe.finetune("recipe.toml", on_event=fail)
    assert weights(rpipe.finetune("recipe.toml", resume=True).dir) == expected


def test_other_threads_run_and_ctrl_c_saves(case):
    def interrupt():
        metrics = Path("runs/recipe/metrics.jsonl")
        while not metrics.exists() or metrics.read_text().count("\n") < 3:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        rpipe.finetune("recipe.toml", set={"train.steps": 5000}, progress=False)
    assert os.listdir("runs/recipe/checkpoints") == [f"step-{steps_of('runs/recipe')[-1]}"]


@pytest.mark.filterwarnings("ignore::rpipe.RpipeWarning")
def test_mistakes_are_typed_and_have_a_cure(case, command):
    with pytest.raises(rpipe.SetupError) as caught:
        rpipe.finetune("recipe.toml", set={"lora.r": 8})
    assert "lora.r" in caught.value.problem and "rank" in caught.value.help
    with pytest.raises(rpipe.SetupError, match="row 1 of train is of type str"):
        rpipe.finetune("recipe.toml", train={"train": []})
    with pytest.raises(rpipe.SetupError, match="row 2 of train.*bytes"):
        rpipe.finetune("recipe.toml", train=[{"text": "a"}, {"text": b"a"}])
    with pytest.raises(rpipe.RunError, match="not finite"):
        rpipe.finetune("recipe.toml", set={"train.learning_rate": 1e6})
    command("finetune", "none.toml", status=2)


def test_a_warning_is_pythons(case):
    with pytest.warns(rpipe.RpipeWarning, match="max_length"):
        rpipe.finetune("recipe.toml", set={"data.max_length": 300})


def test_a_plan_is_the_commands(case, command):
    printed = command("plan", "recipe.toml", "--machine", "4070", "--ram", "32GiB", "--json")
    assert rpipe.plan("recipe.toml", machine="4070", ram="32GiB") == json.loads(printed)


def test_a_loop_of_your_own_saves_the_commands_bytes(expected, weights):
    job = rpipe.Job("recipe.toml")
    trainer = rpipe.Trainer(job)

    def take(steps):
        for step in steps:
            handle = trainer.forward_backward(job.batch(step), job.learning_rate(step))
            trainer.step()
            assert handle.report()["loss"] == rpipe.Run("command").metrics[step - 1]["loss"]

    take(range(1, 4))
    trainer.checkpoint("saved")
    trainer.close()
    job, trainer = rpipe.Trainer.resume("recipe.toml", "saved")
    take(range(trainer.steps_done() + 1, job.steps() + 1))
    trainer.save("own/adapter")
    assert weights("own") == expected


def test_a_loss_of_your_own_moves_the_log_probabilities(case):
    job = rpipe.Job("recipe.toml")
    trainer = rpipe.Trainer(job)
    batch = job.batch(1)[:1]
    before = sum(trainer.log_probs(batch)[0])

    def unlikelihood(_, log_probs):
        return sum(log_probs[0]), [[1.0] * len(log_probs[0])]

    handle = trainer.forward_backward_with(batch, 1e-3, unlikelihood)
    trainer.step()
    assert handle.loss() == pytest.approx(before, rel=1e-5)
    assert sum(trainer.log_probs(batch)[0]) < before - 0.1
