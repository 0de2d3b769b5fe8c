"""Reserving from memory, on a state that the server has lent."""

from __future__ import annotations

import multiprocessing.util
import threading
from typing import TYPE_CHECKING, Any

from seedbank import _native
from seedbank._base import checked
from seedbank._base.warning import warn
from seedbank._client.connection import PARTING_SECONDS, Connection
from seedbank._reservation import Reservation
from seedbank.errors import SeedbankError, StaleWorkerError

if TYPE_CHECKING:
    from seedbank._client.generator import GeneratorId


class Lease:
    """Hands out the offsets that `Generator.reserve` would, mostly without asking the server.

    `Generator.lease` makes one. A thread that needs no GIL gives the state back whenever anyone
    else needs it. Once released, in a forked child and after pickling, it makes ordinary calls.
    """

    def __init__(self, connection: Connection, id: GeneratorId, is_held: bool = True) -> None:
        self._connection = connection
        self._id = id
        self._changing = threading.Lock()
        self._loan = _Loan(connection, id) if is_held else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self._connection, self._id, False)

    def __enter__(self) -> Lease:  # noqa: PYI034, since Python 3.10 has no Self
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def reserve(self, count: int, *, alignment: int = 1) -> Reservation:
        """Takes the next `count` offsets. torch needs an `alignment` of 4."""
        loan = self._loan
        if loan is None or self._connection.loss:
            return self._reserve_slowly(count, alignment)
        return loan.lease.try_reserve(count, alignment) or self._reserve_slowly(count, alignment)

    def release(self) -> None:
        """Gives the state back, and waits until the server has stored its offset."""
        if self._own_loan():
            with self._changing:
                loan, self._loan = self._loan, None
            if loan:
                loan.end()

    def _reserve_slowly(self, count: int, alignment: int) -> Reservation:
        count = checked.integer("count", count, least=1)
        alignment = checked.integer("alignment", alignment, bits=32)
        server = self._connection.generators
        if not (loan := self._own_loan()):
            return Reservation(*server.reserve(self._id, (count, alignment, None, False, None)))
        try:
            reservation = loan.lease.reserve(count, alignment)
        except StaleWorkerError:
            if loan.incarnation == server.incarnation:
                raise
            self._follow_the_restore(loan)
            return self.reserve(count, alignment=alignment)
        _warn_of_gaps(loan.lease)
        return reservation

    def _follow_the_restore(self, stale: _Loan) -> None:
        """Leases anew, since a Python run follows its own restores where a Rust one does not."""
        with self._changing:
            if self._loan is stale:
                self._loan = _Loan(self._connection, self._id)
                stale.end()

    def _own_loan(self) -> _Loan | None:
        loan = self._loan
        return loan if loan and not loan.lease.is_inherited else None


class _Loan:
    """Holds a lease within one incarnation of the run, and gives it back at exit at the latest."""

    def __init__(self, connection: Connection, id: GeneratorId) -> None:
        self.incarnation = connection.server.incarnation
        self.lease = connection.generators.lease(id, Reservation)
        # This runs before a job's own server stops, and also when a child of multiprocessing ends.
        self._at_exit = multiprocessing.util.Finalize(self, _part, (self.lease,), exitpriority=20)

    def end(self) -> None:
        self._at_exit.cancel()
        self.lease.release(None)
        _warn_of_gaps(self.lease)


def _part(lease: _native.Lease) -> None:
    try:
        lease.release(PARTING_SECONDS)
    except SeedbankError as cause:
        warn(f"the unused offsets of a lease may be skipped: {cause}")
    _warn_of_gaps(lease)


def _warn_of_gaps(lease: _native.Lease) -> None:
    if skipped := lease.newly_skipped():
        warn(
            f"{skipped} offsets were skipped, since this process was paused or cut off for three "
            "seconds while another needed its lease; none was handed out twice"
        )
