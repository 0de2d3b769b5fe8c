"""What seedbank raises.

A call that the server refuses changes nothing there. Two kinds of error can follow a change:
`UnavailableError`, where the reply may have been lost, and one that this process raises after the
server's part is done, such as an `OverdrawnError` or a restored state that a library will not take.
"""

OUTAGES: dict[str, str] = {}
"""Maps the address of a server that this process hosts to the reason why it is down.

Without it, a caller would see only that the server does not answer.
"""


class SeedbankError(Exception):
    """Every error class of seedbank derives from this one."""

    reason = "INTERNAL"
    """A stable name for the cause, as in gRPC's error details."""


class InvalidArgumentError(SeedbankError, ValueError):
    """A value is missing, malformed or out of range."""

    reason = "INVALID_ARGUMENT"


class NotFoundError(SeedbankError, LookupError):
    """There is no such generator, state index, key, snapshot or GPU, or the key is retired."""

    reason = "NOT_FOUND"


class AlreadyExistsError(SeedbankError):
    """The name, label or key is taken, or the run has another seed."""

    reason = "ALREADY_EXISTS"


class LimitError(SeedbankError):
    """An offset, a device index or a stated limit would be passed."""

    reason = "LIMIT_EXCEEDED"


class StaleWorkerError(SeedbankError):
    """The run was restored or deleted after this process joined it."""

    reason = "STALE_INCARNATION"


class UnavailableError(SeedbankError, ConnectionError):
    """No server answered in time. A change may or may not have happened."""

    reason = "UNAVAILABLE"

    def __init__(self, message: str = "") -> None:
        known = (it for place, it in OUTAGES.items() if place in message and it not in message)
        super().__init__("; ".join([message, *known]))


class AccessError(SeedbankError, PermissionError):
    """The token is missing or unknown, or does not allow the call or the run."""

    reason = "PERMISSION_DENIED"


class CheckpointError(SeedbankError):
    """A checkpoint is damaged, or the members disagree with it or with each other."""

    reason = "CHECKPOINT_MISMATCH"


class MembersMissingError(CheckpointError, TimeoutError):
    """Not every member reached a checkpoint or a restore in time."""

    reason = "MEMBERS_MISSING"


class OverdrawnError(SeedbankError):
    """More offsets were used than had been reserved."""

    reason = "OVERDRAWN"


class ScopeError(SeedbankError, RuntimeError):
    """Scopes overlap without nesting, or something that needs none open was done in one."""

    reason = "SCOPE"


class InexactError(SeedbankError):
    """The job would not give the same results after a crash or on other ranks, or has not."""

    reason = "INEXACT"


class InexactResumeError(InexactError, CheckpointError):
    """The job does not go on as it would have without the crash."""


class SeedbankWarning(UserWarning):
    """Something is lost, or is not exact with your consent.

    `warnings.simplefilter` can turn it into an error.
    """


_KINDS: list[type[SeedbankError]] = [*SeedbankError.__subclasses__(), MembersMissingError]
_CLASSES: dict[str, type[SeedbankError]] = {
    **{kind.reason: kind for kind in _KINDS},
    "GPU": NotFoundError,
    "INVALID_SNAPSHOT": CheckpointError,
    "KEY_RETIRED": NotFoundError,
    "OUT_OF_RANGE": LimitError,
    "RUN_FENCED": CheckpointError,
    "SESSION_EXPIRED": UnavailableError,
    "UNAUTHENTICATED": AccessError,
}


def _from_reason(reason: str, message: str) -> SeedbankError:
    error = _CLASSES.get(reason, SeedbankError)(message)
    error.reason = reason
    return error


def _overdrawn(used: int, reserved: int) -> OverdrawnError:
    return OverdrawnError(
        f"{used} offsets were used, but only {reserved} were reserved; the rest may belong to "
        "another worker"
    )
