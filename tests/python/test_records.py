"""What "equal" proves, where a job's records live, and what `seedbank steps` reads from them."""

import itertools
import json
import os
import shutil
import subprocess
import tarfile
import time

import pytest
import torch
from harness import ROOT, eventually, in_child
from ranks import agreed, assert_one, killed, on_ranks
from regression_job import Net, make, on, rows, train
from test_diff_trainers import diff
from test_full_disk import disk, fill  # noqa: F401
from torch import nn
from whole_numbers_job import loop

import seedbank


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    return folder, agreed(1, lambda: train(folder, model=Whole, logging_steps=1))


class Whole(Net):
    def __init__(self):
        super().__init__(nn.BatchNorm1d)
        self.add_module("odd\tname", nn.Linear(1, 1).requires_grad_(False))
        self.register_buffer("average", torch.zeros(8))


def nudged(name, event, step=None):
    return {"callbacks": [on(event, lambda model: model.state_dict()[name].add_(1), step)]}


@pytest.mark.parametrize(
    ("tensor", "event", "step", "cause", "found_at"),
    [
        ("odd\tname.weight", "on_train_begin", None, "state", 0),
        ("average", "on_step_end", 4, "buffers", 3),
        ("layers.1.running_mean", "on_step_end", 1, "buffers", 0),
        ("layers.0.bias", "on_train_end", None, "state", 10),
    ],
    ids=["frozen", "average", "statistics", "after the last step"],
)
def test_a_difference_anywhere_in_the_model_is_named(
    cli, healthy, tmp_path, tensor, event, step, cause, found_at
):
    agreed(3, lambda: train(tmp_path, model=Whole, **nudged(tensor, event, step)))
    report = diff(cli, healthy[0], tmp_path)
    assert [report[it] for it in ("cause", "parameter", "step")] == [cause, tensor, str(found_at)]


def test_the_optimizers_state_and_the_best_model_count(cli, tmp_path):
    def job(name, **more):
        more |= {"eval_strategy": "steps", "eval_steps": 3, "label_names": ["labels"]}
        return train(
            tmp_path / name, load_best_model_at_end=True, metric_for_best_model="loss", **more
        )

    def shaken():
        def shake(_):
            next(iter(trainer.optimizer.state.values()))["exp_avg"] += 1

        trainer = make(tmp_path / "shaken", callbacks=[on("on_train_end", shake)])
        trainer.train()

    assert agreed(1, lambda: job("a")) != agreed(1, lambda: job("b", greater_is_better=True))
    assert [diff(cli, "a", "b")[it] for it in ("cause", "step")] == ["state", "10"]
    agreed(1, shaken), agreed(1, lambda: train(tmp_path / "plain"))
    assert diff(cli, "plain", "shaken")["parameter"] == "optimizer: exp_avg of layers.0.weight"


def test_a_trained_parameter_may_have_any_character_in_its_name(cli, tmp_path):
    def job(name, shift):
        model = Net()
        model.layers.add_module("a\tb\n\0 | \udc80", nn.Linear(1, 1))
        nudge = on("on_optimizer_step", lambda it: it.layers[-1].bias.data.add_(shift), 2)
        return train(tmp_path / name, model=lambda: model, callbacks=[nudge], save_strategy="no")

    for name, shift in ("a", 0), ("b", 1):
        agreed(1, lambda it=(name, shift): torch.manual_seed(0) and job(*it))
    assert diff(cli, "a", "b")["parameter"] == "layers.a\tb\n\0 | \\udc80.bias"


def test_an_earlier_jobs_records_do_not_pass_for_a_later_ones(
    cli, hosted, healthy, server, tmp_path
):
    def other(saves="steps", **variables):
        os.environ.update(variables)
        return train(folder, model=Whole, learning_rate=0.01, save_strategy=saves)

    folder = shutil.copytree(healthy[0], tmp_path / "job")
    agreed(1, lambda: other(SEEDBANK_ENDPOINT=server.endpoint))
    assert diff(hosted, healthy[0], folder)["cause"] == "weights"
    cli.assert_fails(
        f"diff {healthy[0]} job --endpoint 127.0.0.1:1 --timeout 1", "SEEDBANK_ENDPOINT"
    )

    holder = seedbank.join(data_dir=folder)
    assert_one(on_ranks(1, lambda: other("no"))[1], "in use")
    holder.close()
    cli.assert_fails(f"diff {healthy[0]} job", "has no records")


def test_a_job_that_ends_early_is_never_equal(cli, healthy, tmp_path):
    killed(1, lambda: train(tmp_path, model=Whole, dies_at=10))
    assert diff(cli, tmp_path, tmp_path, 3)["ends_early"] == "both"
    assert diff(cli, healthy[0], tmp_path, 3)["ends_early"] == "b"


@pytest.mark.parametrize("has_room_again", [True, False])
def test_the_server_comes_back_when_the_disk_has_room(cli, disk, has_room_again):  # noqa: F811
    def job():
        def overflow(_):
            fill(disk)
            run, numbers = trainer.seedbank_run, itertools.count()
            while not (disk / "_seedbank/cut-short").exists():
                run.record("filler", 0, next(numbers), value=0)
                time.sleep(0.0001)
            with pytest.raises(seedbank.UnavailableError, match="No space left|disk"):
                seedbank.join(endpoint=run.endpoint, timeout=1)
            if has_room_again:
                (disk / "someone else's").unlink()

        trainer = make(disk, callbacks=[on("on_step_end", overflow, 4)], save_strategy="no")
        trainer.train()

    _, warned = on_ranks(1, job)
    report = diff(cli, disk, disk, 0 if has_room_again else 3)
    if has_room_again:
        assert not warned and "weights in 10 steps" in report["summary"]
    else:
        assert_one(warned, "records were lost")


