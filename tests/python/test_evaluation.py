"""An evaluation during training gives one rank's result on any number, or a resize is refused."""

import json
import random
import signal

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from lightning.pytorch.callbacks import EarlyStopping, OnExceptionCheckpoint
from mixing_job import Images, loader
from mixing_job import make as make_lightning
from ranks import agreed, digest, killed, refusal
from regression_job import make
from test_resume_lightning import DieAt, OnPlateau

from seedbank.transformers import Trainer

TOKENS = [[1 + (row * it) % 8 for it in range(2 + row % 4)] for row in range(48)]
ROWS = [{"input_ids": it} for it in TOKENS]


def bert():
    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **size)
    )


def pad(samples, hides=lambda: False):
    rows = [torch.tensor(it["input_ids"]) for it in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
    return {"input_ids": labels.clamp(min=0) * (not hides()), "labels": labels}


def mask(samples):
    return pad(samples, lambda: random.random() < 0.5)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS[:23])


def describe(prediction):
    parts = prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses
    return {"digest": digest(torch.as_tensor(np.array(it)) for it in parts)}


def masking(folder, data=ROWS[:23], collate=mask, **arguments):
    defaults = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 3}
    trainer = make(folder, model=bert, data=ROWS, **defaults | arguments)
    trainer.eval_dataset, trainer.data_collator = data, collate
    return trainer


def evaluations(trainer):
    trainer.train()
    logs = (it for it in trainer.state.log_history if "eval_loss" in it)
    return [(it["eval_loss"], it.get("eval_digest")) for it in logs]


@pytest.mark.parametrize("data", [ROWS[:23], ROWS[:2], Stream()], ids=["rows", "two", "stream"])
def test_the_metrics_are_the_stock_classs_on_one_rank(tmp_path, data):
    def work(collate):
        options = {"max_steps": 3, "include_for_metrics": ["inputs", "loss"]}
        trainer = masking(tmp_path, data, collate, **options)
        trainer.compute_metrics = describe
        trainer.preprocess_logits_for_metrics = lambda logits, _: logits.argmax(-1)
        return trainer, evaluations(trainer)

    def by_stock():
        trainer, ours = work(pad)
        stock = trainer.evaluate()
        return ours, [(stock["eval_loss"], stock["eval_digest"])]

    ours, stock = agreed(1, by_stock)
    assert ours == stock or isinstance(data, Stream)
    assert agreed(3, lambda: work(mask)[1]) == agreed(1, lambda: work(mask)[1]) != ours


def test_the_best_model_and_a_plateaus_schedule_come_through_a_resize(tmp_path):
    def work(name, resume=None, **more):
        more |= {"load_best_model_at_end": True, "lr_scheduler_type": "reduce_lr_on_plateau"}
        more |= {"lr_scheduler_kwargs": {"patience": 0}, "eval_steps": 1, "save_steps": 1}
        (trainer := masking(tmp_path / name, **more)).train(resume)
        rate = trainer.optimizer.param_groups[0]["lr"]
        return digest(trainer.model.parameters()), trainer.state.best_global_step, rate

    expected = agreed(1, lambda: work("a"))
    assert expected[1] < 10 and expected[2] < 0.05
    killed(2, lambda: work("b", dies_at=5))
    assert agreed(3, lambda: work("b", True)) == expected


class OwnLoop(Trainer):
    def evaluation_loop(self, dataloader, *_, **__):
        metrics = {"eval_loss": float(len(dataloader))}
        return transformers.trainer_utils.EvalLoopOutput(None, None, metrics, 1)


class Gathering(Trainer):
    """It adds a metric of its own, as TRL's trainers do."""

    def prediction_step(self, *arguments, **keywords):
        result = super().prediction_step(*arguments, **keywords)
        self.worst = self.accelerator.gather_for_metrics(result[0]).max().item()
        return result

    def log(self, logs, *more):
        logs |= {"eval_worst": self.worst} if "eval_loss" in logs else {}
        super().log(logs, *more)


@pytest.mark.parametrize(
    ("kind", "metric", "cause"),
    [(OwnLoop, "loss", "OwnLoop has a loop of its own"), (Gathering, "worst", "is gathered")],
)
def test_a_metric_that_depends_on_the_ranks_is_refused_a_resize_if_it_steers(
    tmp_path, kind, metric, cause
):
    def work(name, steers, resume=None, **more):
        more |= {"load_best_model_at_end": steers, "metric_for_best_model": metric, "max_steps": 5}
        masking(tmp_path / name, kind=kind, **more).train(resume)

    killed(1, lambda: work("steers", True, dies_at=4))
    said = refusal(3, lambda: work("steers", True, True))
    assert "evaluation decides the best model" in said and cause in said
    agreed(1, lambda: work("steers", True, True))
    killed(1, lambda: work("logs", False, dies_at=4))
    agreed(3, lambda: work("logs", False, True))


