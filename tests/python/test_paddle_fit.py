"""`paddle.Model.fit` with `ExactFit`. The ranks are forks that have the launcher's variables."""

import contextlib
import functools
import hashlib
import io
import logging.handlers
import multiprocessing
import os
import random
import re
import runpy
import signal
import traceback
import warnings
from pathlib import Path

import numpy as np
import paddle
import pytest
from harness import ROOT, eventually, in_child
from paddle import nn
from paddle.framework.random import get_random_seed_generator, set_random_seed_generator
from ranks import assert_one, free_port
from test_embedded import servers_in
from test_launchers import launch

import seedbank
from seedbank.paddle import ExactFit
from seedbank.torch import GradientSum


def on_ranks(count, work):
    """What all ranks return or are refused with, and rank 0's log lines and warnings of ours."""
    store, ports = free_port(), [f"127.0.0.1:{free_port()}" for _ in range(count)]

    def rank(index):
        place = {"TRAINER_ID": index, "TRAINERS_NUM": count, "LOCAL_SIZE": count}
        place |= {"MASTER": f"127.0.0.1:{store}", "CURRENT_ENDPOINT": ports[index]}
        place |= {"TRAINER_ENDPOINTS": ",".join(ports), "DISTRI_BACKEND": "gloo"}
        os.environ.update({f"PADDLE_{name}": str(it) for name, it in place.items()})
        if index:
            # Paddle waits for seconds before it tries rank 0's store again.
            eventually(
                lambda: f":{store:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
            )
        for seed in (paddle.seed, np.random.seed, random.seed):
            seed(random.SystemRandom().getrandbits(31))
        logging.getLogger("seedbank").addHandler(log := logging.handlers.BufferingHandler(1000))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", seedbank.SeedbankWarning)
            try:
                outcome = work()
            except seedbank.SeedbankError as error:
                outcome = f"{type(error).__name__}: {error}"
            except Exception:
                traceback.print_exc()
                raise
        ours = [
            f"warning: {it.message}" for it in caught if it.category is seedbank.SeedbankWarning
        ]
        return outcome, [it.getMessage() for it in log.buffer] + ours

    children = [in_child(lambda index=index: rank(index)) for index in range(count)]
    try:
        outcomes, said = zip(*(child.result() for child in children))
    finally:
        for child in children:
            child.process.kill()
            child.process.join()
    assert outcomes == outcomes[:1] * count and not any(said[1:]), (outcomes, said)
    return outcomes[0], said[0]


