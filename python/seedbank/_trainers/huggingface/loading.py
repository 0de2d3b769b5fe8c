"""Taking over the training loader, and making the stock loop plan for our steps."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers.feed import Offer
from seedbank._trainers.huggingface import epochs, reference, rollouts
from seedbank._trainers.huggingface.arguments import Arguments
from seedbank._trainers.huggingface.epochs import Epochs
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.job import Job
from seedbank._trainers.options import Options
from seedbank._trainers.overriding import overridden, wrapped
from seedbank._trainers.plan import Plan, largest_batch_size
from seedbank._trainers.resume import Resume
from seedbank.errors import InvalidArgumentError
from seedbank.torch._shards import fsdp_modules


class Loading:
    """Wraps the trainer's methods that make its loader and count its steps."""

    def __init__(
        self,
        trainer: Any,
        options: Options,
        job: Callable[[], Job],
        arguments: Arguments,
        epochs: Epochs,
        resume: Resume | None,
    ) -> None:
        self._plain: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._trainer, self._options, self._job = trainer, options, job
        self._arguments, self._epochs, self._resume = arguments, epochs, resume
        self._plan: Plan | None = None
        self._why_not_generated: str | None = None

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer = self._trainer
        # An earlier evaluation may have left loaders whose plain forms we have not seen.
        vars(trainer).pop("_eval_dataloaders", None)
        with (
            wrapped(trainer.accelerator, prepare=self._prepare),
            wrapped(
                trainer,
                get_train_dataloader=self._get_train_dataloader,
                _update_auto_batch_size=self._update_auto_batch_size,
                set_initial_training_values=self._set_initial_training_values,
                get_total_train_batch_size=self._get_total_train_batch_size,
                _init_training_state=self._init_training_state,
                _run_epoch=lambda stock, **more: epochs.run_epoch(self._plan, stock, **more),
            ),
        ):
            try:
                yield
            finally:
                self._plan = None

    def plain_form(self, loader: Any) -> Any:
        """Returns a loader as it was before Accelerate split it among the ranks."""
        return next((plain for it, plain in self._plain.items() if it is loader), loader)

    def _get_train_dataloader(self, make: Callable[..., Any], *more: Any, **keywords: Any) -> Any:
        trainer, stock = self._trainer, functools.partial(make, *more, **keywords)
        if not rollouts.generates(trainer):
            return stock()
        global_batch = self._count_slots() * trainer._train_batch_size
        self._why_not_generated = rollouts.why_not_by_slots(trainer, global_batch)
        if self._why_not_generated or self._why_not_ours(None):
            return stock()
        with rollouts.loading(trainer, global_batch):
            return stock()

    def _update_auto_batch_size(self, stock: Callable[..., Any], size: int) -> Any:
        total = self._options.global_batch_size
        return stock(size if total is None else largest_batch_size(total, size))

    def _prepare(self, stock: Callable[..., Any], *objects: Any, **keywords: Any) -> Any:
        if len(objects) != 1 or not isinstance(objects[0], torch.utils.data.DataLoader):
            return stock(*objects, **keywords)
        plain = copy.copy(objects[0])
        # Accelerate swaps the sampler inside this for one of its own.
        vars(plain)["batch_sampler"] = copy.copy(plain.batch_sampler)
        prepared = stock(*objects, **keywords)
        self._plain.setdefault(prepared, plain)
        return prepared

    def _set_initial_training_values(
        self, stock: Callable[..., Any], args: Any, loader: Any
    ) -> Any:
        trainer, job, accumulation = self._trainer, self._job(), self._arguments.accumulation
        plain = self.plain_form(loader)
        self._plan = plan = job.lay_out(
            Offer(
                loader=plain,
                accumulation=accumulation,
                as_one_rank=self._as_one_rank,
                why_not_ours=self._why_not_generated or self._why_not_ours(plain),
                data_seed=args.data_seed,
                is_sharded=trainer.accelerator.is_fsdp2 or bool(fsdp_modules(trainer.model)),
            )
        )
        if plan and trainer.is_deepspeed_enabled and plan.passes != accumulation:
            raise InvalidArgumentError(
                f"under DeepSpeed, a global batch of {self._global_batch(plan)} on {job.members} "
                f"ranks needs gradient_accumulation_steps={plan.passes}, not {accumulation}"
            )
        self._arguments.follow(plan)
        if not plan:
            return stock(args, loader)
        if isinstance(plain.sampler, transformers.trainer_pt_utils.LengthGroupedSampler):
            # The stock Trainer groups by one rank's part of a step.
            plain.sampler.batch_size = self._global_batch(plan)
        return epochs.forecast(plan, args, stock(args, _Length(plan, plain.dataset)))

    def _as_one_rank(self) -> Any:
        trainer, one = self._trainer, {"num_processes": 1, "process_index": 0}
        with (
            overridden(trainer.accelerator.state, **one),
            overridden(trainer.args.distributed_state, **one),
        ):
            return self.plain_form(trainer.get_train_dataloader())

    def _init_training_state(
        self, stock: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        skipped, plan = stock(*arguments, **keywords), self._plan
        if not plan:
            return skipped
        at = self._epochs.take_up(plan, self._resume, self._trainer.state.global_step)
        is_sized = plan.reader.count_slots() is not None
        return (at.epoch, at.step_in_epoch * plan.passes) if is_sized else skipped

    def _get_total_train_batch_size(self, stock: Callable[..., Any], args: Any) -> Any:
        return self._global_batch(self._plan) if self._plan else stock(args)

    def _count_slots(self) -> int:
        size = self._trainer._train_batch_size
        return self._job().count_slots(size, self._arguments.accumulation)

    def _global_batch(self, plan: Plan) -> int:
        return int(plan.layout.slots * self._trainer._train_batch_size)

    def _why_not_ours(self, loader: Any) -> str | None:
        trainer = self._trainer
        if rollouts.spreads_batches(trainer) and self._count_slots() > 1:
            return (
                f"{type(trainer).__name__} spreads one batch over all of a rank's passes; use TRL's "
                "DistillationTrainer or GKDTrainer"
            )
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            return (
                "tensor, context or sequence parallelism gives several ranks the same batch; shard "
                "the model with FSDP2 alone"
            )
        if (gpus := trainer.args.n_gpu) > 1:
            return (
                f"nn.DataParallel makes a batch {gpus} times as large and splits it among the GPUs; "
                f"start the script with `torchrun --nproc-per-node {gpus}`, or choose one GPU with "
                "CUDA_VISIBLE_DEVICES"
            )
        if trainer.accelerator.split_batches:
            return (
                "split_batches divides each batch among however many ranks there are; leave it "
                "out, and give the size of the whole batch as global_batch_size"
            )
        if trainer.args.device.type == "xla":
            return "XLA has its own loader and its own sum; train on GPUs or CPUs"
        if getattr(loader, "batch_size", None) not in (None, trainer._train_batch_size):
            return (
                f"{type(trainer).__name__} makes batches of a size of its own; set "
                f"per_device_train_batch_size to {loader.batch_size}"
            )
        return reference.why_not_precomputed(trainer)


class _Length:
    """All that the stock Trainer needs of our loader to plan its steps."""

    def __init__(self, plan: Plan, dataset: Any) -> None:
        self.dataset = dataset
        self._plan = plan

    def __len__(self) -> int:
        return self._plan.count(self._plan.layout.passes)
