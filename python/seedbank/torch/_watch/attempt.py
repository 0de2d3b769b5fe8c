"""One start of a job, whose records go into its history.

A resume computes again the steps between its checkpoint and the crash. So it compares each with the
history's record of it, and needs no knowledge of what might have gone wrong.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping
from typing import TypeVar

from seedbank import _native
from seedbank._base import world
from seedbank._base.exactness import Exactness, is_branching
from seedbank._base.log import tell
from seedbank._base.warning import warn
from seedbank._client.history import History
from seedbank.torch._watch.settings import Settings, changes

T = TypeVar("T")
Look = tuple[str | None, Mapping[str, str]]
"""What is wrong with something that was loaded, and the settings that it was saved under."""


class Attempt:
    """Every rank makes one, and calls each method but `part` and `add` together with the others."""

    def __init__(
        self,
        history: History,
        membership: tuple[int, int],
        exactness: Exactness,
        *,
        every: int,
        logs_from: int | None = None,
    ) -> None:
        self.settings: Settings = {}
        self.on_branch: Callable[[], None] = lambda: None
        self._history = history
        self._member, self._members = membership
        self._exactness = exactness
        self._every, self._logs_from = every, logs_from
        # Members that share no process group cannot agree on a verdict.
        self._is_group = (world.membership() or (0, 1)) == membership
        is_group = self._is_group
        self._id = self._decided(lambda: secrets.randbits(64)) if is_group else history.incarnation
        self._first_step: int | None = None
        self._recorded_until = 0
        """Steps before this have a record from an earlier attempt, which is still to be compared."""
        self._held: dict[int, list[bytes]] = {}
        self._states: list[bytes] = []
        self._is_announced = False
        self._loaded: list[str] = []
        """What the resume has found as it was saved."""
        self._repeated: set[int] = set()
        self._covered: set[int] = set()
        self._owes_verdict = self._has_branched = False

    @property
    def has_begun(self) -> bool:
        return self._first_step is not None

    @property
    def has_evidence(self) -> bool:
        return self._recorded_until > 0

    def part(self, step: int) -> _native.StepRecord:
        return _native.StepRecord(step, self._id, self._member)

    def add(self, step: int, part: _native.StepRecord) -> None:
        if self._is_announced and not self._recorded_until:
            self._history.record(bytes(part))
        else:
            self._held.setdefault(step, []).append(bytes(part))

    def add_state(self, part: _native.StepRecord) -> None:
        self._states.append(bytes(part))
        if self._is_announced:
            self._announce()

    def begin(
        self, step: int, settings: Settings, *, is_resume: bool, differs: bool = False
    ) -> None:
        """`differs` says that the resume is known to leave its history, and may."""
        self._first_step, self.settings = step, settings
        recorded = self._decided(self._history.count_steps) if self._is_group else 0
        is_meant = is_resume and self._is_group and self._decided(is_branching)
        if (
            is_meant
            or (differs and self._is_group)
            or (recorded > step and not (is_resume and self._every))
        ):
            self._branch(step)
            if is_meant:
                self._tell(f"a new history begins at step {step}, as SEEDBANK_BRANCH asks")
        else:
            self._recorded_until = recorded if recorded > step else 0
            self._owes_verdict = is_resume and self._is_group
        if not self.has_evidence:
            self._announce()

    def check_loaded(self, what: str, look: Callable[[], Look | None]) -> None:
        """All ranks `look` at `what` the checkpoint held, if they can, and rank 0's finding counts."""
        assert self._first_step is not None
        if not self._owes_verdict:
            return
        seen = look()
        found = self._decided(lambda: seen and (seen[0], changes(seen[1], self.settings)))
        if found and found[0]:
            self._depart(self._first_step, found[0], found[1])
        elif found:
            self._loaded.append(what)

    def refute(self, problem: str, then: Mapping[str, str]) -> None:
        """For what is found wrong after the start, but before the first step."""
        assert self._first_step is not None
        if not self._has_branched:
            self._depart(
                self._first_step, problem, self._decided(lambda: changes(then, self.settings))
            )

    def settle(self, step: int, *, is_whole: bool) -> None:
        """After an update in `step`, it compares what is held back with the earlier record.

        An update that `is_whole` has recorded every parameter that is trained.
        """
        if step < self._recorded_until:
            self._compare(step, is_whole)
        elif self._recorded_until:
            self._recorded_until = 0
            self._announce()
        if step + 1 >= self._recorded_until:
            self.conclude()

    def conclude(self) -> None:
        """Says how far the resume is verified, unless that has been said."""
        owes_verdict, self._owes_verdict = self._owes_verdict, False
        if owes_verdict:
            self._tell(_verdict(self._first_step or 0, self._loaded, sorted(self._repeated)))

    def stop_at(self, step: int) -> None:
        """A job that ends short of its history's end must not leave that looking like its own."""
        self.conclude()
        if self._recorded_until > step:
            self._branch(step)

    def end(self, step: int) -> None:
        """Each rank may call this in its own time."""
        self.conclude()
        self._recorded_until = 0
        self._announce()
        last = self.part(step)
        last.set_last()
        self._history.record(bytes(last))

    def abandon(self) -> None:
        """For a job that has never trained. What it has recorded is sent as it is."""
        self._release()

    def _compare(self, step: int, is_whole: bool) -> None:
        """A step that its record covers is not sent again, which leaves that record as evidence."""
        everyone = world.gather(self._held.get(step, []))
        parts = [part for held in everyone for part in held]
        found = self._decided(lambda: self._history.compare(step, parts, is_whole))
        if found and found.difference:
            problem = f"this resume differs from its own records in {found.difference}"
            self._depart(step, problem, self._causes(found.settings))
            return
        if found and found.settings is not None:
            self._repeated.add(step)
        is_covered = bool(found and found.is_covered)
        (self._covered.add if is_covered else self._covered.discard)(step)
        self._announce()
        # It stays for now, since the step may have another update that the record lacks.
        self._release(but=step if is_covered else None)

    def _causes(self, then: Mapping[str, str] | None) -> list[str]:
        causes = changes(then or {}, self.settings)
        is_strict = self.settings.get("deterministic algorithms") == "True"
        if self.settings.get("device", "cpu") != "cpu" and not is_strict:
            causes.append("the device's kernels were not asked to repeat themselves")
        return self._decided(lambda: causes)

    def _depart(self, step: int, problem: str, causes: list[str]) -> None:
        if not causes:
            self._exactness.breach_on_resume(
                f"{problem}, although no recorded setting has changed. So the checkpoint lacks "
                "something that training depends on, or the data or the code are not the same",
                is_rank_zero=self._member == 0,
            )
        elif self._member == 0:
            listed = "; ".join(causes[:5]) + "; and more" * (len(causes) > 5)
            warn(f"{problem}. That may be because {listed}. Training goes on in a new history")
        self._branch(step)

    def _branch(self, step: int) -> None:
        self._history.wait_briefly()
        world.gather(None)
        self._history.id = self._decided(lambda: self._history.branch(step))
        self._covered.discard(step)
        self._has_branched = True
        self._recorded_until, self._owes_verdict, self._is_announced = 0, False, False
        self._announce()
        self.on_branch()

    def _announce(self) -> None:
        """Only once the resume is under way, so that one which is refused changes no record."""
        if not self._is_announced and self._member == 0 and self._first_step is not None:
            start = self.part(self._first_step)
            start.set_start(self._members, self._every, self.settings, self._logs_from)
            self._history.record(bytes(start))
        self._is_announced = True
        states, self._states = self._states, []
        for state in states:
            self._history.record(state)
        if not self._recorded_until:
            self._release()

    def _release(self, but: int | None = None) -> None:
        for step in [it for it in self._held if it != but]:
            for part in self._held.pop(step):
                if step not in self._covered:
                    self._history.record(part)

    def _decided(self, decide: Callable[[], T]) -> T:
        """By rank 0, for all."""
        if not self._is_group:
            return decide()
        decision: T = world.broadcast(decide() if self._member == 0 else None)  # type: ignore[assignment]
        return decision

    def _tell(self, message: str) -> None:
        if self._member == 0:
            tell(message)


def _verdict(first: int, loaded: list[str], repeated: list[int]) -> str:
    what = ", ".join(it.replace(" and", ",") for it in loaded[:-1])
    what = " and ".join([what, *loaded[-1:]] if what else loaded)
    if repeated:
        steps = f"steps {repeated[0]} to {repeated[-1]}" if repeated[1:] else f"step {repeated[0]}"
        found = f"{what} as saved, and {steps}" if loaded else steps
        return f"the resume at step {first} is verified: it has {found} as recorded before"
    if loaded:
        return (
            f"the resume at step {first} is verified as far as it can be: it has {what} as saved, "
            "and there is no record of a later step to compare with"
        )
    return f"the resume at step {first} cannot be checked, since there is no record to compare with"