class Rows(paddle.io.Dataset):
    def __init__(self, count=22, noise=lambda: np.random.normal() + paddle.rand([1]).item()):
        self.rows, self.noise = np.random.default_rng(0).normal(size=(count, 4)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return (row + self.noise() / 10).astype("float32"), np.array([int(row[0] > row[1])])


class Net(nn.Layer):
    def __init__(self, dropout=0.2, noise=lambda net: 0):
        super().__init__()
        hidden = nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(dropout)
        self.body, self.head, self.noise = nn.Sequential(*hidden), nn.Linear(8, 2), noise

    def forward(self, x):
        return self.head(self.body(x + self.noise(self)))


def on(event, action):
    """A callback that gives `action` itself and the event's number."""
    method = {event: lambda self, *given: action(self, given[0])}
    return type("Hook", (paddle.callbacks.Callback,), method)()


class Killer(paddle.callbacks.Callback):
    def __init__(self, step):
        self.step, self.count = step, 0

    def on_train_batch_end(self, *_):
        self.count += 1
        if self.count == self.step:
            if paddle.distributed.get_world_size() > 1:
                paddle.distributed.barrier()
            # Paddle's outlive a process that is killed.
            for worker in multiprocessing.active_children():
                worker.kill()
            os.kill(os.getpid(), signal.SIGKILL)


def adam(parameters):
    schedule = paddle.optimizer.lr.LinearWarmup(
        paddle.optimizer.lr.StepDecay(0.05, 2), 3, 0.01, 0.05
    )
    clip = nn.ClipGradByGlobalNorm(0.5)
    return paddle.optimizer.AdamW(schedule, parameters=parameters, grad_clip=clip)


def fit(folder, kill=None, *, net=Net, optimizer=adam, data=None, seed=5, ours=(), **more):
    """Trains three epochs of three steps, of which the last has one slot of two rows."""
    streams = seed if isinstance(seed, seedbank.Streams) else seedbank.Streams(seed)
    with streams.scope("init"):
        model = paddle.Model(net())
    loss, amp = nn.CrossEntropyLoss(), more.pop("amp", None)
    model.prepare(optimizer(model.parameters()), loss, paddle.metric.Accuracy(), amp)
    options = {"global_batch_size": 10, "save_every": 2} | dict(ours or {})
    exact = [] if ours is None else [ExactFit(streams, folder, **options)]
    callbacks = [*exact, *more.pop("callbacks", ()), Killer(kill)]
    more = {"batch_size": 2, "epochs": 3, "verbose": 0} | more
    model.fit(Rows() if data is None else data, callbacks=callbacks, **more)
    assert not multiprocessing.active_children()
    tensors = model.network.state_dict().values()
    return hashlib.sha256(b"".join(it.numpy().tobytes() for it in tensors)).hexdigest()


def killed(count, work):
    with pytest.raises(EOFError):
        on_ranks(count, work)


class Busy(Net):
    """It counts, replaces a buffer, holds generators, and has layers that are seldom used."""

    def __init__(self):
        super().__init__()
        self.calls, self.generator, self.is_ready = 0, np.random.default_rng(), False
        self.register_buffer("seen", paddle.zeros([1]), persistable=False)
        self.early, self.late = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight.stop_gradient = True
        set_random_seed_generator("attention", 5)

    def forward(self, x):
        if not self.is_ready:
            self.is_ready, self.squash = True, lambda it: it.tanh()
        self.calls += 1
        self.seen = paddle.concat([self.seen, x.mean().reshape([1])])
        named = get_random_seed_generator("attention").random() / 2**64
        x = x + self.generator.normal() + named + self.seen.mean() + self.calls / 10
        x = self.early(x) if self.calls in (1, 9) else self.late(x) if self.calls > 7 else x
        return super().forward(self.squash(x))


class Steering(paddle.callbacks.Callback):
    def __init__(self):
        self.epochs, self.losses, self.generator = 0, [], random.Random(1)

    def on_train_begin(self, logs):
        self.average = self.model.network.head.bias.clone().detach()

    def on_epoch_begin(self, epoch, logs):
        self.epochs += 1
        self.model._optimizer.set_lr(self.model._optimizer.get_lr() * 0.9)
        if epoch == 1:
            self.model.network.head.weight.stop_gradient = False

    def on_train_batch_end(self, step, logs):
        self.losses.append(logs["loss"][0] + logs["acc"] + step)
        bias, draws = self.model.network.head.bias, self.generator.random() + np.random.rand()
        self.average = (self.average + bias.detach()) / 2
        bias.set_value(self.average + draws * sum(self.losses) / self.epochs / 100)

    def on_eval_end(self, logs):
        self.model.network.body[3].p = (logs["acc"] + logs["loss"][0]) % 0.5


class Recurrent(Net):
    """It also has a weight in bfloat16, of which the optimizer keeps a wider copy."""

    def __init__(self):
        super().__init__()
        self.lstm, ones = nn.LSTM(1, 1, 2, dropout=0.2), nn.initializer.Constant(1.0)
        self.gain = self.create_parameter([4], dtype="bfloat16", default_initializer=ones)

    def forward(self, x):
        return super().forward(self.lstm(x[..., None])[0][..., 0] + x * self.gain.astype(x.dtype))


def curriculum():
    rows = Rows(noise=lambda: rows.level)
    rows.level = 1.0
    harder = on("on_epoch_begin", lambda *_: setattr(rows, "level", rows.level * 2))
    return {
        "data": rows,
        "optimizer": lambda it: adam(
            [{"params": it[:2], "learning_rate": 0.5}, {"params": it[2:]}]
        ),
        "callbacks": [harder, paddle.callbacks.LRScheduler(by_step=False, by_epoch=True)],
        "amp": "O1",
    }


def weighted():
    sampler = paddle.io.WeightedRandomSampler(np.arange(1.0, 23), 22)
    batches = paddle.io.BatchSampler(sampler=sampler, batch_size=2)
    rows = Rows(noise=np.random.default_rng().normal)
    return paddle.io.DataLoader(rows, batch_sampler=batches, num_workers=1)


def momentum(parameters, rate=0.1):
    return paddle.optimizer.Momentum(rate, parameters=parameters)


RECIPES = {
    "a busy model, steered by its evaluation": lambda: {
        "net": Busy,
        "optimizer": lambda it: paddle.optimizer.Adam(0.05, parameters=it),
        "eval_data": Rows(9),
        "callbacks": [Steering(), paddle.callbacks.ReduceLROnPlateau(patience=0, verbose=0)],
    },
    "an LSTM, a sampler, a worker and a private generator": lambda: {
        "net": Recurrent,
        "optimizer": lambda it: paddle.optimizer.SGD(0.1, it, multi_precision=True),
        "data": weighted(),
    },
    "groups, a schedule by epoch and a curriculum": curriculum,
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_fit_is_exact_through_two_kills_and_resizes(tmp_path, recipe):
    expected, said = on_ranks(1, lambda: fit(tmp_path / "a", **recipe()))
    assert len(expected) == 64 and not said, (expected, said)
    killed(2, lambda: fit(tmp_path / "b", 5, **recipe()))
    killed(1, lambda: fit(tmp_path / "b", 8, **recipe()))
    resumed, said = on_ranks(3, lambda: fit(tmp_path / "b", **recipe()))
    assert resumed == expected
    assert_one(said, "the resume at step 6 is verified", "steps 6 to 7 as recorded before")
    assert sorted(it.stem[-1] for it in tmp_path.glob("b/*.npz")) == ["6", "8", "9"]


def test_with_one_slot_and_nothing_random_it_is_the_stock_fit(tmp_path):
    def work(ours):
        logs = []
        log = on("on_train_batch_end", lambda _, step: None)
        log.on_eval_end = log.on_epoch_end = lambda *given: logs.append(
            [given[-1][it] for it in ("loss", "acc", "step")]
        )
        rows = Rows(noise=lambda: 0)
        more = {"data": rows, "eval_data": rows, "shuffle": False, "callbacks": [log]}
        return fit(tmp_path, net=lambda: Net(0), ours=ours, **more), logs

    stock = on_ranks(1, lambda: work(None))[0]
    assert on_ranks(1, lambda: work({"global_batch_size": None})) == (stock, [])


def test_a_step_is_what_data_parallel_computes_with_a_rank_for_each_slot(tmp_path):
    def work(ours):
        def net():
            return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

        more = {"data": Rows(20, lambda: 0), "shuffle": False, "optimizer": momentum}
        return fit(tmp_path, net=net, ours=ours, **more)

    assert on_ranks(1, lambda: work({"global_batch_size": 4})) == on_ranks(2, lambda: work(None))


def test_without_a_global_batch_a_resume_keeps_the_first_starts(tmp_path):
    killed(2, lambda: fit(tmp_path / "b", 3, ours={"global_batch_size": None}))
    resumed, _ = on_ranks(1, lambda: fit(tmp_path / "b", ours={"global_batch_size": None}))
    assert resumed == on_ranks(1, lambda: fit(tmp_path / "a", ours={"global_batch_size": 4}))[0]


def test_a_second_model_of_the_process_goes_on_and_leaves_earlier_epochs_files(tmp_path):
    def work():
        fit(tmp_path / "b", epochs=2, save_dir=tmp_path)
        first = (tmp_path / "0.pdparams").read_bytes()
        longer = fit(tmp_path / "b", save_dir=tmp_path)
        assert (tmp_path / "0.pdparams").read_bytes() == first
        return longer == fit(tmp_path / "b") == fit(tmp_path / "a")

    assert on_ranks(1, work)[0] is True


def test_early_stopping_lasts_and_another_stop_does_not(tmp_path):
    class Limit(paddle.callbacks.Callback):
        def __init__(self, epoch):
            self.epoch, self.is_due = epoch, False

        def on_epoch_end(self, epoch, logs):
            self.is_due |= epoch == self.epoch
            self.model.stop_training = self.is_due

    def early(name, epochs):
        stopper = paddle.callbacks.EarlyStopping(min_delta=9, patience=1, verbose=0)
        return fit(tmp_path / name, eval_data=Rows(4), callbacks=[stopper], epochs=epochs)

    def work():
        assert early("b", 1) != early("b", 5) == early("b", 5) == fit(tmp_path / "two", epochs=2)
        fit(tmp_path / "c", callbacks=[Limit(0)])
        return fit(tmp_path / "c", callbacks=[Limit(None)]) == fit(tmp_path / "three")

    outcome, said = on_ranks(1, work)
    assert outcome is True and "early stopping has ended this training at step 6" in said


def test_a_runs_generators_go_back_with_the_checkpoint(tmp_path):
    def work(name, kill=None):
        run = seedbank.join("job", 5, data_dir=tmp_path / name)
        hosted = run.set_random_seed_generator("hosted", 7, exist_ok=True)
        draw = on("on_train_batch_begin", lambda *_: run.member or hosted.reserve(4))
        weights = fit(tmp_path / name, kill, seed=run, callbacks=[draw])
        return weights, hosted.info().offset

    killed(2, lambda: work("b", 1))
    eventually(lambda: not servers_in(tmp_path / "b"))
    assert on_ranks(3, lambda: work("b"))[0] == (on_ranks(1, lambda: fit(tmp_path / "a"))[0], 36)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 6}, "the seed was 5 and is now 6"),
        ({"ours": {"global_batch_size": 4}}, "the number of slots was 5 and is now 2"),
        ({"data": Rows(24)}, "the dataset's length was 22 and is now 24"),
        ({"net": lambda: Net(0.5)}, "step 4 differs in its losses"),
    ],
)
def test_a_resume_that_differs_is_refused_unless_it_is_a_branch(
    tmp_path, monkeypatch, change, cause
):
    killed(1, lambda: fit(tmp_path, 5))
    files = {it: it.read_bytes() for it in tmp_path.glob("*.[nj]*")}
    refusal, _ = on_ranks(1, lambda: fit(tmp_path, **change))
    assert refusal.startswith("InexactResumeError") and cause in refusal
    assert files == {it: it.read_bytes() for it in tmp_path.glob("*.[nj]*")}

    monkeypatch.setenv("SEEDBANK_BRANCH", "other")
    killed(1, lambda: fit(tmp_path, 5, **change))
    assert "step 4 as recorded" in on_ranks(1, lambda: fit(tmp_path, **change))[1][0]
    if "net" not in change:
        assert "another name than other" in on_ranks(1, lambda: fit(tmp_path))[0]


