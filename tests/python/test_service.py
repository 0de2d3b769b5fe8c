"""The service from Python."""

import os
import pickle
import pty
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
import torch
from harness import BINARY, PATIENCE, assert_same_bits, in_child

import seedbank
from seedbank import GeneratorState, sample


def test_a_generator_keeps_step_with_paddles(run):
    ours, theirs = run.set_random_seed_generator("g", 42), paddle.seed(42)
    assert (ours.initial_seed(), ours.random()) == (theirs.initial_seed(), theirs.random())
    scalars = [paddle.to_tensor(2), torch.tensor([3]), np.int64(4)]
    for shape in [[2, 3, 4], scalars, paddle.to_tensor([2, 3, 4]), torch.tensor([2, 3, 4])]:
        expected = paddle.randint(-5, 9, [2, 3, 4], "int32").numpy()
        assert_same_bits(ours.randint(-5, 9, shape, paddle.int32), expected)

    assert ours.register_state_index(theirs.get_state()) == ours.get_state_index() == 1
    assert ours.random() == theirs.random()
    theirs.set_state(ours.at_state_index(0).get_state().to_paddle())
    ours.set_state_index(0)
    assert ours.random() == theirs.random()
    assert ours.manual_seed(-1).get_state() == GeneratorState(2**64 - 1)
    assert ours.seed() == ours.info().seed != 2**64 - 1


def test_reservations_and_snapshots(run, tmp_path):
    noise = run.set_random_seed_generator("noise", 7)
    assert noise.reserve(5, alignment=4) == seedbank.Reservation(7, 0, 8)
    laid_out = noise.reserve_keys({"s1/b": 2, "s1/a": 3})
    assert noise.reserve(3, key="s1/a", existing_only=True) == laid_out["s1/a"]
    assert laid_out["s1/a"].offset == 10
    run.create_snapshot("here")
    run.save_snapshot(tmp_path / "here.json")
    assert noise.retire_keys("s1/") == 2
    for source in [{"label": "here"}, {"file": tmp_path / "here.json"}]:
        assert run.restore_snapshot(**source).startswith("before-restore-")
        assert noise.reserve(1).offset == 13
    run.delete_snapshot("here")
    assert run.list_snapshots() == ["before-restore-1", "before-restore-2"]
    assert [(it.name, it.key_count) for it in run.list_generators()] == [("noise", 2)]


def test_each_failure_has_its_class(run, server):
    noise = run.set_random_seed_generator("noise", 7)
    noise.reserve(2**64 - 2)
    for kind, cause, call in [
        (seedbank.AlreadyExistsError, "root seed 1234, not 5", lambda: seedbank.join("job", 5)),
        (
            seedbank.AlreadyExistsError,
            "seed 7",
            lambda: run.set_random_seed_generator("noise", 8, exist_ok=True),
        ),
        (
            seedbank.NotFoundError,
            "set_random_seed_generator",
            lambda: run.get_random_seed_generator("no"),
        ),
        (seedbank.LimitError, "2\\^64", lambda: noise.reserve(2)),
        (ValueError, "count must be from 1", lambda: noise.reserve(-1)),
        (ValueError, "seed", lambda: noise.manual_seed(2**64)),
        (ValueError, "less than high", lambda: noise.randint(3, 3)),
        (ValueError, "dimension", lambda: noise.randint(3, shape=[2.0])),
        (ValueError, "16 bytes", lambda: noise.set_state(torch.zeros(100, dtype=torch.uint8))),
        (ValueError, "multiple of 4", lambda: GeneratorState(1, 2).to_torch()),
        (ValueError, "seed of 0", lambda: sample.randint(0, 5, seed=0)),
        (ValueError, "NumPy seed", lambda: sample.random_gaussian(3, seed=2**32)),
    ]:
        with pytest.raises(kind, match=cause) as raised:
            call()
        assert pickle.loads(pickle.dumps(raised.value)).reason == raised.value.reason
    server.kill()
    with pytest.raises(seedbank.UnavailableError, match="cannot reach"):
        seedbank.join("job")


