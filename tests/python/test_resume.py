"""A resume under Hugging Face's Trainer is exact, or it is refused with the cause."""

import json
import os
import random
import shutil
import signal
import time

import pytest
import torch
import transformers
from ranks import agreed, assert_one, die, digest, killed, on_ranks, refusal, with_log
from regression_job import FORGETFUL, Net, make, on, rows, train

import seedbank

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, agreed(1, lambda: train(folder))


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crash")
    killed(2, lambda: train(folder, dies_at=5))
    return folder


@pytest.fixture
def crashed(crash, tmp_path):
    """Killed two steps after checkpoint 3."""
    return shutil.copytree(crash, tmp_path / "crashed")


def files(folder):
    return {it: it.read_bytes() for it in folder.glob("checkpoint-*/*")}


def branching(work):
    return lambda: os.environ.update(SEEDBANK_BRANCH="1") or work()


def test_a_right_resume_says_what_it_has_verified(unbroken, crashed, cli):
    weights, log = agreed(3, with_log(lambda: train(crashed, True)))
    assert weights == unbroken[1]
    assert_one(log, "resume at step 3 is verified", "the model and the optimizer", "as recorded")
    assert cli.json(f"diff {unbroken[0]} {crashed}")["result"] == "equal"
    assert seedbank.steps(crashed).resumes == [3]


@pytest.fixture
def alone(unbroken, tmp_path):
    """A checkpoint with no records near it."""
    return shutil.copytree(unbroken[0] / "checkpoint-6", tmp_path / "alone/checkpoint-6")


def test_a_checkpoint_alone_is_checked_as_far_as_it_can_be(unbroken, alone, tmp_path):
    weights, log = agreed(3, with_log(lambda: train(tmp_path / "new", alone)))
    assert weights == unbroken[1] and "verified" not in log[0]
    assert_one(log, "and the last samples as saved", "no record of a later step")


def test_a_resume_into_a_new_folder_reads_the_records_beside_its_checkpoint(crashed, tmp_path):
    before = seedbank.steps(crashed).losses
    _, log = agreed(3, with_log(lambda: train(tmp_path / "new", crashed / "checkpoint-3")))
    assert_one(log, "is verified", "as recorded before")
    assert seedbank.steps(crashed).losses == before
    assert len(seedbank.steps(tmp_path / "new").losses) == 10


def test_state_that_no_checkpoint_holds_stops_the_resume_and_changes_nothing(tmp_path):
    killed(1, lambda: train(tmp_path, dies_at=5, **FORGETFUL))
    before = files(tmp_path), seedbank.steps(tmp_path).losses
    for ranks in (3, 1):
        said = refusal(ranks, lambda: train(tmp_path, True, **FORGETFUL))
        assert all(it in said for it in ("loss of step 3, slot 0", "BRANCH=1", "exact=False"))
        assert "suspects are Forgetful.rates" in said
        assert ("had 1 ranks and has 3" in said) == (ranks == 3)
    assert (files(tmp_path), seedbank.steps(tmp_path).losses) == before
    accepted = {"ours": {"global_batch_size": 12, "exact": False}}
    _, warned = on_ranks(3, lambda: train(tmp_path, True, **FORGETFUL, **accepted))
    assert_one(warned, "loss of step 3")


def test_a_weight_that_is_not_loaded_is_named_before_any_step(unbroken, tmp_path):
    def lossy():
        model = Net()
        model.register_load_state_dict_pre_hook(lambda _, state, *__: state["layers.3.bias"].neg_())
        return model

    said = refusal(
        3, lambda: train(tmp_path, unbroken[0] / "checkpoint-6", model=lossy, max_steps=20)
    )
    assert "not got back layers.3.bias as" in said


def test_a_setting_that_was_changed_on_purpose_gets_one_warning(unbroken, crashed):
    outcomes, warned = on_ranks(3, lambda: train(crashed, True, max_grad_norm=0.01))
    assert len(set(outcomes)) == 1 and outcomes[0] != unbroken[1]
    assert_one(warned, "weights of step 3", "max_grad_norm was 1.0 and is 0.01")
    assert len(seedbank.steps(crashed).other_histories) == 1


def test_a_longer_job_and_other_logging_are_right_resumes(tmp_path):
    constant = {"lr_scheduler_type": "constant"}
    agreed(1, lambda: train(tmp_path / "b", max_steps=5, **constant))
    more = {"logging_steps": 1, "eval_strategy": "steps", "save_steps": 2} | constant
    resumed = agreed(3, lambda: train(tmp_path / "b", tmp_path / "b/checkpoint-3", **more))
    assert resumed == agreed(1, lambda: train(tmp_path / "a", **constant))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_seed": 4}, "data_seed"),
        ({"data": rows()[::-1]}, "data of step 3"),
        ({"data": rows(60)}, "epoch"),
        ({"per_device_train_batch_size": 4}, "slots of 2"),
        ({"ours": {"global_batch_size": 8}}, "is 12 samples"),
    ],
    ids=["data seed", "order", "length", "slot size", "global batch"],
)
def test_other_data_are_refused_unless_the_resume_is_a_branch(crashed, change, cause):
    assert cause in refusal(3, lambda: train(crashed, True, **change))
    killed(2, branching(lambda: train(crashed, True, dies_at=8, **change)))
    weights, log = agreed(3, with_log(lambda: train(crashed, True, **change)))
    assert_one(log, "resume at step 6 is verified", "as recorded")
    again = branching(lambda: train(crashed, crashed / "checkpoint-3", **change))
    assert agreed(1, again) == weights


