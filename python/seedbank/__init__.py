"""Durable random-number state for distributed training. Start with `join`, or `Streams`."""

from seedbank import cuda, sample
from seedbank._base.order import Order
from seedbank._client.checkpoint import Restored
from seedbank._client.generator import Generator, GeneratorInfo
from seedbank._client.lease import Lease
from seedbank._local.dataset import Dataset
from seedbank._local.scope import Scope, derive
from seedbank._local.tracker import RngStatesTracker
from seedbank._native import VERSION as __version__
from seedbank._native import Derived
from seedbank._reservation import Reservation
from seedbank._run import Run, join
from seedbank._state import GeneratorState
from seedbank._stateful import Stateful
from seedbank._steps import Slot, Timeline, slots, steps
from seedbank._streams import Streams
from seedbank.errors import (
    AccessError,
    AlreadyExistsError,
    CheckpointError,
    InexactError,
    InvalidArgumentError,
    LimitError,
    MembersMissingError,
    NotFoundError,
    OverdrawnError,
    ScopeError,
    SeedbankError,
    SeedbankWarning,
    StaleWorkerError,
    UnavailableError,
)

__all__ = [
    "AccessError",
    "AlreadyExistsError",
    "CheckpointError",
    "Dataset",
    "Derived",
    "Generator",
    "GeneratorInfo",
    "GeneratorState",
    "InexactError",
    "InvalidArgumentError",
    "Lease",
    "LimitError",
    "MembersMissingError",
    "NotFoundError",
    "Order",
    "OverdrawnError",
    "Reservation",
    "Restored",
    "RngStatesTracker",
    "Run",
    "Scope",
    "ScopeError",
    "SeedbankError",
    "SeedbankWarning",
    "Slot",
    "StaleWorkerError",
    "Stateful",
    "Streams",
    "Timeline",
    "UnavailableError",
    "__version__",
    "cuda",
    "derive",
    "join",
    "sample",
    "slots",
    "steps",
]
