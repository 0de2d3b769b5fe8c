"""One call of `paddle.Model.fit`, whose epochs are run here."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
from paddle import callbacks as stock

from seedbank._base.claim import claimed
from seedbank._base.fingerprint import fingerprint, fingerprint_of_object
from seedbank._base.log import tell
from seedbank._base.tree import share
from seedbank._streams import Streams
from seedbank._trainers.paddle.data import Batch, Data
from seedbank._trainers.paddle.folder import Folder
from seedbank._trainers.paddle.history import History, Position
from seedbank._trainers.paddle.passes import Passes, Result
from seedbank._trainers.paddle.ranks import Ranks
from seedbank._trainers.paddle.state import JobState
from seedbank.errors import CheckpointError, InvalidArgumentError

_LOGGERS = stock.ProgBarLogger, stock.ModelCheckpoint, stock.VisualDL, stock.WandbCallback


@dataclasses.dataclass(frozen=True)
class Options:
    """Holds the arguments of `ExactFit`."""

    streams: Streams
    folder: Path
    global_batch_size: int | None
    save_every: int | None
    keep: int | None
    reseed: list[Any]


def running_fit() -> dict[str, Any]:
    """Returns the variables of the `fit` that is calling, which shows a callback none of them."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not paddle.Model.fit.__code__:
        frame = frame.f_back
    if not (frame and {"cbks", "train_loader"} <= frame.f_locals.keys()):
        raise InvalidArgumentError(
            f"ExactFit must be among the callbacks of paddle.Model.fit, as Paddle 3.3 has it, and "
            f"this is Paddle {paddle.__version__}"
        )
    return dict(frame.f_locals)