def test_a_dataset_in_another_order_is_noticed_without_any_records(alone, tmp_path):
    assert "read again" in refusal(3, lambda: train(tmp_path / "new", alone, data=rows()[::-1]))


def test_the_last_samples_are_not_vouched_for_by_the_first(unbroken, alone, tmp_path):
    first, last = (seedbank.slots(unbroken[0], it)[0].samples for it in (0, 5))
    changed, [index, *_] = rows(), {*last} - {*first}
    changed[index] = changed[index - 1]
    _, log = agreed(1, with_log(lambda: train(tmp_path / "new", alone, data=changed)))
    assert_one(log, "Not checked: the data", "step 5 trained on are now other ones")
    assert "samples as saved" not in log[0]


def test_a_checkpoint_of_the_model_alone_is_refused(tmp_path):
    agreed(1, lambda: train(tmp_path, save_only_model=True))
    assert "save_only_model" in refusal(1, lambda: train(tmp_path, tmp_path / "checkpoint-3"))


def test_weights_that_transformers_saves_under_other_names_come_back(tmp_path):
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)
    images = torch.arange(48.0 * 192).sin().view(48, 3, 8, 8)
    job = {"model": lambda: transformers.ViTForImageClassification(config)}
    job["data"] = [{"pixel_values": it, "labels": 1} for it in images]

    def resume_and_save():
        (trainer := make(tmp_path / "b", **job)).train(True)
        trainer.save_model(tmp_path / "ours")
        trainer.model.save_pretrained(tmp_path / "usual")
        loaded = transformers.ViTForImageClassification.from_pretrained(
            tmp_path / "b/checkpoint-10"
        )
        assert digest(loaded.state_dict().values()) == digest(trainer.model.state_dict().values())
        return digest(trainer.model.state_dict().values())

    killed(1, lambda: train(tmp_path / "b", dies_at=5, **job))
    assert agreed(1, resume_and_save) == agreed(1, lambda: train(tmp_path / "a", **job))
    ours, usual = ((tmp_path / it / "model.safetensors").read_bytes() for it in ("ours", "usual"))
    assert ours == usual


def test_early_stopping_keeps_its_patience_and_its_verdict(tmp_path):
    def job(name, resume=None, **more):
        stopper = transformers.EarlyStoppingCallback(6, early_stopping_threshold=10)
        more |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
        more |= {"metric_for_best_model": "loss", "label_names": ["labels"]}
        return train(tmp_path / name, resume, callbacks=[stopper], **more)

    killed(1, lambda: job("b", dies_at=5))
    assert agreed(1, lambda: job("a")) == agreed(1, lambda: job("b", True))
    assert agreed(1, lambda: job("a")) == agreed(1, lambda: job("b", True))
    assert len(seedbank.steps(tmp_path / "b").losses) == 7


def test_the_same_command_takes_its_slots_and_threads_from_the_checkpoint(tmp_path):
    def job(name, threads, resume=None, **more):
        torch.set_num_threads(threads)
        used = on("on_step_end", lambda _: seen.add(torch.get_num_threads()))
        more |= {"ours": {}, "callbacks": [used]}
        return train(tmp_path / name, resume, **more), seen, torch.get_num_threads()

    seen = set()
    weights, *_ = agreed(1, lambda: job("a", 2, gradient_accumulation_steps=4))
    killed(2, lambda: job("b", 2, dies_at=5, gradient_accumulation_steps=2))
    assert agreed(3, lambda: job("b", 1, True, gradient_accumulation_steps=2)) == (weights, {2}, 1)


def test_one_command_serves_a_restart_loop_in_a_folder_that_was_used_before(unbroken, tmp_path):
    weights, log = agreed(1, with_log(lambda: train(tmp_path, True, learning_rate=0.001)))
    assert_one(log, "starts from the beginning")
    for dies_at, first_step in [(2, 0), (5, 3)]:
        killed(1, lambda at=dies_at: train(tmp_path, dies_at=at))
        again, log = agreed(3, with_log(lambda: train(tmp_path, True)))
        assert again == unbroken[1] != weights
        assert_one(log[:1], f"at step {first_step}" if first_step else "an earlier job's")


