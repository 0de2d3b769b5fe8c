"""A job's checkpoints and records: what goes into them, and how a resume is held against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from seedbank._base.exactness import Exactness
from seedbank._base.verdict import Check, listed, not_checked
from seedbank._trainers import registered
from seedbank._trainers.feed import Feed
from seedbank._trainers.options import Trained
from seedbank._trainers.resume import Resume
from seedbank._trainers.saved import Draft, Saved
from seedbank._trainers.seeds import RoundSeed
from seedbank._trainers.service import Service
from seedbank._trainers.state.job_state import Moved
from seedbank._trainers.state.keeper import Keeper
from seedbank.torch import _kernels
from seedbank.torch._data.step import Scopes
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._records.state import State, hyperparameters_of, outside_parameters, state_of
from seedbank.torch._watch.settings import Settings, describe
from seedbank.torch._watch.verifier import Verifier
from seedbank.torch._watch.watch import Outside, Watch, unwrapped
from seedbank.torch._watch.writer import HistoryWriter


class Ledger:
    """Begins a job's records, verifies its resume, and makes our part of each checkpoint."""

    def __init__(
        self,
        service: Service,
        feed: Feed,
        keeper: Keeper,
        exactness: Exactness,
        resume: Resume | None,
    ) -> None:
        self._service, self._feed, self._keeper = service, feed, keeper
        self._exactness = exactness
        self._resume = resume
        self._membership = service.seat.membership
        self.verifier = resume.verifier if resume else self._new_verifier(None)
        self._started: tuple[Trained, Watch] | None = None
        self._loaded: tuple[State, State] | None = None
        """It has the state and the hyperparameters as they were before the hooks."""

    @property
    def has_begun(self) -> bool:
        return self._started is not None

    @property
    def watch(self) -> Watch:
        assert self._started
        return self._started[1]

    @property
    def history(self) -> str:
        return f"{self._service.history.id:016x}"

    def note_loaded(self, model: Any, optimizers: Sequence[Any]) -> None:
        if self.verifier.is_checking and not self.has_begun:
            state = state_of(unwrapped(model)[0], optimizers, is_wanted=self._membership[0] == 0)
            self._loaded = state, hyperparameters_of(optimizers)

    # 1. The first walk comes before anything is put back, and the checks come after.
    # 2. The records begin only when all that was loaded has been checked, so a refusal changes none.
    # 3. The last samples are read again only where no repeated step will show them.
    def begin(
        self,
        trained: Trained,
        schedule: Schedule,
        scopes: Scopes,
        *,
        is_summed: bool,
        is_apart: bool,
    ) -> None:
        """Loads and checks our part of any checkpoint. A start that `is_apart` has its own history."""
        is_first, step = not self.has_begun, trained.step
        resume = self._resume if is_first else None
        if not is_first:
            self.verifier = self._new_verifier(self.verifier.branch)
        verifier, settings = self.verifier, self._settings_of(trained, is_summed)
        verifier.begin(step, settings)
        if resume:
            self._service.restore(resume)
        if is_first:
            self._keeper.begin(_moved_in(resume, trained), trained.device, verifier)
        self._started = trained, (watch := self._watch_of(trained, schedule, is_summed))
        state = self._check_loaded(resume, trained)
        watch.begin(step, settings, verifier, state, is_apart=is_apart and bool(resume))
        if resume and (resume.differs or resume.is_branch or is_apart):
            self._feed.forget_samples()
        if resume and watch.has_evidence:
            self._keeper.put_back_data(verifier)
        elif resume and (
            check := self._feed.check_samples(scopes, lambda: self._keeper.put_back_data(verifier))
        ):
            self.report(check)
        if not watch.has_evidence:
            verifier.conclude()

    def report(self, check: Check) -> None:
        """Takes a comparison with the checkpoint that is made after the records have begun."""
        assert self._started
        self.verifier.report(check)
        self.watch.follow_verifier(self._started[0].step)

    def save(
        self,
        step: int,
        seed: RoundSeed,
        loop: dict[str, Any],
        calls: Mapping[str, bool],
        *,
        is_regular: bool,
        is_torn: bool,
    ) -> Draft:
        """`calls` says of each call to all ranks whether its result could be followed."""
        is_whole = is_regular or self._membership[1] == 1
        trained = self._started[0] if self._started and not is_torn else None
        state: State = {}
        if trained and is_whole:
            state = self.watch.state(trained.optimizers)
        if trained and is_regular:
            self.watch.note_checkpoint(step, state)
        hyperparameters = hyperparameters_of(trained.optimizers) if trained and state else {}
        moved = self._keeper.save(is_together=is_whole) if trained else None
        is_on_cpu = self._started and self._started[0].device.type == "cpu"
        saved = Saved(
            seed=seed,
            threads=torch.get_num_threads() if is_on_cpu else None,
            checkpoint=self._service.checkpoint(f"step-{step}") if is_regular else None,
            loop=loop,
            history=self.history,
            branch=self.verifier.branch,
            generators=registered.save(self._service.seat.states) if is_whole else None,
            fingerprints=self.verifier.fingerprints(step, state, hyperparameters),
            moved=moved and moved.described | {"calls": dict(calls)},
            is_torn=is_torn,
            **self._feed.state_dict(),
        )
        return Draft(saved, moved.tensors if moved else [])

    def end(self, last_step: int | None) -> None:
        """Ends the records. Without a `last_step` the job has not come to its end."""
        if not self._started:
            return
        trained, watch = self._started
        watch.close()
        if last_step is not None:
            state = watch.state(trained.optimizers) if watch.schedule.every else {}
            watch.note_end(last_step, state, is_together=True)

    def _new_verifier(self, branch: str | None) -> Verifier:
        return Verifier(self._exactness, self._membership, is_resume=False, branch=branch)

    def _settings_of(self, trained: Trained, is_summed: bool) -> Settings:
        layout = self._feed.plan.reader.describe() if self._feed.plan else {}
        ours = {name.replace("_", " "): it for name, it in layout.items()} | {
            "fixed sum": is_summed
        }
        if not is_summed:
            ours["ranks"] = self._membership[1]
        with _kernels.deterministic(self._exactness):
            return describe(trained.model, {**ours, **trained.settings})

    def _watch_of(self, trained: Trained, schedule: Schedule, is_summed: bool) -> Watch:
        service, membership = self._service, self._membership
        # XLA would compile the fingerprints into every step.
        schedule = schedule if service.is_there and trained.device.type != "xla" else Schedule()
        writer = HistoryWriter(
            service.history, membership, every=schedule.every, logs_from=trained.logs_from
        )
        parameters = outside_parameters(trained.model, trained.optimizers)
        return Watch(
            service.seat.connection,
            writer,
            trained.model,
            membership,
            schedule,
            # A trainer that adds the gradients scales each loss for its number of ranks.
            loss_stream="train" if is_summed else f"train/on-{membership[1]}",
            outside=Outside(parameters, self._keeper.state.outside_tensors),
        )

    def _check_loaded(self, resume: Resume | None, trained: Trained) -> State:
        """Returns the state that training begins with. It is read again only if that is needed."""
        verifier, (state, hyperparameters) = self.verifier, self._loaded or ({}, {})
        states = [state | hyperparameters] if self._loaded else []
        saved = resume.saved if resume else None
        then = saved.fingerprints if saved else None
        if not (states and then and verifier.agreed(lambda: not then.not_loaded(states))):
            state = (
                self.watch.state(trained.optimizers) if resume or self.watch.schedule.every else {}
            )
            states = [*states, state | hyperparameters_of(trained.optimizers)]
        verifier.check_loaded(states)
        if saved and saved.moved and verifier.is_resized:
            calls: dict[str, bool] = saved.moved["calls"]
            verifier.suspect([*calls])
            if unfollowed := [name for name, is_followed in calls.items() if not is_followed]:
                reason = "seedbank cannot follow the result of that call to all ranks"
                verifier.report(not_checked(f"whether training uses {listed(unfollowed)}", reason))
        return state


def _moved_in(resume: Resume | None, trained: Trained) -> Moved | None:
    described = resume.saved.moved if resume and resume.saved else None
    return Moved(described, trained.saved_tensors()) if described else None