def test_a_run_branches_with_a_new_seed(tmp_path, monkeypatch):
    def work(name, seed, kill=None, **more):
        return fit(
            tmp_path / name, kill, seed=seedbank.join("job", seed, data_dir=tmp_path / name, **more)
        )

    killed(1, lambda: work("run", 5, 5))
    killed(1, lambda: fit(tmp_path / "streams", 5))
    monkeypatch.setenv("SEEDBANK_BRANCH", "1")
    branched = on_ranks(1, lambda: work("run", 6, fresh=True))[0]
    assert (
        branched == on_ranks(1, lambda: fit(tmp_path / "streams", seed=6))[0]
        and len(branched) == 64
    )


def test_a_new_learning_rate_takes_effect_and_explains_the_difference(tmp_path):
    killed(1, lambda: fit(tmp_path, 5, optimizer=momentum))
    faster = functools.partial(momentum, rate=0.2)
    _, said = on_ranks(1, lambda: fit(tmp_path, optimizer=faster))
    assert_one(said, "warning: step 4 differs in its learning rate", "was 0.1 and is now 0.2")


def test_a_checkpoint_that_is_damaged_or_of_another_model(tmp_path):
    def spoil(step):
        data = bytearray((file := tmp_path / f"checkpoint-{step}.npz").read_bytes())
        data[200] ^= 1
        file.write_bytes(data)

    expected, _ = on_ranks(1, lambda: fit(tmp_path))
    assert "does not fit model" in on_ranks(1, lambda: fit(tmp_path, net=Busy))[0]
    assert "it was AdamW" in on_ranks(1, lambda: fit(tmp_path, optimizer=momentum))[0]
    assert "past the end of 2 epochs" in on_ranks(1, lambda: fit(tmp_path, epochs=2))[0]
    spoil(9)
    resumed, said = on_ranks(1, lambda: fit(tmp_path))
    assert resumed == expected and "checkpoint-9.npz is not as it was saved" in said[0]
    for step in 6, 8, 9:
        spoil(step)
    assert on_ranks(2, lambda: fit(tmp_path))[0].startswith("CheckpointError")


