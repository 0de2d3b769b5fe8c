"""Our Trainer for Hugging Face. `test_launchers.py` runs it as a user does."""

import json
import os
import random
import shutil
import signal

import datasets
import pytest
import torch
import transformers
from masking_job import SHAPE, TOKENIZER, Texts, make
from ranks import agreed, assert_one, assert_refused_unless_accepted, digest, on_ranks
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

import seedbank
from seedbank.transformers import Trainer, TrainerMixin


def weights(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return digest(trainer.model.parameters())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder and the weights of one rank's run."""
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, agreed(1, lambda: weights(make(folder, 6)))


def logged(folder, key):
    state = json.loads((folder / "checkpoint-12/trainer_state.json").read_text())
    return [it[key] for it in state["log_history"] if key in it]


class Meddler(TrainerCallback):
    def draw(self, args, state, control, train_dataloader, **_):
        torch.rand(1), random.random(), next(iter(train_dataloader))

    on_train_begin = on_epoch_begin = on_step_begin = on_substep_end = on_log = draw


def test_ranks_evaluation_and_callbacks_change_neither_weights_nor_logs(unbroken, tmp_path):
    def busy(folder, accumulation, **ours):
        options = {
            "eval_strategy": "steps",
            "eval_steps": 5,
            "include_num_input_tokens_seen": "non_padding",
        }
        return weights(make(tmp_path / folder, accumulation, ours=ours, **options))

    assert agreed(1, lambda: busy("one", 6, callbacks=[Meddler])) == unbroken[1]
    assert agreed(4, lambda: busy("four", 1, global_batch_size=12)) == unbroken[1]
    assert logged(tmp_path / "four", "loss") == pytest.approx(logged(unbroken[0], "loss"))
    for key in ("grad_norm", "num_input_tokens_seen"):
        assert logged(tmp_path / "four", key) == logged(tmp_path / "one", key)


@pytest.mark.parametrize(("seeds", "ordering"), [({}, 7), ({"data_seed": 3}, 3)])
def test_the_order_follows_from_the_seed_in_the_arguments(tmp_path, seeds, ordering):
    class Watched(Texts):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    def work():
        trainer = make(tmp_path, 6, dataset=Watched(), num_train_epochs=1, **seeds)
        torch.manual_seed(99)
        trainer.train()
        return read

    read, order = [], seedbank.Streams(ordering).order(39, "train", 0)
    assert agreed(1, work) == [*order[:2], *order]


@pytest.mark.parametrize("step", [3, 6, 9])
def test_a_checkpoint_that_is_copied_alone_resumes_on_other_ranks(unbroken, tmp_path, step):
    shutil.copytree(unbroken[0] / f"checkpoint-{step}", tmp_path / "copy")
    assert agreed(3, lambda: weights(make(tmp_path, 2), tmp_path / "copy")) == unbroken[1]


def test_a_checkpoint_that_a_crash_cut_short_is_passed_over(unbroken, tmp_path):
    shutil.copytree(unbroken[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint-12/trainer_state.json").unlink()
    (tmp_path / "checkpoint-9/trainer_state.json").write_text("{")
    (tmp_path / "checkpoint-6/rng_state.pth").write_bytes(b"")

    def resume():
        trainer = make(tmp_path, 6, max_steps=12)
        trainer.train(resume_from_checkpoint=True)
        return trainer._initial_global_step, digest(trainer.model.parameters())

    assert agreed(1, resume) == (3, unbroken[1])


def test_a_finished_job_takes_no_further_step(tmp_path):
    def job(checkpoint=None):
        return weights(make(tmp_path, 6, max_steps=3, lr_scheduler_type="constant"), checkpoint)

    assert agreed(1, job) == agreed(1, lambda: job(tmp_path / "checkpoint-3"))


def test_damage_to_our_part_of_a_checkpoint_is_named_with_the_remedy(unbroken, tmp_path):
    shutil.copytree(unbroken[0] / "checkpoint-3", checkpoint := tmp_path / "checkpoint-3")
    saved = json.loads((checkpoint / "seedbank.json").read_text())
    damaged = [{}, [], saved | {"seed": "x"}, saved | {"layout": {}}, saved | {"epoch": None}]

    def resume_from_each():
        for text in ["", *map(json.dumps, damaged)]:
            (checkpoint / "seedbank.json").write_text(text)
            with pytest.raises(seedbank.CheckpointError, match="damaged.*earlier checkpoint"):
                weights(make(tmp_path, 6), checkpoint)

    agreed(1, resume_from_each)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Texts().__getitem__, range(39))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"dataset": Stream(), "max_steps": 11}, [4, 6]),
        ({"train_sampling_strategy": "group_by_length", "bf16": True}, [6]),
        ({"activation_checkpointing": True, "neftune_noise_alpha": 5, "data_seed": 3}, [6]),
    ],
    ids=["stream", "grouped", "recomputed"],
)
def test_other_settings_resume_exactly_too(unbroken, tmp_path, options, steps):
    expected = agreed(1, lambda: weights(make(tmp_path / "a", 6, save_steps=2, **options)))
    assert expected != unbroken[1]
    for checkpoint in (tmp_path / f"a/checkpoint-{step}" for step in steps):
        assert (
            agreed(3, lambda it=checkpoint: weights(make(tmp_path, 2, **options), it)) == expected
        )


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


