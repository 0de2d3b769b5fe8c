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

from seedbank._trainers.huggingface import checkpoints, epochs, rollouts, saving
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.huggingface.settings import settings_of
from seedbank._trainers.huggingface.steps import Steps
from seedbank._trainers.job import Job
from seedbank._trainers.optimizers import keeping_dtypes
from seedbank._trainers.options import Options, Trained
from seedbank._trainers.overriding import bypassed, overridden, wrapped
from seedbank._trainers.plan import Plan, largest_batch_size
from seedbank._trainers.resume import Resume
from seedbank.errors import InvalidArgumentError
from seedbank.torch._shards import fsdp_modules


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
        self._exactness = options.exactness()
        self._resume = None
        if checkpoint:
            self._resume = Resume(
                checkpoints.read(checkpoint), self._exactness, trainer.args.process_index
            )
        self._trial = trial
        self._accumulation = trainer.args.gradient_accumulation_steps
        self._last_prepared: tuple[Any, Any] = None, None
        self._job: Job | None = None
        self._steps: Steps | None = None
        self._during_attempt = contextlib.ExitStack()
        self._saved_step: int | None = None
        self._has_begun_epoch = False
        self._signal_saves = saving.SignalSaves(trainer)
        self._why_not_generated: str | None = None
        self._until_end = contextlib.ExitStack()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            overridden(trainer, seedbank_run=None),
            overridden(trainer.args, gradient_accumulation_steps=self._accumulation),
            wrapped(trainer.accelerator, prepare=self._prepare),
            wrapped(trainer.callback_handler, call_event=self._call_event),
            wrapped(
                trainer,
                set_initial_training_values=self._set_initial_training_values,
                get_total_train_batch_size=self._get_total_train_batch_size,
                _init_training_state=self._init_training_state,
                _run_epoch=self._run_epoch,
                _update_auto_batch_size=self._update_auto_batch_size,
                _save_checkpoint=self._save_checkpoint,
                _load_rng_state=self._load_rng_state,
                _load_optimizer_and_scheduler=self._load_optimizer_and_scheduler,
                _evaluate=self._evaluate,
                _load_callback_state=self._load_callback_state,
                _issue_warnings_after_load=self._issue_warnings_after_load,
                get_train_dataloader=self._get_train_dataloader,
            ),
            self._signal_saves.deferred(),
            self._during_attempt,
            self._until_end,
        ):
            try:
                yield
            finally:
                job, self._steps = self._job, None
                if job and (job.has_updated or job.saved):
                    self._rounds[trainer.args.seed] = job.seed.round + 1

    @property
    def _output(self) -> Path:
        return Path(self._trainer._get_output_dir(self._trial))

    def _get_train_dataloader(self, stock: Callable[[], Any]) -> Any:
        trainer = self._trainer
        if not rollouts.generates(trainer):
            return stock()
        size = trainer._train_batch_size
        global_batch = self._the_job().count_slots(size, self._accumulation) * size
        self._why_not_generated = rollouts.why_not_by_slots(trainer, global_batch)
        if self._why_not_generated or self._why_not_ours(None):
            return stock()
        with rollouts.loading(trainer, global_batch):
            return stock()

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
        job = self._the_job()
        plan = job.lay_out(
            plain,
            self._accumulation,
            why_not_ours=self._why_not_generated or self._why_not_ours(plain),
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
        return epochs.forecast(plan, args, stock(args, _Length(plan, plain.dataset)))

    def _init_training_state(
        self, stock: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        skipped, job = stock(*arguments, **keywords), self._job
        if not (job and job.plan):
            return skipped
        job.position = at = epochs.first_position(
            job, self._trainer.args, self._trainer.state.global_step
        )
        is_sized = job.plan.reader.count_slots() is not None
        return (at.epoch, at.step_in_epoch * job.plan.passes) if is_sized else skipped

    def _run_epoch(self, stock: Callable[..., Any], **keywords: Any) -> Any:
        return epochs.run_epoch(self._the_job(), stock, **keywords)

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
        self._has_begun_epoch |= event == "on_epoch_begin"
        if job and event in ("on_epoch_begin", "on_epoch_end"):
            job.is_epoch_open = event == "on_epoch_begin"
        if event == "on_train_begin":
            if job:
                job.note_loaded(self._trainer.model_wrapped, [self._trainer.optimizer])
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
            self._signal_saves.after_step(control)
            if job.dry_run:
                control.should_save = job.dry_run.saves_after(state.global_step, state.max_steps)
                job.dry_run.stop_if_over(state.global_step)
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
        with self._with_users_accumulation():
            settings = settings_of(trainer)
        step = trainer.state.global_step
        job.start(
            Trained(
                model=trainer.model_wrapped,
                optimizers=[trainer.optimizer],
                device=args.device,
                step=step,
                settings=settings,
                logs_from=1,
                why_not_summed=why,
            )
        )
        job.on_branch = self._disown_checkpoints
        self._disown_checkpoints()
        self._during_attempt.close()
        self._steps = steps = Steps(
            trainer, job, generates=bool(job.plan) and rollouts.generates(trainer)
        )
        enter = self._during_attempt.enter_context
        enter(wrapped(trainer, get_batch_samples=steps.get_batch_samples))
        enter(wrapped(trainer, training_step=steps.training_step))
        enter(wrapped(trainer.accelerator, clip_grad_norm_=steps.clip_grad_norm_))

    def _disown_checkpoints(self) -> None:
        """Those of other histories, so that `resume_from_checkpoint=True` finds this job's."""
        job, step = self._the_job(), self._trainer.state.global_step
        kept = {job.history, job.saved.history} if job.saved else set()

        def is_own(saved_step: int, history: str | None) -> bool:
            is_resumed = (
                self._checkpoint
                and Path(self._checkpoint).resolve()
                == (self._output / f"checkpoint-{saved_step}").resolve()
            )
            return (
                bool(is_resumed)
                or history == job.history
                or (history in kept and saved_step <= step)
            )

        if self._trainer.args.should_save:
            checkpoints.keep_only(self._output, is_own)

    def _save_checkpoint(self, stock: Callable[..., Any], model: Any, trial: Any) -> Any:
        """`on_save` would come too late: the checkpoint already counts as whole."""
        trainer, job = self._trainer, self._job
        step = self._saved_step = trainer.state.global_step
        if job and job.dry_run:
            if not job.dry_run.saves_after(step, trainer.state.max_steps):
                return None
            if job.member == 0:
                job.dry_run.report(checkpoint=str(self._output / f"checkpoint-{step}"))
        with self._with_users_accumulation():
            if not job:
                return stock(model, trial)
            return saving.save(trainer, job, self._output, lambda: stock(model, trial))

    def _load_optimizer_and_scheduler(self, stock: Callable[[Any], None], checkpoint: Any) -> None:
        trainer, saved = self._trainer, self._resume.saved if self._resume else None
        with keeping_dtypes([trainer.optimizer], trainer.model, saved):
            stock(checkpoint)

    def _evaluate(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """`eval_on_start` is not for a resume, where it would use up early stopping's patience."""
        is_on_resume = self._resume and not self._resume.is_branch and not self._has_begun_epoch
        return None if is_on_resume else stock(*arguments, **keywords)

    def _load_callback_state(self, stock: Callable[[], None]) -> None:
        saving.restore_callbacks(self._trainer)
        stock()

    def _issue_warnings_after_load(self, stock: Callable[[Any], None], result: Any) -> None:
        """A checkpoint with no fingerprints can still show that its weights had other names."""
        saved = self._resume and self._resume.saved
        if self._resume and saved and not saved.proof and result.unexpected_keys and not self._job:
            self._resume.depart(
                f"the checkpoint has {len(result.unexpected_keys)} weights under names that the model "
                f"lacks, such as {result.unexpected_keys[0]}, so they are not loaded; load it with "
                "from_pretrained, and save it into the same folder with save_original_format=False"
            )
        stock(result)

    def _load_rng_state(self, stock: Callable[..., Any], checkpoint: Any) -> None:
        """A rank may have died while it wrote its file, which our draws do not depend on."""
        torn = pickle.UnpicklingError, EOFError, OSError, RuntimeError
        with contextlib.suppress(*torn if self._resume and self._resume.saved else ()):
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

    def _the_job(self) -> Job:
        """Made late, since a hyperparameter search sets the seed inside `train`."""
        trainer, args = self._trainer, self._trainer.args
        if not self._job:
            self._job = Job(
                self._options,
                self._exactness,
                str(trainer._get_output_dir(self._trial)),
                (args.process_index, args.world_size),
                seed=args.seed,
                round=self._rounds.get(args.seed, 0),
                resume=self._resume,
                is_fresh=not self._resume,
            )
            self._until_end.enter_context(self._job.ending(lambda: trainer.state.global_step))
            trainer.seedbank_run = self._job.service.run
        return self._job

    def _global_batch(self, plan: Plan) -> int:
        return int(plan.layout.slots * self._trainer._train_batch_size)

    def _why_not_ours(self, loader: Any) -> str | None:
        trainer = self._trainer
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            return "tensor, context or sequence parallelism gives several ranks the same batch"
        if (gpus := trainer.args.n_gpu) > 1:
            return (
                f"nn.DataParallel makes a batch {gpus} times as large and splits it among the GPUs; "
                f"start the script with `torchrun --nproc-per-node {gpus}`, or choose one GPU with "
                "CUDA_VISIBLE_DEVICES"
            )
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