def test_fresh_starts_set_the_last_few_histories_aside_and_a_resume_takes_one_up(
    cli, healthy, tmp_path
):
    folder = shutil.copytree(healthy[0], tmp_path / "job")
    finished, kept = (
        seedbank.steps(folder),
        shutil.copytree(folder / "checkpoint-6", tmp_path / "6"),
    )

    def restart_often():
        for seed in range(8):
            train(folder, model=Whole, seed=seed, max_steps=4, save_steps=1)
        return seedbank.join(data_dir=folder).list_snapshots()

    assert len(agreed(1, restart_often)) <= 14
    others = seedbank.steps(folder).other_histories
    assert len(others) == 4 and finished.history in others
    assert seedbank.steps(folder, history=finished.history).losses == finished.losses
    assert diff(cli, healthy[0], folder, 0, f"--history-b {finished.history}")
    assert agreed(3, lambda: train(folder, kept, model=Whole)) == healthy[1]
    assert diff(cli, healthy[0], folder, 0) and seedbank.steps(folder).history == finished.history


def test_a_damaged_store_is_set_aside_and_no_offset_comes_twice(tmp_path):
    def job(resume=None, **more):
        def reserve(_):
            noise = trainer.seedbank_run.set_random_seed_generator("noise", 1, exist_ok=True)
            offsets.append(noise.reserve(4).offset)

        offsets, trainer = [], make(tmp_path, callbacks=[on("on_step_begin", reserve)], **more)
        trainer.train(resume)
        return offsets

    killed(1, lambda: job(dies_at=8))
    time.sleep(0.5)
    file = tmp_path / "_seedbank/state.redb"
    file.write_bytes(file.read_bytes()[:5000])
    [offsets], warned = on_ranks(1, lambda: job(True))
    assert offsets == [24, 28, 32, 36]
    assert_one(warned, "_seedbank/damaged", "records of the earlier steps")
    assert list(seedbank.steps(tmp_path).losses) == [6, 7, 8, 9]


def test_a_busy_folder_is_not_called_damaged(cli, tmp_path):
    def busy():
        torch.set_num_threads(1)
        stop = on("on_step_end", lambda _: (tmp_path / "stop").exists() and os._exit(0))
        train(tmp_path / "job", max_steps=10**6, save_strategy="no", callbacks=[stop])

    child = in_child(busy)
    try:
        eventually(lambda: cli.run("diff job job").returncode == 3)
        for _ in range(15):
            assert diff(cli, "job", "job", 3)["ends_early"] == "both"
    finally:
        child.process.kill()


def test_a_step_takes_a_few_bytes_for_each_tensor(tmp_path):
    def work():
        run = seedbank.join(seed=1, data_dir=tmp_path)
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(152)))
        run.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        for step in range(200):
            with run.scope("train", step, 0):
                model(torch.rand(2)).sum().backward()
            optimizer.step()
        run.close()

    agreed(1, work)
    used = subprocess.check_output(["du", "--bytes", "--summarize", tmp_path]).split()[0]
    assert int(used) < 8 << 20


def test_the_last_releases_records_compare_with_new_ones(cli, tmp_path):
    with tarfile.open(ROOT / "tests/data/v2/records.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    agreed(3, lambda: loop(tmp_path / "same"))
    agreed(3, lambda: loop(tmp_path / "other", odd_step=2))
    assert (
        "data, draws, losses, gradients and weights in 4 steps"
        in diff(cli, "old", "same", 0)["summary"]
    )
    report = diff(cli, "old", "other")
    assert [report[it] for it in ("cause", "step", "parameter")] == ["gradients", "2", "bias"]
    assert seedbank.slots(tmp_path / "old", 1) == seedbank.slots(tmp_path / "same", 1)


def test_steps_has_the_losses_that_the_trainer_logged(cli, healthy):
    state = json.loads((healthy[0] / "checkpoint-10/trainer_state.json").read_text())
    logged = {it["step"] - 1: it["loss"] for it in state["log_history"]}
    found = cli.json(f"steps {healthy[0]}")
    assert {it["step"]: it["loss"] for it in found["steps"]} == pytest.approx(logged, rel=1e-3)
    timeline = seedbank.steps(healthy[0])
    assert timeline.losses == pytest.approx(logged, rel=1e-3)
    assert (timeline.checkpoints, timeline.logs_from) == ([3, 6, 9, 10], 1)


def test_steps_leads_from_a_spike_to_its_sample(cli, hosted, server, tmp_path, monkeypatch):
    data, order = rows(144), seedbank.Streams(42).order(144, "train", 0)
    data[order[7 * 12 + 9]]["labels"] = torch.tensor(100.0)
    monkeypatch.setenv("SEEDBANK_ENDPOINT", server.endpoint)
    monkeypatch.setenv("SEEDBANK_RUN", "spiky")
    agreed(3, lambda: train(tmp_path / "job", data=data))
    assert hosted.json("steps spiky")["worst_steps"][0] == 7
    assert "█" in hosted.run("steps spiky").stdout
    step = hosted.json("steps spiky --step 7")
    worst = max(step["slots"], key=lambda it: it["loss"])
    assert (step["logged_as"], worst["slot"], worst["samples"]) == (8, 4, [*order[92:94]])
    assert seedbank.slots("spiky", 7)[4] == seedbank.Slot(4, worst["loss"], worst["samples"])
    hosted.assert_fails("steps spiky --step 10", "step 10 has no record")

    timeline = hosted.json("steps spiky")
    hosted.json("backup save all.backup")
    server.kill()
    server.start(emptied=True)
    hosted.json("backup restore all.backup")
    assert (hosted.json("steps spiky"), hosted.json("steps spiky --step 7")) == (timeline, step)
