"""Evaluating during training as one rank would, on any number of ranks.

The ranks share the work of each round and exchange the results. The stock loop then gets every
batch's result in turn, and gathers nothing.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers import evaluation
from seedbank._trainers.evaluation import EvaluationLoader, Round
from seedbank._trainers.huggingface import rollouts
from seedbank._trainers.huggingface.library import accelerate, transformers
from seedbank._trainers.huggingface.spare import without_spare_ranks
from seedbank._trainers.job import Job
from seedbank._trainers.overriding import overridden, wrapped
from seedbank.torch._watch import explanations


def steered(trainer: Any) -> str:
    """Says what the results of an evaluation decide."""
    args, callbacks = trainer.args, trainer.callback_handler.callbacks
    if args.eval_strategy == "no":
        return explanations.NOTHING
    if {"ReduceLROnPlateau", "GreedyLR"} & {
        it.__name__ for it in type(trainer.lr_scheduler).__mro__
    }:
        return explanations.THE_SCHEDULE
    stops_early = any(isinstance(it, transformers.EarlyStoppingCallback) for it in callbacks)
    chooses = args.load_best_model_at_end or args.save_strategy == "best" or stops_early
    return explanations.THE_BEST_MODEL if chooses else explanations.NOTHING


class Evaluations:
    """Runs the evaluations of one `train`, and tells the job if one depends on the ranks."""

    def __init__(
        self, trainer: Any, job: Job, plain_form: Callable[[Any], Any], why_not: str | None
    ) -> None:
        """`plain_form` gives a loader as it was before Accelerate split it among the ranks."""
        self._trainer, self._job, self._plain_form = trainer, job, plain_form
        self._why_not = why_not
        self._had_best = trainer.state.best_metric is not None
        self._loaders: weakref.WeakKeyDictionary[Any, EvaluationLoader] = (
            weakref.WeakKeyDictionary()
        )
        self._loops: list[_Loop] = []
        self._reasons: list[str] = []

    @property
    def is_as_one_rank(self) -> bool:
        return bool(self._job.sum) and not self._why_not

    def evaluate(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Wraps the stock class's own loop, since a subclass's may use the loader in any way."""
        if not self._job.sum:
            return stock(*arguments, **keywords)
        self._loops, self._reasons = [], []
        loop = transformers.Trainer.evaluation_loop
        transformers.Trainer.evaluation_loop = lambda *given, **more: self._run(
            loop, *given, **more
        )
        try:
            metrics = stock(*arguments, **keywords)
        finally:
            transformers.Trainer.evaluation_loop = loop
        what = steered(self._trainer)
        if what != explanations.NOTHING and (reason := self._why_dependent()):
            self._job.note_rank_dependence(
                f"evaluation decides {what}, and its result depends on the ranks because {reason}",
                begins_now=not self._had_best,
            )
        return metrics

    def _run(
        self, stock: Callable[..., Any], trainer: Any, dataloader: Any, *more: Any, **keywords: Any
    ) -> Any:
        plain = self._plain_form(dataloader)
        if reason := self._why_not or evaluation.why_not_dealt(plain):
            self._reasons.append(reason)
        if reason or trainer is not self._trainer:
            return stock(trainer, dataloader, *more, **keywords)
        assert self._job.sum
        if dataloader not in self._loaders:
            self._loaders[dataloader] = EvaluationLoader(
                plain, (self._job.member, self._job.members)
            )
        loader, seed, step = (
            self._loaders[dataloader],
            self._job.seed.value,
            trainer.state.global_step,
        )
        if evaluation.is_stream(plain):
            rounds = loader.stream(seed, step, self._job.sum.ranks, _size_of)
        else:
            rounds = loader.load(seed, step, loader.plan(seed, step))
        self._loops.append(loop := _Loop(trainer, self._job, plain, dataloader, rounds))
        with loop.hooked():
            output = stock(trainer, loop, *more, **keywords)
        loop.metrics = {*output.metrics}
        return output

    def _why_dependent(self) -> str | None:
        name = self._trainer.args.metric_for_best_model or "loss"
        name = name if name.startswith("eval_") else f"eval_{name}"
        if loops := [it for it in self._loops if name in it.metrics]:
            call = next(filter(None, (it.call for it in loops)), None)
            return call and f"it comes from {call}, a call to all ranks"
        if not self._loops or self._reasons:
            return [*self._reasons, f"{type(self._trainer).__name__} has a loop of its own"][0]
        if any(it.has_gathered for it in self._loops):
            return (
                f"{name} is gathered from whichever batches run side by side, as eval_loss is not"
            )
        return None


