"""Leases through Python. tests/service has the protocol's hard cases."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from harness import BINARY, PATIENCE, in_child

import seedbank


@pytest.fixture
def generator(run):
    return run.set_random_seed_generator("g", 7)


def holder(program):
    start = "import seedbank; lease = seedbank.join('job').get_random_seed_generator('g').lease()\n"
    pipes = {name: subprocess.PIPE for name in ("stdin", "stdout", "stderr")}
    return subprocess.Popen([sys.executable, "-uc", start + program], text=True, **pipes)


def test_it_gives_the_reservations_of_ordinary_calls(run, generator):
    plain = run.set_random_seed_generator("plain", 7)
    with generator.lease() as lease:
        for count, alignment in [(5, 1), (5, 4), (np.int64(3), np.int8(7)), (10**6, 0), (2**50, 4)]:
            ours, theirs = (it.reserve(count, alignment=alignment) for it in (lease, plain))
            assert (type(ours), ours, hash(ours)) == (seedbank.Reservation, theirs, hash(theirs))
            assert pickle.loads(pickle.dumps(ours)) == theirs
        for count in (0, -1, 2**64):
            with pytest.raises(seedbank.InvalidArgumentError, match="the count must be"):
                lease.reserve(count)
        with pytest.raises(TypeError):
            lease.reserve(1.5)
    assert lease.reserve(1) == plain.reserve(1)
    assert generator.get_state() == plain.get_state()


def test_threads_share_it(generator):
    taken = []
    with generator.lease() as lease:
        threads = [
            threading.Thread(
                target=lambda: taken.extend([lease.reserve(3).offset for _ in range(5000)])
            )
            for _ in range(3)
        ]
        for thread in threads:
            thread.start()
        while any(it.is_alive() for it in threads):
            assert generator.info().offset % 3 == 0
    assert sorted(taken) == list(range(0, 45000, 3))


def test_a_forked_child_and_a_pickle_get_no_share(generator):
    with generator.lease() as lease:
        assert lease.reserve(1).offset == 0

        def child():
            with lease:
                return lease.reserve(1).offset

        assert in_child(child).result() == 1
        assert lease.reserve(1).offset == 2
        assert pickle.loads(pickle.dumps(lease)).reserve(1).offset == 3
        assert lease.reserve(1).offset == 4


def test_it_answers_without_the_gil(generator, tmp_path):
    with generator.lease() as lease:
        lease.reserve(9)
        # Calls through PyDLL keep the GIL.
        line = f"{BINARY} reserve g --count 1 --run job > {tmp_path}/said"
        assert ctypes.PyDLL(None).system(line.encode()) == 0
        assert "offset  9\n" in (tmp_path / "said").read_text()


def test_it_follows_its_own_runs_restore_and_no_other(run, generator, hosted):
    with generator.lease() as lease:
        lease.reserve(5)
        checkpoint = run.checkpoint("five")
        after = lease.reserve(5)
        run.restore(checkpoint)
        assert lease.reserve(5) == after
        hosted.json("snapshot restore --label five --run job")
        with pytest.raises(seedbank.StaleWorkerError):
            lease.reserve(5)


@pytest.mark.parametrize("ending", ["", "del lease", "raise KeyboardInterrupt"])
def test_a_process_that_ends_gives_it_back(generator, ending):
    _, said = holder(f"lease.reserve(5)\n{ending}").communicate(timeout=PATIENCE)
    assert "Warning" not in said and generator.info().offset == 5


def test_it_is_given_back_before_a_jobs_own_server_stops(tmp_path):
    program = "import seedbank; held = seedbank.join(data_dir='.').default_generator().lease()\n"
    command = [sys.executable, "-W", "error", "-c", program + "print(held.reserve(5).offset)"]
    assert [subprocess.check_output(command, cwd=tmp_path) for _ in range(2)] == [b"0\n", b"5\n"]


def test_a_holder_that_was_paused_is_told_of_the_gap(generator):
    # After the pause, the lease has time to come back before the program looks at it.
    turn = "print(lease.reserve(5).offset)"
    process = holder(f"import os, time; {turn}; input(); time.sleep(0.3); {turn}; os._exit(0)")
    assert process.stdout.readline() == "0\n"
    os.kill(process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    mark = generator.reserve(1).offset
    os.kill(process.pid, signal.SIGCONT)
    printed, said = process.communicate("\n", timeout=PATIENCE)
    assert int(printed) == mark + 1 and f"{mark - 5} offsets were skipped" in said