def test_a_best_metric_that_the_stock_loop_found_on_several_ranks_is_not_mixed_with_ours(tmp_path):
    def work(resume=None, **more):
        masking(tmp_path, load_best_model_at_end=True, **more).train(resume)

    killed(2, lambda: work(dies_at=4))
    file = tmp_path / "checkpoint-3/seedbank.json"
    ours = json.loads(file.read_text())
    dropped = "checksum", "loop", "digests", "moved", "fingerprints"
    earlier = {name: it for name, it in ours.items() if name not in dropped}
    file.write_text(json.dumps(earlier | {"format_version": 2, "epoch": 0, "epoch_began_at": 0}))
    killed(2, lambda: work(True, dies_at=7))
    assert "found by the stock loop" in refusal(3, lambda: work(True))


class Scored(OnPlateau):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(3, average="micro")

    def validation_step(self, batch, index, dataloader_idx=0):
        assert len(self.trainer.val_dataloaders.dataset) == 39
        scores = self.net(batch[0])
        self.log("error", scores.square().mean(), add_dataloader_idx=False)
        self.accuracy(scores, batch[1].argmax(1))
        self.log("accuracy", self.accuracy)


class Noting(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.seen.append([trainer.callback_metrics[it].item() for it in ("error", "accuracy")])


def fit(folder, model=Scored, checkpoint=None, callbacks=(), data=None, **more):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    callbacks = [noting := Noting(), EarlyStopping("accuracy", patience=9), *callbacks]
    trainer = make_lightning(folder, 1, ranks, global_batch_size=12, callbacks=callbacks, **more)
    trainer.fit(module := model(), loader(), data or loader(Images()), ckpt_path=checkpoint)
    return digest(module.parameters()), noting.seen, trainer, module


@pytest.mark.parametrize("limit", [1.0, 0.5, 4])
def test_lightnings_monitored_metrics_come_through_a_resize(tmp_path, limit):
    def work(name, **more):
        return fit(tmp_path / name, limit_val_batches=limit, **more)[:2]

    killed(2, lambda: work("b", callbacks=[DieAt(6)]))
    expected = agreed(1, lambda: work("a"))
    assert len(expected[1]) == 3
    assert agreed(3, lambda: work("b", checkpoint=tmp_path / "b/step=4.ckpt")) == expected


def test_lightnings_monitored_metrics_are_the_stock_classs_on_one_rank(tmp_path):
    class Steady(Scored):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch

    def work():
        random.seed(0)
        data = torch.utils.data.DataLoader([*map(Images().__getitem__, range(39))], 2)
        _, seen, _, module = fit(tmp_path, Steady, data=data, max_epochs=1)
        [stock] = lightning.Trainer(logger=False).validate(module, data, verbose=False)
        return seen, [[stock["error"], stock["accuracy"]]]

    ours, stock = agreed(1, work)
    assert ours == stock


def test_a_monitored_metric_that_lightning_cannot_deal_is_refused_a_resize(tmp_path):
    class Combining(Scored):
        def on_validation_epoch_end(self):
            pass

    def work(**more):
        return fit(tmp_path, Combining, **more)[0]

    killed(1, lambda: work(callbacks=[DieAt(6)]))
    said = refusal(3, lambda: work(checkpoint=tmp_path / "step=4.ckpt"))
    assert "Combining.on_validation_epoch_end" in said and "resume on 1" in said


def test_a_validation_that_a_signal_has_cut_short_is_made_again(tmp_path):
    class Terminating(lightning.Callback):
        def on_validation_batch_start(self, trainer, module, batch, index):
            if (trainer.global_step, trainer.global_rank, index) == (8, 1, 2):
                signal.raise_signal(signal.SIGTERM)

    def stopped():
        with pytest.raises(SystemExit):
            fit(tmp_path / "b", callbacks=[Terminating(), OnExceptionCheckpoint(tmp_path / "b")])

    agreed(2, stopped)
    resumed = agreed(
        3, lambda: fit(tmp_path / "b", checkpoint=tmp_path / "b/on_exception.ckpt")[:2]
    )
    assert resumed == agreed(1, lambda: fit(tmp_path / "a")[:2])


def test_a_metric_that_comes_from_a_call_to_all_ranks_is_refused_a_resize(tmp_path):
    class Pooling(Scored):
        def validation_step(self, batch):
            self.log("error", self.all_gather(self.net(batch[0]).mean()).max())
            self.log("accuracy", 0.0)

    killed(2, lambda: fit(tmp_path, Pooling, callbacks=[DieAt(6)]))
    said = refusal(1, lambda: fit(tmp_path, Pooling, tmp_path / "step=4.ckpt"))
    assert "error decides the schedule" in said and "all_gather at test_evaluation.py" in said
