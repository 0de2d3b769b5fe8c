"""What a resume is held against, what may explain a difference, and what the verdict claims."""

import itertools
import os
import shutil
import signal
import time

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from ranks import agreed, assert_one, killed, refusal, with_log
from regression_job import FORGETFUL, Net, make, on, rows, train
from test_lightning import weights
from test_resume_lightning import Forgetful

import seedbank
from seedbank._client import history
from seedbank._client.history import Difference
from seedbank.torch._watch.explanations import explaining


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, agreed(1, lambda: train(folder))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    # A digit stays a digit, so that JSON stays JSON.
    data[data.rindex(b"10" if file.suffix == ".json" else data[-99:-98]) + 1] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "name",
    ["scheduler.pt", "optimizer.pt", "model.safetensors", "trainer_state.json", "seedbank.json"],
)
def test_a_flipped_bit_is_refused_and_a_search_takes_the_checkpoint_before(
    finished, tmp_path, name
):
    folder = shutil.copytree(finished[0], tmp_path / "job")
    flip_a_bit(folder / "checkpoint-10" / name)

    def named():
        with pytest.raises(seedbank.SeedbankError, match="damaged"):
            train(folder, folder / "checkpoint-10", learning_rate=0.5)

    agreed(1, named)
    result, log = agreed(1, with_log(lambda: train(folder, True)))
    assert result == finished[1] and f"{name} in {folder}/checkpoint-10 is damaged" in log[0]
    assert "resume at step 9 is verified" in log[1]


def test_a_file_that_no_resume_loads_is_free_to_change(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "job")
    (folder / "checkpoint-6/training_args.bin").unlink()
    (folder / "checkpoint-6/README.md").write_text("A model card.")
    assert agreed(1, lambda: train(folder, folder / "checkpoint-6")) == finished[1]


def test_a_changed_entry_of_a_lightning_checkpoint_is_refused(tmp_path):
    def edited(edit):
        checkpoint = torch.load(tmp_path / "step=4.ckpt", weights_only=True)
        edit(checkpoint)
        torch.save(checkpoint, tmp_path / "edited.ckpt")
        with pytest.raises(seedbank.SeedbankError) as raised:
            weights(tmp_path / "again", tmp_path / "edited.ckpt")
        return str(raised.value)

    def progress(checkpoint):
        return checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]

    edits = {
        "'lr_schedulers'": lambda it: it["lr_schedulers"][0].update(gamma=0.9),
        "'loops'": lambda it: progress(it).update(processed=9),
        "lr of group 0": lambda it: it["optimizer_states"][0]["param_groups"][0].update(lr=1.0),
        "checksum": lambda it: it["seedbank"].update(seed="8"),
    }
    agreed(1, lambda: weights(tmp_path))
    for cause, said in agreed(1, lambda: {name: edited(it) for name, it in edits.items()}).items():
        assert cause in said


