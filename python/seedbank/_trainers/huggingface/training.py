"""One call of `train`.

It wraps the trainer's methods on the instance, since subclasses often replace them without calling
`super`.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from seedbank._base import world
from seedbank._trainers.huggingface import checkpoints
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.huggingface.steps import Steps
from seedbank._trainers.job import Job, Options
from seedbank._trainers.overriding import bypassed, overridden, wrapped
from seedbank._trainers.plan import Plan, largest_batch_size
from seedbank.errors import InvalidArgumentError
from seedbank.torch._shards import fsdp_modules

_SETTINGS = ["data_seed", "bf16", "fp16", "gradient_checkpointing", "torch_compile", "optim"]
_SETTINGS += ["learning_rate", "lr_scheduler_type", "weight_decay", "max_grad_norm"]


class Training:
    def __init__(
        self,
        trainer: Any,
        options: Options,
        rounds: dict[int, int],
        checkpoint: str | None,
        trial: Any,
    ) -> None:
        """`rounds` has, by seed, how often the trainer has trained."""
        self._trainer = trainer
        self._options = options
        self._rounds = rounds
        self._checkpoint = checkpoint
        self._saved = checkpoints.read(checkpoint) if checkpoint else None
        self._trial = trial
        self._accumulation = trainer.args.gradient_accumulation_steps
        self._last_prepared: tuple[Any, Any] = None, None
        self._job: Job | None = None
        self._steps: Steps | None = None
        self._during_attempt = contextlib.ExitStack()
        self._saved_step: int | None = None

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, error = self._trainer, None
        with (
            overridden(trainer, seedbank_run=None),
            overridden(trainer.args, gradient_accumulation_steps=self._accumulation),
            wrapped(trainer.accelerator, prepare=self._prepare),
            wrapped(trainer.callback_handler, call_event=self._call_event),
            wrapped(
                trainer,
                set_initial_training_values=self._set_initial_training_values,
                get_total_train_batch_size=self._get_total_train_batch_size,
                _update_auto_batch_size=self._update_auto_batch_size,
                _save_checkpoint=self._save_checkpoint,
                _load_rng_state=self._load_rng_state,
            ),
            self._during_attempt,
        ):
            try:
                yield
            except BaseException as raised:
                error = raised
                raise
            finally:
                job, self._steps = self._job, None
                if job and (job.has_updated or job.saved):
                    self._rounds[trainer.args.seed] = job.seed.round + 1
                if job:
                    job.close(error)

    def _update_auto_batch_size(self, stock: Callable[..., Any], size: int) -> Any:
        total = self._options.global_batch_size
        return stock(size if total is None else largest_batch_size(total, size))

    def _prepare(self, stock: Callable[..., Any], *objects: Any, **keywords: Any) -> Any:
        """Notes the loader as it was before Accelerate split it among the ranks."""
        if len(objects) != 1 or not isinstance(objects[0], torch.utils.data.DataLoader):
            return stock(*objects, **keywords)
        plain = copy.copy(objects[0])
        # Accelerate swaps the sampler inside this for one of its own.
        vars(plain)["batch_sampler"] = copy.copy(plain.batch_sampler)
        self._last_prepared = stock(*objects, **keywords), plain
        return self._last_prepared[0]

    def _set_initial_training_values(
        self, stock: Callable[..., Any], args: Any, loader: Any
    ) -> Any:
        trainer, (prepared, plain) = self._trainer, self._last_prepared
        plain = plain if prepared is loader else loader
        # Made late, since a hyperparameter search sets the seed inside `train`.
        job = self._job = self._job or self._make_job()
        plan = job.lay_out(
            plain,
            self._accumulation,
            why_not_ours=self._why_not_ours(plain),
            data_seed=args.data_seed,
            is_sharded=trainer.accelerator.is_fsdp2 or bool(fsdp_modules(trainer.model)),
        )
        if not plan:
            return stock(args, loader)
        if trainer.is_deepspeed_enabled and plan.passes != self._accumulation:
            raise InvalidArgumentError(
                f"under DeepSpeed, a global batch of {self._global_batch(plan)} on {job.members} "
                f"ranks needs gradient_accumulation_steps={plan.passes}, not {self._accumulation}"
            )
        if isinstance(plain.sampler, transformers.trainer_pt_utils.LengthGroupedSampler):
            # The stock Trainer groups by one rank's part of a step.
            plain.sampler.batch_size = self._global_batch(plan)
        args.gradient_accumulation_steps = plan.passes
        return stock(args, _Length(plan, plain.dataset))

    def _get_total_train_batch_size(self, stock: Callable[..., Any], args: Any) -> Any:
        plan = self._job and self._job.plan
        return self._global_batch(plan) if plan else stock(args)

    def _call_event(
        self,
        stock: Callable[..., Any],
        event: str,
        args: Any,
        state: Any,
        control: Any,
        **more: Any,
    ) -> Any:
        """Our part comes after that of the callbacks, so that their draws are outside the scopes."""

        def call_callbacks() -> Any:
            with self._with_users_accumulation():
                return stock(event, args, state, control, **more)

        job, steps = self._job, self._steps
        if event == "on_train_begin":
            control = call_callbacks()
            self._start()
        elif not (job and steps):
            control = call_callbacks()
        elif event == "on_epoch_begin":
            control = call_callbacks()
            steps.begin_epoch(state, control)
        elif event == "on_pre_optimizer_step":
            with steps.before_update():
                control = call_callbacks()
        elif event == "on_optimizer_step":
            control = call_callbacks()
            job.leave()
        elif event == "on_step_end":
            steps.after_step(state)
            control = call_callbacks()
            job.watch.weights()
        elif event == "on_save" and self._saved_step != state.global_step:
            raise bypassed("a checkpoint was saved")
        elif event != "on_substep_end" or steps.ends_a_batch or not job.plan:
            control = call_callbacks()
        return control

    def _start(self) -> None:
        """Again after each attempt that ran out of memory."""
        trainer, args, job = self._trainer, self._trainer.args, self._job
        if not job:
            raise bypassed("training has begun")
        why = "DeepSpeed adds the gradients itself" if trainer.is_deepspeed_enabled else None
        # The stock loop does that too, and BatchNorm has running statistics only then.
        trainer.model_wrapped.train()
        job.start(
            trainer.model_wrapped, args.device, why, {it: getattr(args, it) for it in _SETTINGS}
        )
        self._during_attempt.close()
        self._steps = steps = Steps(trainer, job)
        enter = self._during_attempt.enter_context
        enter(wrapped(trainer, get_batch_samples=steps.get_batch_samples))
        enter(wrapped(trainer, training_step=steps.training_step))
        enter(wrapped(trainer.accelerator, clip_grad_norm_=steps.clip_grad_norm_))

    def _save_checkpoint(self, stock: Callable[..., Any], model: Any, trial: Any) -> Any:
        """`on_save` would come too late: the checkpoint already counts as whole."""
        trainer, args, step = self._trainer, self._trainer.args, self._trainer.state.global_step
        if self._job and not args.save_only_model:
            # A save on a signal is not announced, and may be on some ranks only.
            is_announced = trainer.control.should_save
            saved = self._job.save(step, all_ranks_save=is_announced)
            saved = world.broadcast(saved) if args.save_on_each_node and is_announced else saved
            if args.should_save:
                checkpoints.begin(Path(trainer._get_output_dir(trial), f"checkpoint-{step}"), saved)
        self._saved_step = step
        with self._with_users_accumulation():
            return stock(model, trial)

    def _load_rng_state(self, stock: Callable[..., Any], checkpoint: Any) -> None:
        """A rank may have died while it wrote its file, which our draws do not depend on."""
        torn = pickle.UnpicklingError, EOFError, OSError, RuntimeError
        with contextlib.suppress(*torn if self._saved else ()):
            stock(checkpoint)

    @contextlib.contextmanager
    def _with_users_accumulation(self) -> Iterator[None]:
        if not (self._job and self._job.plan):
            yield
            return
        args = self._trainer.args
        with overridden(args, gradient_accumulation_steps=self._accumulation):
            yield
            if args.gradient_accumulation_steps != self._accumulation:
                raise InvalidArgumentError(
                    f"a callback changed gradient_accumulation_steps from {self._accumulation} to "
                    f"{args.gradient_accumulation_steps}, and a step's slots cannot change during "
                    "training; call train again for each size"
                )

    def _make_job(self) -> Job:
        trainer, args = self._trainer, self._trainer.args
        job = Job(
            self._options,
            str(trainer._get_output_dir(self._trial)),
            (args.process_index, args.world_size),
            seed=args.seed,
            round=self._rounds.get(args.seed, 0),
            is_fresh=not self._checkpoint,
            saved=self._saved,
        )
        trainer.seedbank_run = job.service.run
        if self._checkpoint and self._saved is None:
            job.say_checkpoint_is_stock()
        return job

    def _global_batch(self, plan: Plan) -> int:
        return int(plan.layout.slots * self._trainer._train_batch_size)

    def _why_not_ours(self, loader: Any) -> str | None:
        trainer = self._trainer
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            return "tensor, context or sequence parallelism gives several ranks the same batch"
        if trainer.accelerator.split_batches:
            return "split_batches divides each batch among however many ranks there are"
        if trainer.args.device.type == "xla":
            return "XLA has its own loader and its own sum"
        if getattr(loader, "batch_size", None) not in (None, trainer._train_batch_size):
            return f"{type(trainer).__name__} makes batches of a size of its own"
        return None


class _Length:
    """All that the stock Trainer needs of our loader to plan its steps."""

    def __init__(self, plan: Plan, dataset: Any) -> None:
        self.dataset = dataset
        self._plan = plan

    def __len__(self) -> int:
        return self._plan.count(self._plan.layout.passes)