class Fit:
    """Stands between `fit` and its callbacks, and takes the place of its loop over an epoch.

    `fit` counts its epochs from 0. Those that a checkpoint has behind it do nothing, and no callback
    hears of them.
    """

    def __init__(self, model: Any, options: Options, ours: Any, variables: dict[str, Any]) -> None:
        _check(model)
        self._model = model
        self._options = options
        self._streams = streams = options.streams
        self._ranks = ranks = Ranks()
        self._callbacks = variables["cbks"]
        self._others = [it for it in self._callbacks if it is not ours]
        if any(isinstance(it, type(ours)) for it in self._others):
            raise InvalidArgumentError("fit has two ExactFit callbacks; give it one")
        self._data = Data(variables["train_loader"], streams, "train", options.reseed)
        if (loader := variables.get("eval_loader")) is not None:
            self._evaluation = Data(loader, streams, "eval", options.reseed)
        self._passes = Passes(model, streams, ranks)
        self._logs: dict[str, Any] = {}
        self._position = Position()
        self._is_skipping = self._has_probed = self._has_unsaved_epoch = False

        with contextlib.ExitStack() as stack:
            ranks.decided(lambda: stack.enter_context(claimed(options.folder)))
            self._history = History(Folder(options.folder, options.keep), streams, ranks)
            self._slots = self._count_slots()
            saved, epochs = self._history.saved, ours.params["epochs"]
            if saved and (saved["epoch"], saved["sample"]) > (epochs, 0):
                raise CheckpointError(
                    f"the last checkpoint in {options.folder} is past the end of {epochs} epochs; "
                    "give more of them, or another folder"
                )
            self._stack = stack.pop_all()
        self._stock_epoch, model._run_one_epoch = model._run_one_epoch, self._run_one_epoch
        self._stack.callback(vars(model).pop, "_run_one_epoch", None)
        self._stock_call, self._callbacks._call = self._callbacks._call, self._call

    def _count_slots(self) -> int:
        wanted, size, saved = (
            self._options.global_batch_size,
            self._data.batch_size,
            self._history.saved,
        )
        if wanted is None:
            return int(saved["settings"]["the number of slots"]) if saved else self._ranks.count
        if not size or wanted % size:
            raise InvalidArgumentError(
                f"global_batch_size={wanted} must be a whole number of batches, whose size is {size}"
            )
        return wanted // size

    def _call(self, event: str, *arguments: Any) -> None:
        with self._closing_on_error():
            if event == "on_epoch_begin":
                self._begin_epoch(*arguments)
            elif event == "on_train_end":
                self._end_epoch()
                self._history.conclude(self._position.step)
                self._stack.close()
                self._tell(event, *arguments)
            elif not self._is_skipping:
                if event == "on_eval_begin":
                    arguments[0]["steps"] = self._evaluation.count_steps(1)
                self._tell(event, *arguments)

    def _tell(self, event: str, *arguments: Any) -> None:
        """Calls the callbacks, whose draws are then alike on all ranks and after a resume."""
        number = [it for it in arguments[:1] if isinstance(it, int)]
        path: list[str | int] = ["train/callbacks", event, self._position.step, *number]
        with self._streams.scope(*path, audit=False), self._data.noting_steering():
            self._stock_call(event, *arguments)

    def _run_one_epoch(self, loader: Any, callbacks: Any, mode: str, *more: Any) -> Any:
        if callbacks is not self._callbacks:
            return self._stock_epoch(loader, callbacks, mode, *more)
        if not self._is_skipping:
            with self._closing_on_error():
                self._train() if mode == "train" else self._evaluate()
            self._model._reset_metrics()
        return self._logs

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stack.close()
            raise

    def _start(self) -> None:
        """It comes after every callback's `on_train_begin`, where some reset themselves."""
        model, history = self._model, self._history
        owners = self._passes.owners() | {"optimizer": model._optimizer, "logs": self._logs}
        owners |= {"metrics": model._metrics, "scaler": getattr(model, "_scaler", None)}
        owners |= {"data": self._data.steered}
        counts: collections.Counter[str] = collections.Counter()
        for callback in (it for it in self._others if not isinstance(it, _LOGGERS)):
            counts[name := type(callback).__name__] += 1
            owners[f"{name}()" + f"#{counts[name]}" * (counts[name] > 1)] = callback
        self._state = JobState(owners)
        settings = self._data.describe() | {"the number of slots": self._slots}
        self._position = history.resume(self._state, settings)
        history.saved = None
        self._data.steer()
        if history.is_new:
            self._save()
        if self._position.has_stopped and self._ranks.own == 0:
            tell(f"early stopping has ended this training at step {self._position.step}")

    def _begin_epoch(self, epoch: int, logs: Any) -> None:
        self._end_epoch() if epoch else self._start()
        position = self._position
        self._is_skipping = epoch < position.epoch or position.has_stopped
        if self._is_skipping:
            return
        for callback in self._others:
            getattr(callback, "params", {})["steps"] = self._data.count_steps(self._slots)
        if not position.sample:
            self._tell("on_epoch_begin", epoch, logs)
            return
        # The checkpoint has what this did the first time, but not a progress bar or an open file.
        with self._state.kept():
            self._tell("on_epoch_begin", epoch, logs)
        self._data.steer()

    def _end_epoch(self) -> None:
        """Saves an epoch that has been trained, evaluated, and seen by every callback."""
        if self._has_unsaved_epoch:
            self._has_unsaved_epoch = False
            stoppers = (it for it in self._others if isinstance(it, stock.EarlyStopping))
            # Any other stop may be for a time limit, after which the job is to go on.
            is_over = self._model.stop_training and any(
                it.wait_epoch >= it.patience for it in stoppers
            )
            self._position = Position(self._position.step, self._position.epoch + 1, 0, is_over)
            self._save()

    def _save(self) -> None:
        if self._ranks.count > 1 and not self._ranks.agree(self._passes.weights()):
            self._passes.breach(
                f"the ranks have different weights at step {self._position.step}; a callback must "
                "change them alike on all ranks"
            )
        self._history.save(self._position, self._state)

    def _train(self) -> None:
        position, ranks, slots, every = (
            self._position,
            self._ranks,
            self._slots,
            self._options.save_every,
        )
        listed = self._list(position.epoch)
        left = [it for it in listed if it.position >= position.sample]
        steps = [left[it : it + slots] for it in range(0, len(left), slots)]
        own = [step[it] for step in steps for it in share(len(step), ranks.own, ranks.count)]
        # Each worker has a copy of an unknown generator, so one of them must load the batch twice.
        probes = [] if self._has_probed else left[:1] * max(2, self._data.workers + 1)
        first = -(-(len(listed) - len(left)) // slots)
        for bar in (it for it in self._others if isinstance(it, stock.ProgBarLogger)):
            bar.train_step = first
        loaded = self._data.load(position.epoch, probes + own)
        if probes:
            self._probe(list(itertools.islice(loaded, len(probes))))
        for number, step in enumerate(steps, first):
            self._tell("on_train_batch_begin", number, self._logs)
            results, norm = self._passes.train(position.step, len(step), loaded)
            losses = [loss for it in results for loss in it.losses]
            self._history.note(
                position.step, [float(self._model._optimizer.get_lr()), norm, *losses]
            )
            self._passes.update(position.step)
            self._log(number, results)
            self._tell("on_train_batch_end", number, self._logs)
            position.step += 1
            position.sample = step[-1].position + len(step[-1].indices)
            if every and position.step % every == 0:
                self._save()
        next(loaded, None)
        self._has_unsaved_epoch = True

    def _list(self, epoch: int) -> list[Batch]:
        if not (listed := self._data.batches(epoch)):
            raise InvalidArgumentError(f"epoch {epoch} has no batch to train on")
        if self._data.has_sampler:
            both = [fingerprint_of_object(it) for it in (listed, self._data.batches(epoch))]
            if len({it for theirs in self._ranks.gather(both) for it in theirs}) > 1:
                self._passes.breach(
                    "the batch sampler lists other samples the second time or on another rank; it "
                    "must list those of all ranks, and draw from the default generators or from "
                    "the epoch that its set_epoch is given"
                )
        return listed

    def _probe(self, batches: list[list[Any]]) -> None:
        self._has_probed = True
        found = self._ranks.gather([fingerprint(it) for it in batches])
        if len({it for theirs in found for it in theirs}) > 1:
            self._passes.breach(
                "one batch has other contents the second time or on another rank, so the data have "
                "a generator that seedbank does not know; give it to ExactFit as reseed="
            )
        else:
            self._passes.probe(self._position.step, batches[0])

    def _evaluate(self) -> None:
        ranks, step = self._ranks, self._position.step
        listed = self._evaluation.batches(step)
        loaded = self._evaluation.load(step, listed[ranks.own :: ranks.count])
        for number, result in enumerate(self._passes.evaluate(step, len(listed), loaded)):
            self._tell("on_eval_batch_begin", number, self._logs)
            self._log(number, [result])
            self._tell("on_eval_batch_end", number, self._logs)
        next(loaded, None)

    def _log(self, number: int, results: list[Result]) -> None:
        """Updates the metrics and the logs as `fit` does, with the slots of all ranks."""
        model, found = self._model, []
        if model._loss:
            found.append([sum(it) / len(results) for it in zip(*(it.losses for it in results))])
        for place, metric in enumerate(model._metrics):
            for result in results:
                metric.update(*result.updates[place])
            total = metric.accumulate()
            found += total if isinstance(total, list | tuple) else [total]
        self._logs.update(zip(model._metrics_name(), found))
        self._logs.update(step=number, batch_size=sum(it.samples for it in results))


def _check(model: Any) -> None:
    if not paddle.in_dynamic_mode():
        raise InvalidArgumentError("ExactFit needs Paddle's dynamic mode; leave out enable_static")
    if not isinstance(model._optimizer, paddle.optimizer.Optimizer) or not model._loss:
        raise InvalidArgumentError(
            "ExactFit needs a loss and one of paddle.optimizer's classes, given to model.prepare"
        )
    if model._accumulate != 1:
        raise InvalidArgumentError(
            "with accumulate_grad_batches, a step depends on the number of ranks; give ExactFit a "
            "global_batch_size in its place"
        )
    if model.num_iters is not None:
        raise InvalidArgumentError(
            "fit counts num_iters by the batches of one rank, and from the start of each process; "
            "give epochs in its place"
        )