class Unseen(Net):
    """No loss depends on its buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))


class Marking(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.marks = itertools.count()

    def on_step_end(self, *_, model, **__):
        model.seen += next(self.marks)


def test_a_repeated_steps_buffers_are_compared(tmp_path):
    options = {"model": Unseen, "callbacks": [Marking]}
    killed(1, lambda: train(tmp_path, dies_at=5, **options))
    assert "buffers of step 3, at seen" in refusal(3, lambda: train(tmp_path, True, **options))


def test_the_recorded_whole_states_are_compared(tmp_path):
    def work(resume=None):
        marks = itertools.count()
        mark = on("on_step_end", lambda model: model.seen.fill_(next(marks)))
        return train(tmp_path, resume, model=Unseen, callbacks=[mark], ours={"watch_every": 100})

    agreed(1, work)
    before = {it: it.read_bytes() for it in tmp_path.glob("checkpoint-*/*")}
    assert "seen" in refusal(1, lambda: work(tmp_path / "checkpoint-3"))
    assert {it: it.read_bytes() for it in tmp_path.glob("checkpoint-*/*")} == before


def test_diff_tells_quantized_tensors_apart(tmp_path, cli):
    def work(name, value):
        def model():
            table = torch.quantize_per_tensor(torch.full([4], value), 0.5, 0, torch.qint8)
            (net := Net()).register_buffer("table", table)
            return net

        make(tmp_path / name, model=model, max_steps=1, save_strategy="no").train()

    agreed(1, lambda: [work("a", 1.0), work("b", 1.0), work("c", 2.0)])
    assert cli.json("diff a b")["result"] == "equal"
    assert "table" in cli.run("diff a c").stdout


def test_a_setting_excuses_only_what_it_can_cause(tmp_path):
    killed(1, lambda: train(tmp_path, dies_at=5, **FORGETFUL))
    unrelated = {"per_device_eval_batch_size": 3, "max_grad_norm": 0.5}
    said = refusal(1, lambda: train(tmp_path, True, **FORGETFUL, **unrelated))
    assert "cannot explain: max_grad_norm was 1.0 and is 0.5" in said and "eval" not in said


GPU = {"device": "cuda", "deterministic algorithms": "True"}


@pytest.mark.parametrize(
    ("job", "name", "cause", "loss_error", "explains"),
    [
        ({"device": "cpu"}, "cpu", "forward", 1e-7, True),
        ({"device": "cpu"}, "cpu", "forward", 0.1, False),
        (GPU, "cpu", "forward", 1e-7, False),
        (GPU, "cuda", "forward", 1e-3, True),
        (GPU, "torch", "forward", 0.5, False),
        ({}, "parameter dtype", "forward", 1e-7, False),
        ({}, "learning_rate", "weights", 0.0, True),
        ({}, "learning_rate", "data", None, False),
        ({"evaluation steers": "the schedule"}, "eval_steps", "weights", 0.0, True),
        ({"evaluation steers": "the best model"}, "eval_steps", "weights", 0.0, False),
        ({}, "a subclass's own", "forward", 0.5, True),
    ],
)
def test_what_may_explain_what(job, name, cause, loss_error, explains):
    difference = Difference(cause, "", loss_error)
    found = explaining(difference, job | {name: "a"}, job | {name: "b"}, is_thinned=False)
    assert found == [f"{name} was a and is b"] * explains


def test_a_changed_setting_keeps_the_verdict_from_saying_verified(tmp_path, cli):
    constant = {"lr_scheduler_type": "constant"}
    killed(1, lambda: train(tmp_path, dies_at=5, **constant))
    _, log = agreed(1, with_log(lambda: train(tmp_path, True, max_steps=7, **constant)))
    assert_one(log, "as recorded before", "max_steps was 10 and is 7")
    assert "verified" not in log[0]
    (resume,) = cli.json(f"steps {tmp_path}")["resumes"]
    assert resume["verdict"] == "not verified" and resume["verdict_text"] in log[0]


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("strategy", ["steps", "best"])
def test_a_stop_on_a_signal_leaves_evidence_and_its_checkpoint(tmp_path, strategy):
    def work(resume=None):
        # The stock handler waits three seconds for a SIGKILL.
        stop = on("on_step_end", lambda _: resume or terminate() or time.sleep(3.5), 5)
        options = {"enable_jit_checkpoint": True, "save_strategy": strategy, "save_total_limit": 1}
        options |= {"eval_strategy": "steps", "eval_steps": 1, "label_names": ["labels"]}
        options |= {"metric_for_best_model": "loss", "load_best_model_at_end": True}
        train(tmp_path, resume, callbacks=[*FORGETFUL["callbacks"], stop], **options)

    agreed(1, work)
    assert max(it.name for it in tmp_path.glob("checkpoint-*")) == "checkpoint-5"
    assert "loss of step 5" in refusal(1, lambda: work(True))


def test_lightning_stops_together_on_one_ranks_sigterm_and_leaves_evidence(tmp_path):
    class Terminating(lightning.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if (trainer.global_step, trainer.global_rank) == (1, 1):
                terminate()

        def on_train_batch_end(self, trainer, *_):
            assert trainer.received_sigterm == (trainer.global_step == 3)

    def work(checkpoint=None):
        callbacks = [OnExceptionCheckpoint(tmp_path), *[Terminating()] * (not checkpoint)]
        options = {"global_batch_size": 12, "accumulate_grad_batches": 1, "model": Forgetful}
        weights(tmp_path, checkpoint, callbacks=callbacks, **options)

    def stopped():
        with pytest.raises(lightning.pytorch.utilities.exceptions.SIGTERMException):
            work()

    agreed(3, stopped)
    [saved] = tmp_path.glob("*.ckpt")
    assert torch.load(saved)["global_step"] == 2
    assert "loss of step 2" in refusal(2, lambda: work(saved))


def test_a_slow_answer_costs_no_evidence(tmp_path, server, monkeypatch):
    monkeypatch.setenv("SEEDBANK_ENDPOINT", server.endpoint)
    monkeypatch.setenv("SEEDBANK_RUN", "job")
    monkeypatch.setattr(history, "_PATIENCE", 0.5)

    def slowed(until):
        halt = on("on_step_begin", lambda _: server.halt(), 3)
        wake = on(until, lambda _: os.kill(server.process.pid, signal.SIGCONT), 5)
        return train(tmp_path, True, callbacks=[*FORGETFUL["callbacks"], halt, wake])

    killed(1, lambda: train(tmp_path, dies_at=5, **FORGETFUL))
    # The comparison is made up for before the next checkpoint, and so the first attempt changes nothing.
    assert "loss of step 3" in refusal(1, lambda: slowed("on_step_end"))
    assert "loss of step 3" in refusal(1, lambda: train(tmp_path, True, **FORGETFUL))


def test_a_branchs_name_may_stay_set_and_another_begins_another_branch(tmp_path, cli):
    def work(name, **more):
        os.environ["SEEDBANK_BRANCH"] = name
        return train(tmp_path, True, **{"data_seed": 1} | more)

    killed(1, lambda: train(tmp_path, dies_at=5))
    killed(1, lambda: work("one", dies_at=8))
    assert "another name than one" in refusal(1, lambda: work("one", data_seed=2))
    killed(1, lambda: work("one", dies_at=8))
    copy = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy"))
    assert_one(agreed(3, with_log(lambda: work("one")))[1], "resume at step 6 is verified")
    verdicts = [it["verdict"] for it in cli.json(f"steps {tmp_path}")["resumes"]]
    assert (verdicts[0], verdicts[-1]) == ("branch", "verified")
    tmp_path = copy
    assert_one(agreed(1, with_log(lambda: work("two", data_seed=2)))[1], "a new history begins")


def pooling(use):
    class Pooling(Net):
        def forward(self, x, labels):
            total = labels.abs().sum()
            dist.is_initialized() and dist.all_reduce(total)
            return {"loss": use(super().forward(x, labels)["loss"], total)}

    return {"model": Pooling}


@pytest.mark.parametrize(
    "use", [torch.div, lambda loss, total: loss / max(total.item(), 1e-3)], ids=["tensor", "number"]
)
def test_a_loss_that_calls_all_ranks_resumes_only_on_as_many(tmp_path, use):
    killed(3, lambda: train(tmp_path / "b", dies_at=4, **pooling(use)))
    said = refusal(1, lambda: train(tmp_path / "b", True, **pooling(use)))
    assert "all_reduce at test_verdict.py" in said and "resume on 3" in said
    resumed = agreed(3, lambda: train(tmp_path / "b", True, **pooling(use)))
    assert resumed == agreed(3, lambda: train(tmp_path / "a", **pooling(use)))


def test_such_a_loss_is_found_in_the_first_pass_after_one_rank(tmp_path):
    agreed(1, lambda: train(tmp_path, max_steps=3, **pooling(torch.div)))
    assert "all_reduce at" in refusal(3, lambda: train(tmp_path, True, **pooling(torch.div)))


def test_a_metric_that_is_gathered_from_all_ranks_does_no_harm(finished, tmp_path):
    logging = pooling(lambda loss, total: print(total.item()) or loss)
    killed(2, lambda: train(tmp_path, dies_at=5, **logging))
    result, log = agreed(3, with_log(lambda: train(tmp_path, True, **logging)))
    assert result == finished[1]
    assert_one(log, "is verified")


def test_drop_last_comes_from_the_checkpoint_if_a_library_derives_it_from_the_ranks(tmp_path):
    def work(name, resume=None, **more):
        drops = dist.is_initialized()
        return train(tmp_path / name, resume, data=rows(47), dataloader_drop_last=drops, **more)

    killed(2, lambda: work("b", dies_at=4))
    killed(1, lambda: work("b", True, dies_at=7))
    assert agreed(1, lambda: work("b", True)) == agreed(3, lambda: work("a"))