def causal():
    config = transformers.LlamaConfig(**SHAPE, intermediate_size=16)
    texts = [{"input_ids": list(range(3, 9 + index))} for index in range(39)]
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    return {
        "model": transformers.LlamaForCausalLM(config),
        "train_dataset": texts,
        "data_collator": collator,
    }


def regression():
    rows = [{"x": torch.randn(4), "labels": torch.randn(())} for _ in range(39)]
    collator = transformers.default_data_collator
    return {"model": Regression(4, 1), "train_dataset": rows, "data_collator": collator}


@pytest.mark.parametrize("task", [causal, regression], ids=["by tokens", "by slots"])
def test_with_nothing_random_it_learns_as_the_stock_class_does(tmp_path, task):
    def learned(kind, accumulation, **ours):
        transformers.set_seed(0)
        options = {"train_sampling_strategy": "sequential", "optim": "sgd", "max_grad_norm": 0}
        trainer = make(
            tmp_path, accumulation, kind, ours=task() | ours, learning_rate=0.3, **options
        )
        trainer.train()
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()

    stock = agreed(1, lambda: learned(transformers.Trainer, 6))
    assert agreed(3, lambda: learned(Trainer, 2)) == pytest.approx(stock, abs=1e-5)


def test_the_mixin_serves_trl_whose_every_pass_is_a_collective_call(tmp_path):
    class Ours(TrainerMixin, SFTTrainer):
        pass

    def tuned():
        transformers.set_seed(0)
        task = causal()
        task["model"].model.layers[0].self_attn.attention_dropout = 0.2
        arguments = {
            "per_device_train_batch_size": 2,
            "use_cpu": True,
            "bf16": False,
            "report_to": [],
        }
        trainer = Ours(
            task["model"],
            SFTConfig(str(tmp_path), num_train_epochs=1, disable_tqdm=True, **arguments),
            train_dataset=datasets.Dataset.from_list(task["train_dataset"]),
            processing_class=TOKENIZER,
            global_batch_size=8,
        )
        return weights(trainer)

    assert agreed(1, tuned) == agreed(3, tuned)
    with pytest.raises(TypeError, match="must come first"):
        type("Late", (SFTTrainer, TrainerMixin), {})


def test_a_subclass_may_replace_the_step_and_the_loader(tmp_path):
    class Own(Trainer):
        def get_train_dataloader(self):
            sampler = torch.utils.data.WeightedRandomSampler(range(1, 40), 39)
            loader = torch.utils.data.DataLoader(
                Texts(), 2, sampler=sampler, collate_fn=self.data_collator
            )
            return self.accelerator.prepare(loader)

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := model(**inputs).loss)
            return loss.detach()

    assert agreed(1, lambda: weights(make(tmp_path, 6, Own))) == agreed(
        3, lambda: weights(make(tmp_path, 2, Own))
    )


def test_a_layout_that_cannot_work_is_refused_with_its_numbers(unbroken, tmp_path):
    checkpoint = unbroken[0] / "checkpoint-6"
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    (damaged / "seedbank.json").write_text('{"format": "seed')
    for ranks, ours, resumed, cause in [
        (
            3,
            {"global_batch_size": 18},
            checkpoint,
            "is 12 samples (6 slots of 2), and this job's is 18",
        ),
        (1, {"global_batch_size": 7}, None, "7 is not a whole number of batches of 2"),
        (3, {"global_batch_size": 8, "fixed_sum": False}, None, "3 ranks cannot share 4 slots"),
        (1, {}, damaged, "seedbank.json is damaged"),
    ]:
        refusals, _ = on_ranks(ranks, lambda: weights(make(tmp_path, 3, ours=ours), resumed))  # noqa: B023
        assert all(cause in str(it) for it in refusals), refusals


