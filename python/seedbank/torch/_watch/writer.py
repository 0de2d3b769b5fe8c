"""Writing the records of one start of a job into its history."""

from __future__ import annotations

import secrets

from seedbank import _native
from seedbank._base import world
from seedbank._base.log import tell
from seedbank._base.verdict import Check, Verdict, not_checked
from seedbank._client.history import History
from seedbank.torch._watch.settings import Settings
from seedbank.torch._watch.verifier import Verifier

_MOST_UNANSWERED = 4096
"""A rank holds this many steps for a server that does not answer, and drops the oldest."""
_VERDICT_CHARACTERS = 4000


# 1. A step's earlier record is evidence. Nothing is sent for that step until the two are compared,
#    and if that cannot be done, nothing is sent at all.
# 2. A resume that is refused has changed no record, and one that may differ has a new history.
class HistoryWriter:
    """Sends records to the server, and first has the `Verifier` see those that it has had before.

    Every rank makes one, and calls each method but `part` and `add` together with the others.
    """

    def __init__(
        self,
        history: History,
        membership: tuple[int, int],
        *,
        every: int,
        logs_from: int | None = None,
    ) -> None:
        self._history = history
        self._member, self._members = membership
        self._every, self._logs_from = every, logs_from
        self._is_group = (world.membership() or (0, 1)) == membership
        self._id = world.broadcast(secrets.randbits(64)) if self._is_group else history.incarnation
        self._start: tuple[int, Settings, Verifier] | None = None
        self._recorded_until: int | None = 0
        """Earlier starts have recorded the steps before this. It is None until the server says."""
        self._due: list[tuple[int, bool]] = []
        """These updates await their comparison. Each has its step, and whether it is whole."""
        self._held: dict[int, list[bytes]] = {}
        self._covered: set[int] = set()
        """The earlier records of these steps stay, since they are equal or were not compared."""
        self._states: list[bytes] = []
        self._departures = 0
        self._recorded_verdict: Verdict | None = None
        self._is_holding = True
        self._is_announced = self._has_insisted = False

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    @property
    def has_evidence(self) -> bool:
        """Whether steps may still come that an earlier start has recorded."""
        return self.has_begun and self._is_holding

    def part(self, step: int) -> _native.StepRecord:
        return _native.StepRecord(step, self._id, self._member)

    def add(self, step: int, part: _native.StepRecord) -> None:
        if self._is_holding:
            self._held.setdefault(step, []).append(bytes(part))
        else:
            self._history.record(bytes(part))

    def begin(self, step: int, settings: Settings, verifier: Verifier, *, is_apart: bool) -> None:
        """Finds the history for a start at `step`. One that `is_apart` gets a history of its own."""
        self._start, self._departures = (step, settings, verifier), verifier.departures
        recorded = self._count_steps() if self._is_group else 0
        is_compared = verifier.is_resume and self._every > 0
        if verifier.is_branch and self._is_group:
            recorded = self._take_branch(step, verifier)
        elif self._is_group and (verifier.departures or is_apart):
            return self._branch(step)
        if not is_compared and (recorded or 0) > step:
            return self._branch(step)
        self._recorded_until = recorded if is_compared else 0
        if self._recorded_until is not None and self._recorded_until <= step:
            self._stop_holding()

    def follow_verifier(self, step: int) -> None:
        """Begins a new history at `step` if the verifier has accepted a difference."""
        if self._verifier.departures > self._departures and not self._verifier.is_branch:
            self._branch(step)

    def has_record_before(self, step: int) -> bool:
        """Whether the history that was resumed may have come as far as `step`."""
        until = self._recorded_until
        # A thinned history has states among the steps after its last recorded one.
        return until is None or (until > 0 and step < until + self._every)

    def add_state(self, step: int, part: _native.StepRecord | None, *, compares: bool) -> None:
        """Takes the whole state before `step`, which only rank 0 has."""
        if compares and self.has_begun:
            self._catch_up(insists=True)
            if self.has_record_before(step) and not self._compare_state(step, part):
                return
        if part:
            self._states.append(bytes(part))
        if self._is_announced:
            self._announce()

    def settle(self, step: int, *, is_whole: bool) -> None:
        """Compares an update of `step` with its earlier record, if it may have one.

        An update that `is_whole` has recorded every parameter that is trained.
        """
        if self.has_evidence:
            self._due.append((step, is_whole))
            self._catch_up(insists=False)
        if not self._due and step + 1 >= (self._recorded_until or 0):
            self._conclude()

    def stop_at(self, step: int) -> None:
        """Keeps a job that ends short of its history's end from leaving that as its own."""
        self._catch_up(insists=True)
        self._conclude()
        if (self._recorded_until or 0) > step:
            self._branch(step)

    def end(self, step: int) -> None:
        """Notes that the job has come to its end. Each rank may call this in its own time."""
        if self._start:
            self._give_up()
            self._conclude()
        self._stop_holding()
        last = self.part(step)
        last.set_last()
        self._history.record(bytes(last))

    def abandon(self) -> None:
        """Sends what a job that has never trained has recorded."""
        self._release()

    @property
    def _verifier(self) -> Verifier:
        assert self._start
        return self._start[2]

    def _count_steps(self) -> int | None:
        """Asks how far the current history has come, and tells every rank which one that is."""
        history = self._history
        steps, history.id = self._verifier.agreed(lambda: (history.count_steps(), history.id))
        return steps

    def _catch_up(self, *, insists: bool) -> None:
        """Compares the updates that are due, for as long as the server answers."""
        if insists and self._due and not self._has_insisted:
            self._has_insisted = True
            self._history.end_pause()
        if self._due and self._recorded_until is None:
            self._recorded_until = self._count_steps()
        while self._due and self._recorded_until is not None:
            step, is_whole = self._due[0]
            if step >= self._recorded_until:
                self._due = []
                self._stop_holding()
            elif not self._compare(step, is_whole):
                break
        if insists or len(self._due) > _MOST_UNANSWERED:
            self._give_up()

    def _give_up(self) -> None:
        """Drops the steps that could not be compared, but not those known to be new."""
        until = self._recorded_until
        lost = [step for step, _ in self._due if until is None or step < until]
        has_new, self._due = len(lost) < len(self._due), []
        if lost:
            self._covered.update(lost)
            self._conclude(
                not_checked(
                    f"the steps from {lost[0]} on",
                    "the server did not answer, and any records of them are kept for the next start",
                )
            )
            self._release()
        if has_new:
            self._stop_holding()

    def _compare(self, step: int, is_whole: bool) -> bool:
        """Returns whether the server has answered."""
        parts = [part for held in world.gather(self._held.get(step, [])) for part in held]
        if not (
            found := self._verifier.agreed(lambda: self._history.compare(step, parts, is_whole))
        ):
            return False
        self._verifier.check_repeated(step, found, is_thinned=self._every > 1)
        del self._due[0]
        if found.difference:
            self._branch(step)
            return True
        (self._covered.add if found.is_covered else self._covered.discard)(step)
        self._announce()
        # A covered step stays for now, since it may have another update that the record lacks.
        self._release(before=step + (not found.is_covered))
        return True

    def _compare_state(self, step: int, part: _native.StepRecord | None) -> bool:
        """Returns whether the state may be recorded."""
        parts = [bytes(part)] if part else []
        found = self._verifier.agreed(lambda: self._history.compare(step, parts, False))
        if found and found.difference:
            self._verifier.check_repeated(step, found, is_thinned=self._every > 1)
            self._branch(step)
        return found is not None

    def _take_branch(self, step: int, verifier: Verifier) -> int | None:
        """Opens the history that SEEDBANK_BRANCH names. A restart finds the same one again."""
        origin = f"{self._history.id} {step} {verifier.branch!a}"
        self._open(verifier.agreed(lambda: _native.hash(origin.encode())), step)
        recorded = self._count_steps()
        if self._member == 0:
            is_known = (recorded or 0) > step
            what = "its history is taken up again" if is_known else "a new history begins"
            tell(f"this job is the branch {verifier.branch}, so {what} at step {step}")
        return recorded

    def _branch(self, step: int) -> None:
        self._open(self._verifier.agreed(lambda: secrets.randbits(64)), step)
        self._departures, self._recorded_until, self._due = self._verifier.departures, 0, []
        self._covered = {it for it in self._covered if it < step}
        self._is_announced, self._recorded_verdict = False, None
        self._stop_holding()

    def _open(self, id: int, step: int) -> None:
        self._history.wait_briefly()
        world.gather(None)
        self._verifier.agreed(lambda: self._history.open(id, step))
        self._history.id = id

    def _stop_holding(self) -> None:
        self._is_holding = False
        self._announce()
        self._release()

    def _announce(self) -> None:
        """Records this start. That waits until the resume is under way, for invariant 2."""
        if not self._is_announced and self._member == 0 and self._start:
            start = self.part(self._start[0])
            start.set_start(self._members, self._every, self._start[1], self._logs_from)
            self._history.record(bytes(start))
        self._is_announced = True
        self._record_verdict()
        states, self._states = self._states, []
        for state in states:
            self._history.record(state)

    def _conclude(self, unchecked: Check | None = None) -> None:
        self._verifier.conclude(unchecked)
        self._record_verdict()

    def _record_verdict(self) -> None:
        verdict = self._verifier.verdict if self._is_announced and self._start else None
        if verdict and verdict != self._recorded_verdict and self._member == 0:
            self._recorded_verdict, part = verdict, self.part(0)
            text = verdict.text[:_VERDICT_CHARACTERS].encode(errors="replace").decode()
            part.set_verdict(verdict.outcome, text)
            self._history.record(bytes(part))

    def _release(self, before: float = float("inf")) -> None:
        for step in [it for it in self._held if it < before]:
            for part in self._held.pop(step):
                if step not in self._covered:
                    self._history.record(part)
