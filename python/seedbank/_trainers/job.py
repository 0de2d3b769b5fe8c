"""One rank's share in one training. A trainer's adapter talks to nothing else.

Every rank makes the same number of passes, since users' code may hold a collective call in each.
Where the slots do not divide, a rank makes a spare one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._local.scope import Scope
from seedbank._run import Run
from seedbank._trainers import evaluation
from seedbank._trainers.dry_run import DryRun, DryRunOver
from seedbank._trainers.feed import Feed, Offer
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.ledger import Ledger
from seedbank._trainers.options import Options, Trained
from seedbank._trainers.plan import Plan
from seedbank._trainers.resume import Resume, agreed_seed
from seedbank._trainers.saved import Draft
from seedbank._trainers.seeds import RoundSeed
from seedbank._trainers.service import Service
from seedbank._trainers.state.job_state import JobState
from seedbank._trainers.state.keeper import Keeper
from seedbank._trainers.summing import sum_for
from seedbank._trainers.threads import agreed_threads
from seedbank.torch import _hosts, _kernels
from seedbank.torch._data.step import Pass, Position, Step
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._step.stepper import Context, Stepper, deterministic_in
from seedbank.torch._sum.fixed_sum import FixedSum


class Job:
    """Yields the steps, runs their passes and updates, and saves and loads what a resume needs.

    Every rank makes one. Its `Feed` has the data, its `Stepper` the step, and its `Ledger` the
    checkpoints and the records.
    """

    def __init__(
        self,
        options: Options,
        exactness: Exactness,
        folder: str,
        membership: tuple[int, int],
        state: JobState,
        checkpoints: Checkpoints,
        *,
        seed: int | None,
        round: int,
        resume: Resume | None,
        is_fresh: bool,
    ) -> None:
        """A job that is neither fresh nor a resume goes on with an earlier one in its process."""
        self._options, self._exactness, self._membership = options, exactness, membership
        self._resume, self._checkpoints = resume, checkpoints
        self._seed = agreed_seed(seed, round, resume, is_rank_zero=self.member == 0)
        self._service = Service(folder, self._seed.value, membership, is_fresh, exactness)
        self._feed = Feed(options, exactness, membership, self._seed, resume)
        is_registered = self._service.seat.states.is_registered
        self._keeper = Keeper(state, self.member, self._seed, is_registered)
        self._ledger = Ledger(self._service, self._feed, self._keeper, exactness, resume)
        self._stepper = Stepper(None, None, note_rank_dependence=self.note_rank_dependence)
        self._sum: FixedSum | None = None
        self._has_updated = self._is_suspended = False
        self._until_closed = contextlib.ExitStack()

    @property
    def member(self) -> int:
        return self._membership[0]

    @property
    def members(self) -> int:
        return self._membership[1]

    @property
    def seed(self) -> RoundSeed:
        return self._seed

    @property
    def run(self) -> Run:
        return self._service.run

    @property
    def plan(self) -> Plan | None:
        """It is None where the loader is the stock class's."""
        return self._feed.plan

    @property
    def sum(self) -> FixedSum | None:
        """It is None where the trainer adds the gradients."""
        return self._sum

    @property
    def has_updated(self) -> bool:
        return self._has_updated

    def count_slots(self, batch_size: int | None, accumulation: int) -> int:
        """Returns how many slots a full step has."""
        return self._feed.count_slots(batch_size, accumulation)

    def lay_out(self, offer: Offer) -> Plan | None:
        """Takes over the trainer's loader if it can."""
        return self._feed.lay_out(offer, has_started=self._ledger.has_begun)

    def steered_data(self) -> Mapping[str, Any]:
        """Returns the dataset and the collator, for the adapter's `Roots`."""
        return self._feed.steered()

    def note_loaded(self, model: Any, optimizers: list[Any]) -> None:
        """Looks at the job before the hooks at the start of training, which may change it."""
        self._ledger.note_loaded(model, optimizers)

    def start(self, trained: Trained) -> None:
        """Loads and verifies our part of a checkpoint, just before the first step.

        A trainer that starts over, as with smaller batches, calls it again.
        """
        self._until_closed.enter_context(
            agreed_threads(trained.device, self._resume.threads() if self._resume else None)
        )
        outside = self._keeper.state.walk().outside.values()
        self._sum = sum_for(trained, outside, self.plan, self._options, self._breach)
        dry_run = DryRun.current()
        every = 1 if dry_run and not dry_run.replayed else self._options.watch_every
        self._ledger.begin(
            trained,
            Schedule.of(every),
            self._scope,
            is_summed=bool(self._sum),
            is_apart=bool(dry_run),
        )
        self._mark_folders(trained.step)
        is_shared = bool(self._sum and self.plan and self.plan.layout.slots > 1)
        self._stepper = Stepper(
            trained.model,
            self._sum,
            note_rank_dependence=self.note_rank_dependence,
            keying=self._keeper.around_passes(self._breach if is_shared else None),
        )

    def note_rank_dependence(self, reason: str, *, begins_now: bool = False) -> None:
        """Takes a reason why the job would come out differently on another number of ranks."""
        self._ledger.verifier.note_rank_dependence(reason, begins_now=begins_now)

    def repeating_hooks(self) -> Context:
        """Goes around hooks that had run before the checkpoint, so that what they move counts once."""
        return self._keeper.taking_back()

    def pin_state(self) -> None:
        """Has saves hold the moved values as they are now, since a resume would redo what follows.

        That lasts until `unpin_state` or the next update.
        """
        self._keeper.pin()

    def unpin_state(self) -> None:
        self._keeper.unpin()

    def read(self, position: Position) -> Iterator[Step]:
        """Yields what is left of the epoch."""
        return self._feed.read(
            position, self._scope, self._ledger.watch.schedule, self._ledger.report
        )

    def stock_step(self, number: int, passes: int) -> Step:
        """Returns a step without batches, where the loader is not ours and only the scopes are."""
        own = range(self.member * passes, (self.member + 1) * passes)
        return Step(
            number=number,
            epoch=0,
            slots=self.members * passes,
            batches={},
            passes=[Pass(slot) for slot in own],
            loader="train",
            scopes=self._scope,
            exactness=self._exactness,
        )

    @contextlib.contextmanager
    def preparing(self, step: Step, current: Pass) -> Iterator[Callable[[Any, str], None]]:
        """Goes around what a trainer does with a slot's batch before the step's first pass.

        It gives a function that refuses a value, by name, if that comes from a call to all ranks.
        """

        def check(value: Any, name: str) -> None:
            if call := call_behind(value):
                self._breach(
                    f"{name} comes from {call}, a call to all ranks, and seedbank adds the ranks' "
                    "counts too; leave that call out, or make it through the trainer's accelerator"
                )

        with (
            self._stepper.evaluating(is_spare=current.is_spare) as call_behind,
            deterministic_in(step.scope_of("rollout", current.slot), self._exactness),
        ):
            yield check

    def run_pass(self, step: Step, current: Pass, batch: Any) -> Context:
        """Goes around a forward and backward pass."""
        self._feed.note_pass(step, current)
        return self._stepper.run_pass(step, current, batch, self._ledger.watch)

    def open_pass(self, step: Step, current: Pass) -> Context:
        """Begins a pass that the trainer's hooks split into `enter_model` and `summing`."""
        self._feed.note_pass(step, current)
        return self._stepper.open_pass(step, current)

    def enter_model(self, step: Step, current: Pass, batch: Any) -> None:
        self._stepper.enter_model(step, current, batch, self._ledger.watch)

    def summing(self, step: Step, current: Pass, *, has_backward: bool) -> Context:
        return self._stepper.summing(step, current, has_backward=has_backward)

    def note_loss(self, loss: Any, scale: Any) -> None:
        """Records a pass's loss, which `scale` turns into the slot's own."""
        self._ledger.watch.loss(loss, scale)

    def end_passes(self, step: Step) -> None:
        self._stepper.end_passes(step, self._ledger.watch)

    def amending_gradients(self) -> Context:
        """Goes around the hooks that may change a gradient once it has been recorded."""
        return self._ledger.watch.amending_gradients()

    def clip(self, parameters: Iterable[Any], max_norm: float) -> Any:
        """Clips the summed gradients alike on any sharding, and returns their norm."""
        return self._stepper.clip(parameters, max_norm)

    def enter_update(self, step: Step) -> None:
        self._has_updated = True
        self._feed.note_update(step)
        self._keeper.note_update()
        self._stepper.enter_update(step)

    def enter(self, scope: Scope) -> None:
        """Leaves the open scope for that of another stage of the step."""
        self._stepper.enter(deterministic_in(scope, self._exactness))

    def leave(self, error: BaseException | None = None) -> None:
        self._stepper.leave(error)

    def end_step(self) -> None:
        """Records the weights, and compares the step with any earlier record of it."""
        watch = self._ledger.watch
        watch.weights()
        if watch.step is not None:
            self._mark_folders(watch.step)

    def largest(self, numbers: list[int]) -> list[int]:
        """Returns the maximum of each number over the ranks, without waiting for a device if it can."""
        return _hosts.of().largest(numbers) if self.members > 1 and world.membership() else numbers

    def is_recorded(self, step: int) -> bool:
        return step in self._ledger.watch.schedule

    @contextlib.contextmanager
    def evaluating(
        self, step: int, *batch: int, is_spare: bool
    ) -> Iterator[Callable[[Any], str | None]]:
        """Goes around one batch of an evaluation, whose draws so do not depend on its rank.

        It gives a function that names the call to all ranks that a value comes from.
        """
        path: list[str | int] = [f"{evaluation.NAME}/model", step, *batch]
        with (
            self._keeper.generators.keyed(*path),
            self._stepper.evaluating(is_spare=is_spare) as call_behind,
            _kernels.compiled_for_any_shape(self._exactness),
            Scope(self._seed, path, None),
        ):
            yield call_behind

    def held_states(self) -> list[bytes]:
        """Returns the states of the generators that the job holds, which change with any draw."""
        return self._keeper.generators.states()

    def state_dict(
        self, step: int, loop: dict[str, Any], *, is_regular: bool, is_torn: bool = False
    ) -> Draft:
        """Returns our part of a checkpoint, with its tensors. It is whole on rank 0.

        `loop` is the adapter's own state. A save that is not regular may be on some ranks only.
        """
        calls = self._stepper.calls_to_all_ranks
        return self._ledger.save(
            step, self._seed, loop, calls, is_regular=is_regular, is_torn=is_torn
        )

    def suspend(self) -> None:
        """Says that training ends on a signal, so that its history stays open for the resume."""
        self._is_suspended = True

    @contextlib.contextmanager
    def ending(self, step: Callable[[], int]) -> Iterator[None]:
        """Closes the job when the block is left. `step` says how far training has come."""
        is_orderly = False
        try:
            with _kernels.naming_refusals(self._exactness):
                yield
            is_orderly = True
        except BaseException as error:
            self.leave(error)
            is_orderly = isinstance(error, DryRunOver)
            raise
        finally:
            with self._until_closed:
                self._until_closed.callback(self._service.close, is_orderly=is_orderly)
                self.leave()
                self._sum = None
                self._feed.close()
                self._ledger.end(step() if is_orderly and not self._is_suspended else None)

    def _mark_folders(self, step: int) -> None:
        self._checkpoints.follow(self._ledger.history, step, self._ledger.verifier.branch)

    def _breach(self, problem: str) -> None:
        self._exactness.breach(problem, is_rank_zero=self.member == 0)

    def _scope(self, *path: str | int, audit: bool = True) -> Scope:
        """Makes a scope, whose draws are recorded only if it is a slot's."""
        auditor = self._ledger.watch.auditor_for(str(path[0]), int(path[2])) if audit else None
        return Scope(self._seed, path, auditor)