class _Loop:
    """Stands for the loader in the stock loop, and for the trainer's `prediction_step`."""

    def __init__(
        self, trainer: Any, job: Job, plain: Any, prepared: Any, rounds: Iterator[Round]
    ) -> None:
        self.dataset = plain.dataset
        self.metrics: set[str] = set()
        """It names those that the stock loop has returned."""
        self.has_gathered = False
        self.call: str | None = None
        """A loss has come from this call to all ranks."""
        self._trainer, self._job = trainer, job
        self._plain, self._prepared, self._rounds = plain, prepared, rounds
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._round: Round | None = None
        self._results: collections.deque[Any] = collections.deque()
        self._is_predicting = False

    def __len__(self) -> int:
        return len(self._plain)

    def __iter__(self) -> Iterator[Any]:
        trainer = self._trainer
        for round in self._rounds:
            batch = accelerate.utils.send_to_device(round.batch, trainer.args.device)
            self._round = round._replace(batch=batch)
            # Of the other ranks' inputs the stock loop needs only the size, unless it is to keep them.
            inputs = [torch.empty(round.size, 0)] * round.working
            if "inputs" in trainer.args.include_for_metrics:
                inputs = self._from_all(batch)
            for number, it in enumerate(inputs):
                self._prepared.end_of_dataloader = round.is_last and number == round.working - 1
                yield it

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, prepared = self._trainer, self._prepared
        with (
            contextlib.ExitStack() as stack,
            overridden(trainer, gather_function=self._trimmed, preprocess_logits_for_metrics=None),
            overridden(trainer.args, average_tokens_across_devices=False),
            wrapped(trainer, prediction_step=self._next_result),
            wrapped(trainer.accelerator, pad_across_processes=self._pad, gather=self._gather),
        ):
            stack.callback(setattr, trainer.callback_handler, "eval_dataloader", prepared)
            if isinstance(prepared, accelerate.data_loader.DataLoaderStateMixin):
                # That is how the stock loop finds its last batch.
                prepared.begin()
                prepared.remainder = 0
                stack.callback(prepared.end)
            yield

    def _next_result(
        self, stock: Callable[..., Any], model: Any, _: Any, *more: Any, **keywords: Any
    ) -> Any:
        round = self._round
        assert round
        if not self._results:
            trainer, job = self._trainer, self._job
            working = [it < round.working for it in range(job.members)]
            with (
                job.evaluating(
                    trainer.state.global_step,
                    round.number_for(job.member),
                    is_spare=not working[job.member],
                ) as call_behind,
                without_spare_ranks(trainer.accelerator, working),
                overridden(self, _is_predicting=True),
                rollouts.evaluating(trainer) as is_by_slots,
            ):
                loss, logits, labels = stock(model, round.batch, *more, **keywords)
                self.call = self.call or (None if is_by_slots else call_behind(loss))
                if logits is not None and self._preprocess:
                    logits = self._preprocess(logits, labels)
            self._results += self._from_all((loss, logits, labels))
        return self._results.popleft()

    def _from_all(self, value: Any) -> list[Any]:
        assert self._round and self._job.sum
        job, count = self._job, self._round.working
        if job.members == 1:
            return [value]
        return self._job.sum.ranks.gather(value if job.member < count else None)[:count]

    def _trimmed(self, value: Any) -> Any:
        """The stock loop repeats a loss for a full batch, and relies on this to shorten the last."""
        round = self._round
        assert round
        is_short = round.is_last and round.size < self._trainer.args.eval_batch_size
        end = round.size if is_short and not evaluation.is_stream(self._plain) else None
        return accelerate.utils.recursively_apply(lambda it: torch.atleast_1d(it)[:end], value)

    def _pad(self, stock: Callable[..., Any], tensor: Any, *more: Any, **keywords: Any) -> Any:
        return stock(tensor, *more, **keywords) if self._is_predicting else tensor

    def _gather(self, stock: Callable[..., Any], tensor: Any) -> Any:
        self.has_gathered = True
        return stock(tensor)


def _size_of(batch: Any) -> int:
    return int(transformers.trainer_pt_utils.find_batch_size(batch) or 1)