def shift_on_rank_one(callback, step):
    bias = callback.model.network.head.bias
    bias.set_value(bias + paddle.distributed.get_rank())


def clamp(net):
    net.head.weight.set_value(net.head.weight * 0.9)
    return 0


def by_rank():
    class Mine(paddle.io.DistributedBatchSampler):
        pass

    return paddle.io.DataLoader(Rows(), batch_sampler=Mine(Rows(), 2))


INEXACT = {
    "other contents the second time": lambda: {"data": Rows(noise=random.SystemRandom().random)},
    "other gradients": lambda: {"net": lambda: Net(noise=lambda _: paddle.distributed.get_rank())},
    "a pass changes a parameter": lambda: {"net": lambda: Net(noise=clamp)},
    "different weights": lambda: {"callbacks": [on("on_train_batch_end", shift_on_rank_one)]},
    "the batch sampler lists other": lambda: {"data": by_rank()},
}


@pytest.mark.parametrize("cause", INEXACT)
def test_what_cannot_be_exact_is_refused(tmp_path, cause):
    refusal, _ = on_ranks(2, lambda: fit(tmp_path, **INEXACT[cause]()))
    assert refusal.startswith("InexactError") and cause in refusal, refusal


def test_an_unknown_generator_can_be_reseeded_or_accepted(tmp_path):
    class Hidden:
        __slots__ = ["generator"]

        def seed(self, seed):
            self.generator = random.Random(seed)

    def work(name, workers, **options):
        (hidden := Hidden()).seed(1)
        ours = {"reseed": hidden.seed} if options.pop("reseeds", None) else {}
        data = Rows(noise=lambda: hidden.generator.random())
        streams = seedbank.Streams(5, **options)
        return fit(
            tmp_path / name, data=data, num_workers=workers, seed=streams, ours=ours, epochs=1
        )

    assert "reseed=" in on_ranks(1, lambda: work("a", 2))[0]
    assert_one(on_ranks(1, lambda: work("b", 0, exact=False))[1], "warning", "reseed=")
    reseeded = [on_ranks(1, lambda it=it: work(str(it), it, reseeds=True)) for it in (0, 2)]
    assert reseeded[0] == reseeded[1] and len(reseeded[0][0]) == 64