def test_samples_are_the_command_lines(cli):
    for line, ours in {
        "sample randint --low -3 --high 9 --seed 5 --engine minstd --shape 2,3": sample.randint(
            -3, 9, (2, 3), seed=5, engine="minstd"
        ),
        "sample laplace --miu 1 --sigma 2 --seed 5 --shape 0,3": sample.random_state(
            "laplace", 1, 2, (0, 3), seed=5
        ),
        "sample gaussian --seed 5 --shape 99999 --function mixed --epsilon auto --dtype float32": sample.random_gaussian(
            99999, epsilon="auto", seed=5, function="mixed", dtype=np.float32
        ),
        "fill uniform --seed 5 --offset 3 --subsequence 2 --shape '()' --dtype float64": sample.fill(
            "uniform", (), seed=5, offset=3, subsequence=2, dtype=torch.float64
        ),
        "fill normal --seed 5 --offset 8 --count 5000 --sm-count 2 --max-threads-per-sm 256": seedbank.Reservation(
            5, 8, 12
        ).fill("normal", 5000, gpu_model=(2, 256)),
    }.items():
        assert_same_bits(ours, cli.array(line))
        assert ours.flags.writeable
    assert sample.launch_increment(5000, (2, 256)) == 12
    with pytest.raises(seedbank.OverdrawnError, match="9 offsets were used, but only 8"):
        seedbank.Reservation(5, 0, 8).fill("u32", 9)


def test_threads_and_forked_children_never_share_a_reservation(run):
    noise = run.set_random_seed_generator("noise", 7)

    def take():
        sample.fill("u32", 10**6, seed=1, offset=0)
        return [noise.reserve(3).offset for _ in range(50)]

    taken = take()
    with ThreadPoolExecutor(4) as threads:
        in_threads = [threads.submit(take) for _ in range(4)]
        children = [in_child(take) for _ in range(3)]
        taken += [offset for it in in_threads + children for offset in it.result()]
    taken += [pickle.loads(pickle.dumps(noise)).reserve(3).offset]
    assert sorted(taken) == list(range(0, 3 * 401, 3))


def test_a_call_lets_other_threads_run_and_ends_on_ctrl_c(run, server):
    noise = run.set_random_seed_generator("noise", 7)
    server.halt()
    # A shell makes its background jobs ignore the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # This can only fire if the call below has let go of the GIL.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        noise.random()
    server.process.send_signal(signal.SIGCONT)
    assert noise.reserve(1).offset == 0


def test_the_package_needs_neither_torch_nor_paddle(server):
    program = """if True:
        import sys
        sys.modules["torch"] = sys.modules["paddle"] = None
        import random, seedbank
        run = seedbank.join("bare", 1)
        with run.scope("s"):
            random.random()
        run.restore(run.checkpoint("c"))
        assert "numpy" not in sys.modules
    """
    environment = os.environ | {"SEEDBANK_ENDPOINT": server.endpoint}
    subprocess.run([sys.executable, "-W", "error", "-c", program], env=environment, check=True)


def test_the_wheels_command_serves_and_stops_on_ctrl_c(tmp_path):
    command = [
        os.path.join(os.path.dirname(sys.executable), "seedbank"),
        "serve",
        "--listen",
        "127.0.0.1:0",
    ]
    server = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    assert "listening" in server.stderr.readline()
    server.send_signal(signal.SIGINT)
    assert server.wait(PATIENCE) == 0


def test_on_a_terminal_deleting_a_run_asks_first(hosted):
    def runs_after(typed, *flags):
        hosted.json("generator create g --seed 1 --exist-ok")
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed)
        streams = {"stdin": terminal, "stderr": terminal, "env": hosted.environment}
        subprocess.run([BINARY, "run", "delete", *flags], **streams, timeout=PATIENCE, check=False)
        os.close(keyboard), os.close(terminal)
        return len(hosted.json("run list")["runs"])

    assert [runs_after(it) for it in (b"\n", b"\x04", b"no\n", b" Y\n")] == [1, 1, 1, 0]
    assert runs_after(b"", "--yes") == 0


def test_a_fill_goes_into_an_array_that_exists_or_leaves_it_alone():
    start, out = {"seed": 5, "offset": 3}, np.zeros((3, 700), np.float32)
    assert sample.fill("normal", (3, 700), **start, out=out) is out
    assert_same_bits(out, sample.fill("normal", (3, 700), **start))
    frozen = np.zeros((2, 2), np.float32)
    frozen.flags.writeable = False
    for wrong, cause in [
        (np.zeros((2, 2)), "float64"),
        (np.zeros((2, 2), ">f4"), ">f4"),
        (np.zeros(4, np.float32), r"\(4,\)"),
        (np.zeros((2, 2), np.float32).T, "contiguous"),
        (frozen, "writeable"),
        ([[0, 0], [0, 0]], "list"),
    ]:
        with pytest.raises(seedbank.InvalidArgumentError, match=cause):
            seedbank.Reservation(5, 0, 4).fill("uniform", (2, 2), out=wrong)
        assert not np.any(wrong)
