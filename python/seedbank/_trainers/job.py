"""One rank's part in one training: its steps, their scopes, their sum, and what a resume needs.

Every rank makes the same number of passes, since users' code may hold a collective call in each.
Where the slots do not divide, a rank makes a spare one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._local.scope import Scope
from seedbank._native import TensorsKind
from seedbank._trainers import loaders
from seedbank._trainers.options import Options, Trained
from seedbank._trainers.plan import Plan, count_slots, slots_within
from seedbank._trainers.dry_run import DryRunOver, DryRun
from seedbank._trainers.resume import Resume, agreed_seed, generators_in, slot_read
from seedbank._trainers.saved import Saved
from seedbank._trainers.service import Service
from seedbank._trainers.summing import sum_for
from seedbank.errors import InvalidArgumentError
from seedbank.torch import _kernels
from seedbank.torch._data.indexed import Indexed
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.reader import Reader
from seedbank.torch._data.step import Pass, Position, Step
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._records.state import State, state_of
from seedbank.torch._sum.fixed_sum import FixedSum
from seedbank.torch._watch.attempt import Attempt
from seedbank.torch._watch.proof import Proof
from seedbank.torch._watch.settings import describe
from seedbank.torch._watch.watch import Watch, unwrapped


class Job:
    watch: Watch
    """From `start` on."""

    def __init__(
        self,
        options: Options,
        exactness: Exactness,
        folder: str,
        membership: tuple[int, int],
        *,
        seed: int | None,
        round: int,
        resume: Resume | None,
        is_fresh: bool,
    ) -> None:
        """Every rank makes one. A job that is neither fresh nor a resume goes on in its process."""
        self.member, self.members = membership
        self.resume = resume
        self.saved = resume.saved if resume else None
        self.plan: Plan | None = None
        """None where the loader is the stock class's."""
        self.sum: FixedSum | None = None
        self.position = Position()
        """Where the epoch that is being read was taken up."""
        self.has_updated = False
        self.is_epoch_open: bool | None = None
        self.on_branch: Callable[[], None] = lambda: None
        self.dry_run = DryRun.current()
        self._options = options
        self._exactness = exactness
        is_checked = self.dry_run and not self.dry_run.replayed
        self._schedule = Schedule.of(1 if is_checked else options.watch_every)
        self._reader: Reader | None = None
        self._accumulation: int | None = None
        self._trained: Trained | None = None
        self._loaded: list[State] = []
        self._slots_read = list(self.saved.slots_read or ()) if self.saved else []
        self._loaded_bookmark: str | None = None
        self._bookmark: Callable[[], str | None] = lambda: None
        """Of the last step that was trained."""
        self._last_read: tuple[Position, Contents] | None = None
        self._open = contextlib.ExitStack()
        self._until_closed = contextlib.ExitStack()
        self.seed = agreed_seed(seed, round, resume, is_rank_zero=self.member == 0)
        self.service = Service(folder, self.seed.value, membership, is_fresh, exactness)

    @property
    def history(self) -> str:
        return f"{self.service.history.id:016x}"

    def breach(self, problem: str) -> None:
        self._exactness.breach(problem, is_rank_zero=self.member == 0)

    def count_slots(self, batch_size: int | None, accumulation: int) -> int:
        """In a full step."""
        if (total := self._options.global_batch_size) is not None:
            return count_slots(total, batch_size)
        return (self.resume and self.resume.slots(accumulation)) or self.members * accumulation

    def lay_out(
        self,
        loader: Any,
        accumulation: int,
        *,
        why_not_ours: str | None = None,
        data_seed: int | None = None,
        limit: float = 1.0,
        is_sharded: bool = False,
        is_as_saved: bool = True,
    ) -> Plan | None:
        """Takes over the trainer's loader if it can. `limit` is as for `slots_within`.

        A loader that is made for another epoch than the checkpoint's is not `is_as_saved`.
        """
        self.plan = self._reader = self._last_read = None
        if self._trained:
            self._slots_read, self._loaded_bookmark, self._bookmark = [], None, lambda: None
        if reason := why_not_ours or loaders.why_not_readable(loader):
            for option in "global_batch_size", "split":
                if getattr(self._options, option) is not None:
                    raise InvalidArgumentError(f"{option} cannot be kept, since {reason}")
            self.breach(
                f"{reason}. So the order, the data's draws and the gradient sum are the stock "
                "Trainer's, and a resume may not give the same weights"
            )
            return None
        source = loaders.source_of(loader, self._options.reseed, self._options.split)
        slots = self.count_slots(source.batch_size, accumulation)
        layout = Layout(
            slots,
            self.member,
            self.members,
            is_lockstep=True,
            limit=slots_within(limit, slots, accumulation, source.count_slots()),
            is_dealt_round=is_sharded and self._options.fixed_sum,
        )
        seed, workers = self.seed.replaced_by(data_seed), loaders.worker_options(loader)
        self._reader = Reader(source, seed, layout, workers, self._exactness)
        self._reader.check_ranks_agree()
        if self.resume and is_as_saved:
            self.resume.check_layout(self._reader)
        self.plan, self._accumulation = Plan(self._reader, accumulation, limit), accumulation
        if self.resume and is_as_saved and not self._trained:
            self._loaded_bookmark = bookmark = self.resume.bookmark()
            self._bookmark = lambda: bookmark
            self._reader.restore(bookmark)
        return self.plan

    def note_loaded(self, model: Any, optimizers: Sequence[Any]) -> None:
        """Before the hooks at the start of training, which may change a tensor or put one back."""
        if self.resume and not self._trained:
            self._loaded = [state_of(unwrapped(model)[0], optimizers, is_wanted=self.member == 0)]

    def start(self, trained: Trained) -> None:
        """Just before the first step, and again if the trainer starts over."""
        resume = None if self._trained else self.resume
        self._settle_threads(trained.device)
        self.sum = sum_for(trained, self.plan, self._options, self.breach)
        if resume:
            self.service.restore(resume)
        self._trained = trained
        self._start_watching(trained, resume)

    def read(self, position: Position) -> Iterator[Step]:
        """What is left of the epoch."""
        assert self.plan
        self.position = position
        bookmark = self._loaded_bookmark
        return self.plan.reader.read(position, self._scope, self.watch.schedule, bookmark)

    def stock_step(self, number: int, passes: int) -> Step:
        """Where the loader is not ours, only the scopes are."""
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

    def enter(self, scope: Scope) -> None:
        """Leaves the scope that is open for another. A trainer's hooks cannot hold a `with`."""
        self.leave()
        self._open.enter_context(_kernels.deterministic(self._exactness))
        self._open.enter_context(scope)

    def enter_model(self, step: Step, current: Pass, batch: Any) -> None:
        """As `enter`, for the forward and backward pass, which is recorded."""
        self.leave()
        self.watch.at(step.number, None if current.is_spare else current.slot)
        is_recorded = self.watch.is_recording and not current.is_spare
        if is_recorded and (contents := current.contents if self.plan else Contents(batch)):
            self.watch.data(current.slot, contents)
            if self.plan and current.slot == 0:
                self._note_read(step, contents)
        self.enter(step.scope(current.slot, audit=is_recorded))

    def enter_update(self, step: Step) -> None:
        """The update must draw alike on all ranks, or their copies of the model drift apart."""
        self.has_updated, self._loaded_bookmark, self._bookmark = True, None, step.bookmark
        self.enter(step.scope_of("optimizer"))

    def leave(self, error: BaseException | None = None) -> None:
        self._open.__exit__(type(error) if error else None, error, None)

    def save(self, step: int, *, is_regular: bool, is_torn: bool = False) -> dict[str, Any]:
        """Plain data, which is whole on rank 0. A save that is not regular may be on some ranks."""
        proof = checkpoint = generators = None
        if self._trained and (is_regular or (self.members == 1 and not is_torn)):
            state = self.watch.state(self._trained.optimizers)
            proof = Proof(step, state, self.watch.attempt.settings)
            if is_regular:
                self.watch.note_state(step, TensorsKind.CHECKPOINT_STATE, state)
        if is_regular:
            checkpoint = self.service.checkpoint(f"step-{step}")
        if is_regular or self.members == 1:
            generators = world.gather(generators_in(self.service.seat.states))
        last_read = [slot_read(*self._last_read)] if self._last_read else self._slots_read[:1]
        is_on_cpu = self._trained and self._trained.device.type == "cpu"
        return Saved(
            seed=self.seed,
            layout=self._reader.describe() if self._reader else None,
            threads=torch.get_num_threads() if is_on_cpu else None,
            epoch=self.position.epoch,
            epoch_began_at=self.position.epoch_began_at,
            checkpoint=checkpoint,
            history=self.history,
            data_seed=str(self._reader.seed.value) if self._reader else None,
            accumulation=self._accumulation,
            proof=proof,
            slots_read=last_read + self._slots_read[-1:],
            generators=generators,
            is_torn=is_torn,
            is_epoch_open=self.is_epoch_open,
            bookmark=self._bookmark(),
        ).as_dict()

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
                self._until_closed.callback(self.service.close, is_orderly=is_orderly)
                self.leave()
                self.plan = self.sum = None
                if self._trained:
                    self._stop_watching(self._trained, step() if is_orderly else None)

    def _scope(self, *path: str | int, audit: bool = True) -> Scope:
        """Only a slot's scope is recorded."""
        auditor = self.watch.auditor_for(str(path[0]), int(path[2])) if audit else None
        return Scope(self.seed, path, auditor)

    def _note_read(self, step: Step, contents: Contents) -> None:
        assert step.position
        self._last_read = step.position, contents
        self._slots_read = self._slots_read or [slot_read(*self._last_read)]

    def _start_watching(self, trained: Trained, resume: Resume | None) -> None:
        # XLA would compile the fingerprints into every step.
        is_recorded = self.service.is_there and trained.device.type != "xla"
        schedule = self._schedule if is_recorded else Schedule()
        membership = self.member, self.members
        attempt = Attempt(
            self.service.history,
            membership,
            self._exactness,
            every=schedule.every,
            logs_from=trained.logs_from,
        )
        attempt.on_branch = lambda: self.on_branch()
        connection = self.service.seat.connection
        self.watch = watch = Watch(connection, attempt, trained.model, membership, schedule)
        layout = self._reader.describe() if self._reader else {}
        more = {name.replace("_", " "): it for name, it in layout.items()}
        more["fixed sum"] = bool(self.sum)
        if not self.sum:
            # The trainer then scales each loss for this number of ranks.
            watch.loss_stream, more["ranks"] = f"train/on-{self.members}", self.members
        with _kernels.deterministic(self._exactness):
            settings = describe(trained.model, {**more, **trained.settings})
        differs = bool(resume and (resume.differs or self.dry_run))
        attempt.begin(trained.step, settings, is_resume=bool(resume), differs=differs)
        if resume or schedule.every:
            proof = self.saved.proof if resume and self.saved else None
            watch.begin_from(trained.step, self._first_states(trained, proof), proof)
        if differs or (resume and resume.is_branch):
            self._slots_read = []
        if resume and self.saved and (reader := self._reader):
            then = self.saved.proof.settings if self.saved.proof else {}
            # A stream shows that as it finds its place, which would take too long to do twice.
            reader.on_other_samples = lambda problem: attempt.refute(problem, then)
            if self._slots_read and isinstance(reader.source, Indexed) and not attempt.has_evidence:
                attempt.check_loaded(
                    "the last samples", lambda: (resume.why_other_data(reader, self._scope), then)
                )
        if not attempt.has_evidence:
            attempt.conclude()

    def _first_states(self, trained: Trained, proof: Proof | None) -> list[State]:
        loaded, self._loaded = self._loaded, []
        if loaded and not world.broadcast(bool(proof and proof.why_not_loaded(loaded))):
            return loaded
        return [*loaded, self.watch.state(trained.optimizers)]

    def _stop_watching(self, trained: Trained, last_step: int | None) -> None:
        self.watch.close()
        if last_step is not None:
            is_recorded = bool(self.watch.schedule.every)
            state = self.watch.state(trained.optimizers) if is_recorded else {}
            self.watch.attempt.stop_at(last_step)
            self.watch.note_state(last_step, TensorsKind.END_STATE, state)
            self.watch.attempt.end(last_step)

    def _settle_threads(self, device: Any) -> None:
        """On a CPU their number changes the rounding, so all ranks take the checkpoint's or one's."""
        own = torch.get_num_threads()
        wanted = world.broadcast((self.resume and self.resume.threads()) or own)
        if device.type == "cpu" and wanted != own:
            torch.set_num_threads(wanted)
            self._until_closed.callback(torch.set_num_threads, own)