def test_bad_input_is_named_and_leaves_the_model_usable(tmp_path):
    class Stream(paddle.io.IterableDataset):
        def __iter__(self):
            return iter(Rows())

    class Sparse(Net):
        def __init__(self):
            super().__init__(noise=lambda net: net.table(paddle.to_tensor([0])))
            self.table = nn.Embedding(2, 4, sparse=True)

    def lazy(net):
        net.generator = getattr(net, "generator", None) or random.Random(1)
        return net.generator.random()

    def work():
        models = []
        for cause, options in {
            "global_batch_size in its place": {"accumulate_grad_batches": 2},
            "give epochs": {"num_iters": 3},
            "whole number of batches": {"batch_size": 3},
            "by its indices": {"data": paddle.io.DataLoader(Stream())},
            "not a list": {"data": [Rows()[0]]},
            "save interval": {"ours": {"save_every": 0}},
            "sparse=False": {"net": Sparse},
            "model.generator is made in a pass": {"net": lambda: Net(noise=lazy)},
        }.items():
            note = on("on_train_begin", lambda it, _: models.append(it.model))
            with pytest.raises(seedbank.InvalidArgumentError, match=cause):
                fit(tmp_path / cause, callbacks=[note], **options)
        return "_run_one_epoch" in vars(models[-1])

    assert on_ranks(1, work) == (False, [])
    with pytest.raises(TypeError, match=r"seedbank.Streams\(seed\) or a run, not int"):
        ExactFit(5, tmp_path)


def test_what_takes_torch_modules_names_the_callback(run):
    layer = nn.Linear(1, 1)
    for call in (lambda: GradientSum(layer), lambda: run.watch(layer, adam(layer.parameters()))):
        with pytest.raises(TypeError, match="Linear is Paddle's.*seedbank.paddle.ExactFit"):
            call()


def test_the_example_under_paddles_launcher(tmp_path):
    def job(ranks, *arguments):
        options = ["--nproc_per_node", ranks, "--log_dir", tmp_path / f"log{ranks}"]
        return launch("-m", "paddle.distributed.launch", *options, example, *arguments)

    def alone():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(example))["train"](tmp_path / "one", None)
        return output.getvalue()

    example = ROOT / "examples/train_paddle.py"
    [weights] = re.findall(r"weights \w{16}", in_child(alone).result())
    assert not job(2, tmp_path / "many", "--crash-after", 17)
    resumed = job(3, tmp_path / "many")
    assert (
        "is verified: it has an intact checkpoint, and steps 15 to 16" in resumed
        and weights in resumed
    )
    assert (tmp_path / "many/_seedbank/state.redb").exists()
    eventually(lambda: not servers_in(tmp_path / "many"))
