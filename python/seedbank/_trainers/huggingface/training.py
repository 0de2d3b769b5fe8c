"""One call of `train`.

It wraps the trainer's methods on the instance, since subclasses often replace them without calling
`super`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._base.verdict import listed
from seedbank._trainers import records
from seedbank._trainers.dry_run import EPOCH_END, EVALUATION, DryRun
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.huggingface import format, rollouts, saving
from seedbank._trainers.huggingface.arguments import Arguments
from seedbank._trainers.huggingface.epochs import Epochs
from seedbank._trainers.huggingface.evaluation import Evaluations
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.huggingface.loading import Loading
from seedbank._trainers.huggingface.restoring import Restoring
from seedbank._trainers.huggingface.roots import roots_of
from seedbank._trainers.huggingface.settings import settings_of
from seedbank._trainers.huggingface.signals import Signals
from seedbank._trainers.huggingface.steps import Steps
from seedbank._trainers.job import Job
from seedbank._trainers.options import Options, Trained
from seedbank._trainers.overriding import bypassed, wrapped
from seedbank._trainers.state.job_state import JobState
from seedbank.errors import UnavailableError


@contextlib.contextmanager
def training(
    trainer: Any, options: Options, rounds: dict[int, int], asked: Any, trial: Any
) -> Iterator[str | None]:
    """Goes around the stock `train`, and gives it the checkpoint that the user has `asked` for.

    `rounds` has, by seed, how often the trainer has trained.
    """
    args, checkpoints, exactness = trainer.args, Checkpoints(format.Folders()), options.exactness()
    output = Path(trainer._get_output_dir(trial))
    with contextlib.ExitStack() as stack:
        try:
            world.decided(lambda: stack.enter_context(checkpoints.holding([output], claims=True)))
            if args.should_save and args.process_index:
                stack.enter_context(checkpoints.holding([output], claims=False))
        except UnavailableError:
            # A job that neither saves nor resumes can cost the other job nothing.
            if args.save_strategy != "no" or args.enable_jit_checkpoint or asked:
                raise
        restoring = Restoring(trainer, exactness, checkpoints, asked)
        stack.enter_context(restoring.hooked())
        stack.enter_context(
            Training(trainer, options, exactness, rounds, output, checkpoints, restoring).hooked()
        )
        yield restoring.checkpoint


class Training:
    """Makes the `Job`, and tells it what the stock loop does."""

    def __init__(
        self,
        trainer: Any,
        options: Options,
        exactness: Exactness,
        rounds: dict[int, int],
        output: Path,
        checkpoints: Checkpoints,
        restoring: Restoring,
    ) -> None:
        self._trainer, self._options, self._exactness, self._rounds = (
            trainer,
            options,
            exactness,
            rounds,
        )
        self._output, self._checkpoints = output, checkpoints
        self._checkpoint, self._resume = restoring.checkpoint or "", restoring.resume
        self._unreached = {EPOCH_END, *[EVALUATION] * (trainer.args.eval_strategy != "no")}
        self._dry_run = DryRun.current()
        self._arguments = Arguments(trainer.args, self._resume)
        self._epochs = Epochs()
        self._loading = Loading(
            trainer, options, self._the_job, self._arguments, self._epochs, self._resume
        )
        self._signals = Signals(trainer)
        self._state = JobState(lambda: roots_of(trainer, self._the_job().steered_data()))
        self._job: Job | None = None
        self._steps: Steps | None = None
        self._evaluations: Evaluations | None = None
        self._saved_step: int | None = None
        self._has_begun_epoch = False
        self._during_attempt = contextlib.ExitStack()
        self._until_end = contextlib.ExitStack()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            self._arguments.held(),
            self._loading.hooked(),
            wrapped(trainer.callback_handler, call_event=self._call_event),
            wrapped(
                trainer,
                _save_checkpoint=self._save_checkpoint,
                _evaluate=self._evaluate,
            ),
            saving.removing_through(self._checkpoints, transformers.trainer),
            self._signals.deferred(),
            self._during_attempt,
            self._until_end,
        ):
            try:
                yield
            finally:
                job, self._steps, self._evaluations = self._job, None, None
                trainer.seedbank_run = None
                if job and (job.has_updated or (self._resume and self._resume.saved)):
                    self._rounds[trainer.args.seed] = job.seed.round + 1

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
            with self._arguments.as_given():
                return stock(event, args, state, control, **more)

        job, steps = self._job, self._steps
        if event == "on_train_begin":
            if job and not steps:
                self._state.note_before_hooks()
                job.note_loaded(self._trainer.model_wrapped, [self._trainer.optimizer])
            control = call_callbacks()
            self._start()
        elif not (job and steps):
            control = call_callbacks()
        elif event == "on_epoch_begin":
            control = self._begin_epoch(job, steps, call_callbacks)
        elif event == "on_epoch_end":
            self._end_epoch(job)
            control = call_callbacks()
            self._signals.after_epoch(control)
        elif event == "on_pre_optimizer_step":
            with steps.before_update():
                control = call_callbacks()
        elif event == "on_optimizer_step":
            control = call_callbacks()
            job.leave()
        elif event == "on_step_end":
            steps.after_step(state)
            control = call_callbacks()
            self._end_step(job, state, control)
        elif event == "on_save":
            if self._saved_step != state.global_step:
                raise bypassed("a checkpoint was saved")
            control = call_callbacks()
            self._check_still_whole(state.global_step)
        elif event != "on_substep_end" or steps.ends_a_batch or not job.plan:
            control = call_callbacks()
        return control

    def _begin_epoch(self, job: Job, steps: Steps, call_callbacks: Callable[[], Any]) -> Any:
        state, is_first = self._trainer.state, not self._has_begun_epoch
        position, self._has_begun_epoch = self._epochs.begin(state.global_step), True
        with (
            job.repeating_hooks()
            if is_first and position.step_in_epoch
            else contextlib.nullcontext()
        ):
            control = call_callbacks()
        has_stopped = (
            self._resume and not job.has_updated and saving.has_stopped_early(self._trainer)
        )
        is_over = bool(job.plan) and (has_stopped or state.global_step >= state.max_steps)
        control.should_training_stop |= bool(is_over)
        steps.begin_epoch(position, is_over=bool(is_over))
        return control

    def _end_epoch(self, job: Job) -> None:
        trainer = self._trainer
        self._epochs.end()
        self._unreached.discard(EPOCH_END)
        may_save = job.plan and trainer.args.save_strategy in ("epoch", "best")
        if (
            job.plan
            and may_save
            and not self._epochs.is_whole_at(job.plan, trainer.state.global_step)
        ):
            job.pin_state()

    def _end_step(self, job: Job, state: Any, control: Any) -> None:
        job.end_step()
        self._signals.after_step(job, state.global_step, control)
        if self._dry_run:
            control.should_save = self._dry_run.saves_after(state.global_step, state.max_steps)
            self._dry_run.stop_if_over(
                state.global_step, self._unreached, is_rank_zero=job.member == 0
            )

    def _start(self) -> None:
        """Starts the job, and does so again after each attempt that has run out of memory."""
        trainer, args, job = self._trainer, self._trainer.args, self._job
        if not job:
            raise bypassed("training has begun")
        why = "DeepSpeed adds the gradients itself; use DDP or FSDP2"
        # The stock loop does that too, and BatchNorm has running statistics only then.
        trainer.model_wrapped.train()
        with self._arguments.as_given():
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
                why_not_summed=why if trainer.is_deepspeed_enabled else None,
                saved_tensors=lambda: format.read_tensors(self._checkpoint),
            )
        )
        self._evaluations = Evaluations(
            trainer, job, self._loading.plain_form, self._why_evaluates_as_stock()
        )
        self._during_attempt.close()
        self._steps = steps = Steps(
            trainer, job, generates=bool(job.plan) and rollouts.generates(trainer)
        )
        enter = self._during_attempt.enter_context
        enter(wrapped(trainer, get_batch_samples=steps.get_batch_samples))
        enter(wrapped(trainer, training_step=steps.training_step))
        enter(wrapped(trainer.accelerator, clip_grad_norm_=steps.clip_grad_norm_))

    def _why_evaluates_as_stock(self) -> str | None:
        """A best metric that the stock loop has found on several ranks compares only with its like."""
        saved = self._resume.saved if self._resume and not self._resume.is_branch else None
        if not saved or saved.loop.get("evaluates_as_one_rank") or len(saved.generators or ()) < 2:
            return None
        has_best = self._trainer.state.best_metric is not None
        return "the checkpoint's best metric was found by the stock loop" if has_best else None

    def _save_checkpoint(self, stock: Callable[..., Any], model: Any, trial: Any) -> Any:
        """`on_save` would come too late: the checkpoint already counts as whole."""
        trainer, job = self._trainer, self._job
        step = self._saved_step = trainer.state.global_step
        if job and self._dry_run:
            if not self._dry_run.saves_after(step, trainer.state.max_steps):
                return None
            if job.member == 0:
                self._dry_run.report(checkpoint=str(self._output / f"checkpoint-{step}"))
        loop = self._epochs.state_dict() | self._arguments.state_dict()
        loop["evaluates_as_one_rank"] = bool(self._evaluations and self._evaluations.is_as_one_rank)
        with self._arguments.as_given():
            if not job:
                return stock(model, trial)
            return saving.save(
                trainer, job, self._checkpoints, self._output, loop, lambda: stock(model, trial)
            )

    def _check_still_whole(self, step: int) -> None:
        """It only warns, since such a job may be content with the model in its checkpoints."""
        if self._trainer.args.process_index == 0 and (
            changed := format.changed_since_save(self._output / f"checkpoint-{step}")
        ):
            self._exactness.accept(
                f"a callback's on_save removes or changes {listed(changed)} in a new checkpoint, "
                "which so cannot be resumed; have it work on a copy",
                is_rank_zero=True,
            )

    def _evaluate(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """`eval_on_start` is not for a resume, where it would use up early stopping's patience."""
        is_on_resume = self._resume and not self._resume.is_branch and not self._has_begun_epoch
        if is_on_resume:
            return None
        self._unreached.discard(EVALUATION)
        if not self._evaluations:
            return stock(*arguments, **keywords)
        return self._evaluations.evaluate(stock, *arguments, **keywords)

    def _the_job(self) -> Job:
        """Makes the job as late as it can, since a hyperparameter search sets the seed inside `train`."""
        trainer, args = self._trainer, self._trainer.args
        if not self._job:
            if args.process_index == 0 and (
                history := records.history_wanted(self._resume, self._output)
            ):
                records.copy_records(records.around(self._checkpoint), self._output, history)
            self._job = Job(
                self._options,
                self._exactness,
                str(self._output),
                (args.process_index, args.world_size),
                self._state,
                self._checkpoints,
                seed=args.seed,
                round=self._rounds.get(args.seed, 0),
                resume=self._resume,
                is_fresh=not self._resume,
            )
            self._until_end.enter_context(self._job.ending(lambda: trainer.state.global_step))
            trainer.seedbank_run = self._job.run
        return self._job
