"""Running a function as each rank of a gloo job. The ranks are forks, which start at once."""

import logging.handlers
import os
import socket
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # Every rank's optimizer would otherwise take seconds to import it.
import torch.distributed as dist
from fates import die, digest  # noqa: F401
from harness import PATIENCE, in_child

import seedbank
from seedbank._base import world


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def on_ranks(count, work):
    """Each rank's result or SeedbankError, and the SeedbankWarnings of them all."""
    port = free_port()

    def rank(index):
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"
        if count > 1:
            launcher = {"RANK": index, "LOCAL_RANK": index, "MASTER_PORT": port}
            launcher |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
            launcher |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "test"}
            os.environ.update({name: str(value) for name, value in launcher.items()})
            dist.init_process_group("gloo", timeout=timedelta(seconds=PATIENCE))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", seedbank.SeedbankWarning)
            try:
                outcome = work()
            except seedbank.SeedbankError as error:
                outcome = error
            except Exception:  # noqa: BLE001
                return traceback.format_exc(), None, []
        if count > 1 and not isinstance(outcome, Exception):
            dist.barrier()
        ours = [str(it.message) for it in caught if it.category is seedbank.SeedbankWarning]
        return None, outcome, ours

    children = [in_child(lambda index=index: rank(index)) for index in range(count)]
    try:
        crashes, outcomes, warned = zip(*(child.result() for child in children))
    finally:
        for child in children:
            child.process.kill()
    assert not any(crashes), "\n".join(filter(None, crashes))
    return list(outcomes), [message for messages in warned for message in messages]


def agreed(count, work):
    """The result that all ranks give, without a warning."""
    outcomes, warned = on_ranks(count, work)
    assert not warned, warned
    assert not isinstance(outcomes[0], Exception), outcomes[0]
    assert outcomes == outcomes[:1] * count
    return outcomes[0]


def killed(count, work):
    """`work` must call `die`."""
    with pytest.raises(EOFError):
        on_ranks(count, work)


def refusal(count, work):
    """What all ranks are stopped with."""
    outcomes, warned = on_ranks(count, work)
    assert all(isinstance(it, seedbank.InexactError) for it in outcomes) and not warned, outcomes
    return str(outcomes[0])


def assert_refused_unless_accepted(count, work, cause):
    assert cause in refusal(count, work)
    outcomes, warned = on_ranks(count, lambda: os.environ.update(SEEDBANK_EXACT="0") or work())
    assert outcomes == outcomes[:1] * count and isinstance(outcomes[0], str), outcomes
    assert_one(warned, cause)


def with_log(work):
    """Makes `work` also return the lines that rank 0 has logged."""

    def logging_work():
        handler = logging.handlers.BufferingHandler(1000)
        logging.getLogger("seedbank").addHandler(handler)
        return work(), world.broadcast([it.getMessage() for it in handler.buffer])

    return logging_work


def assert_one(messages, *parts):
    assert len(messages) == 1 and all(part in messages[0] for part in parts), messages