def test_a_kill_while_a_step_is_saved_again_loses_nothing(unbroken, crashed):
    def save_again():
        trainer = make(crashed)
        trainer._save_optimizer_and_scheduler = lambda *_: die()
        save = on("on_step_begin", lambda model: trainer._save_checkpoint(model, None))
        trainer.add_callback(save)
        trainer.train(True)

    killed(1, save_again)
    weights, log = agreed(3, with_log(lambda: train(crashed, True)))
    assert weights == unbroken[1] and "at step 3" in log[0]


def test_a_signal_to_one_rank_saves_all_of_the_job_at_the_end_of_the_step(unbroken, tmp_path):
    def job(resume=None):
        def reserve(_):
            if trainer.is_world_process_zero():
                noise = trainer.seedbank_run.set_random_seed_generator("noise", 1, exist_ok=True)
                offsets.append(noise.reserve(4).offset)

        def interrupt(_):
            if trainer.args.process_index == 1 and not resume:
                signal.raise_signal(signal.SIGTERM)
                # The stock class waits that long for a SIGKILL.
                time.sleep(3.5)

        offsets = []
        callbacks = [on("on_step_begin", reserve), on("on_pre_optimizer_step", interrupt, 4)]
        trainer = make(tmp_path, enable_jit_checkpoint=True, callbacks=callbacks)
        trainer.train(resume)
        return trainer.state.global_step, digest(trainer.model.state_dict().values()), offsets[:1]

    assert [it[0] for it in on_ranks(3, job)[0]] == [6, 6, 6]
    assert sorted(it.name for it in tmp_path.glob("checkpoint-*")) == [
        "checkpoint-3",
        "checkpoint-5",
    ]
    shutil.rmtree(tmp_path / "_seedbank")
    assert agreed(1, lambda: job(True)) == (10, unbroken[1], [20])


def test_registered_generators_need_no_server_and_must_all_be_there(tmp_path, monkeypatch, server):
    server.kill()
    monkeypatch.setenv("SEEDBANK_ENDPOINT", server.endpoint)

    def job(name, resume=None, registers=True, **more):
        generator = random.Random(3)

        def shake(model):
            model.layers[0].bias.data += generator.random()

        trainer = make(tmp_path / name, callbacks=[on("on_step_end", shake)], **more)
        register = on("on_train_begin", lambda _: trainer.seedbank_run.register("shake", generator))
        registers and trainer.add_callback(register)
        trainer.train(resume)
        return digest(trainer.model.state_dict().values())

    killed(2, lambda: job("b", dies_at=5))
    assert "random/shake" in str(on_ranks(1, lambda: job("b", True, registers=False))[0][0])
    outcomes, warned = on_ranks(3, lambda: job("b", True))
    assert outcomes == on_ranks(1, lambda: job("a"))[0] * 3
    assert_one(warned, "without a seedbank server")


@pytest.mark.parametrize("damage", ["[" * 100_000, {"seed": "9" * 30}, {"proof": {"state": 3}}])
def test_a_damaged_part_of_ours_gets_a_message(crashed, damage):
    file = crashed / "checkpoint-3/seedbank.json"
    is_text = isinstance(damage, str)
    file.write_text(damage if is_text else json.dumps(json.loads(file.read_text()) | damage))
    [error], _ = on_ranks(1, lambda: train(crashed, True))
    assert isinstance(error, seedbank.CheckpointError) and "damaged" in str(error)


@pytest.mark.parametrize(
    "options",
    [
        {"eval_strategy": "epoch", "lr_scheduler_type": "reduce_lr_on_plateau"}
        | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}, "max_steps": 14},
        {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "max_steps": 20}
        | {"callbacks": [transformers.EarlyStoppingCallback(6, 10)]},
    ],
    ids=["at the end of an epoch", "on start"],
)
def test_a_resume_makes_the_evaluations_of_an_unbroken_job(tmp_path, options):
    options = options | {
        "save_steps": 4,
        "metric_for_best_model": "loss",
        "label_names": ["labels"],
    }
    expected = agreed(1, lambda: train(tmp_path / "a", **options))
    assert (
        agreed(1, lambda: train(tmp_path / "b", tmp_path / "a/checkpoint-8", **options)) == expected
    )


def test_an_optimizers_state_keeps_a_wider_type_than_its_parameters(tmp_path):
    data = [{name: it.bfloat16() for name, it in row.items()} for row in rows()]
    options = {"model": lambda: Net().bfloat16(), "data": data, "optim": "adafactor"}
    expected = agreed(1, lambda: train(tmp_path, **options))
    assert agreed(3, lambda: train(tmp_path, tmp_path / "checkpoint-3", **options)) == expected


def test_a_layer_that_is_no_longer_trained_is_named(tmp_path):
    def frozen():
        (model := Net()).layers[0].requires_grad_(False)
        return model

    def job(resume=None, **more):
        trainer = make(tmp_path, max_grad_norm=0, **more)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
        trainer.train(resume)

    killed(1, lambda: job(dies_at=5))
    assert "no longer trains layers.0" in refusal(3, lambda: job(True, model=frozen))