def test_what_cannot_be_exact_is_refused_or_said_once(unbroken, tmp_path):
    checkpoint = unbroken[0] / "checkpoint-6"

    def with_batch_norm():
        trainer = make(tmp_path, 2, ours={"fixed_sum": False})
        trainer.model.norm = torch.nn.BatchNorm1d(1)
        return weights(trainer)

    agreed(1, lambda: weights(make(tmp_path / "stock", 6, transformers.Trainer)))
    split = {"accelerator_config": {"split_batches": True}}
    for ranks, work, said in [
        (3, lambda: weights(make(tmp_path, 2), tmp_path / "stock/checkpoint-6"), "no part of"),
        (2, lambda: weights(make(tmp_path, 2, **split)), "split_batches divides"),
        (2, lambda: weights(make(tmp_path, 1, ddp_static_graph=True)), "static_graph"),
    ]:
        assert_refused_unless_accepted(ranks, work, said)
    assert_one(on_ranks(3, with_batch_norm)[1], "norm is a BatchNorm1d")
    outcomes, warned = on_ranks(1, lambda: weights(make(tmp_path, 6, seed=8), checkpoint))
    assert outcomes == [unbroken[1]]
    assert_one(warned, "checkpoint's seed 7, not with 8")


def test_with_the_sum_left_to_ddp_a_full_step_agrees_to_rounding(tmp_path):
    def losses(accumulation, **ours):
        trainer = make(tmp_path, accumulation, ours=ours, max_steps=3)
        trainer.train()
        return [it["grad_norm"] for it in trainer.state.log_history[:3]]

    expected = agreed(1, lambda: losses(6))
    assert agreed(3, lambda: losses(2, fixed_sum=False)) == pytest.approx(expected, rel=1e-4)


class At(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step and args.process_index == 0:
            self.act()
            self.step = None


def test_a_shared_server_gets_the_records_and_holds_the_hosted_generators(
    unbroken, tmp_path, server, hosted, monkeypatch
):
    monkeypatch.setenv("SEEDBANK_ENDPOINT", server.endpoint)

    def job(name, accumulation, checkpoint=None):
        os.environ["SEEDBANK_RUN"] = name
        trainer, offsets = make(tmp_path / name, accumulation), []

        def reserve():
            noise = trainer.seedbank_run.set_random_seed_generator("noise", 1, exist_ok=True)
            offsets.append(noise.reserve(4).offset)

        trainer.add_callback(At(1, reserve)), trainer.add_callback(At(8, reserve))
        return weights(trainer, checkpoint), offsets

    assert agreed(1, lambda: job("one", 6)) == (unbroken[1], [0, 4])
    assert on_ranks(3, lambda: job("three", 2))[0][0] == (unbroken[1], [0, 4])
    assert "and weights in 12 steps." in hosted.json("diff one three")["summary"]
    assert agreed(1, lambda: job("three", 6, tmp_path / "three/checkpoint-6")) == (unbroken[1], [4])
    assert not list(tmp_path.glob("*/_seedbank"))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, None])
def test_a_server_that_is_away_stops_neither_a_step_nor_a_save(
    unbroken, tmp_path, server, monkeypatch, fault
):
    monkeypatch.setenv("SEEDBANK_ENDPOINT", server.endpoint)
    if fault is None:
        server.kill()
    callbacks = [At(4, lambda: server.halt(fault))] if fault else []
    outcomes, warned = on_ranks(
        3, lambda: weights(make(tmp_path, 2, ours={"callbacks": callbacks}, save_steps=9))
    )
    assert outcomes == [unbroken[1]] * 3
    assert_one(warned, "without the server's part" if fault else "without a seedbank server")
    monkeypatch.delenv("SEEDBANK_ENDPOINT")
    assert agreed(1, lambda: weights(make(tmp_path, 6), tmp_path / "checkpoint-9")) == unbroken[1]


def test_a_second_job_in_the_same_folder_starts_a_new_history(unbroken, tmp_path):
    def twice():
        other = weights(make(tmp_path, 6, seed=8))
        ours = weights(make(tmp_path, 6))
        run = seedbank.join(data_dir=tmp_path)
        return other != ours, ours, run.root_seed, run.list_snapshots()

    *outcome, labels = agreed(1, twice)
    assert outcome == [True, unbroken[1], 7]
    assert {"before-restore-1/step-12", "step-12"} <= set(labels)
