"""Collective checkpoints and restores, with each member in a process of its own."""

import contextlib
import io
import os
import pickle
import random
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
import torch
from harness import draws, eventually, in_child
from ranks import assert_one, on_ranks

import seedbank

HTTP2_SETTINGS = 4


def as_members(count, work):
    """What `work(run)` returns or raises in each member, with the warnings that it gave."""

    def member(index):
        for seed in (torch.manual_seed, paddle.seed, np.random.seed, random.seed):
            seed(random.SystemRandom().getrandbits(32))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", seedbank.SeedbankWarning)
            try:
                outcome = work(seedbank.join("job", 1234, member=index, members=count))
            except seedbank.SeedbankError as error:
                outcome = error
        return outcome, [
            str(it.message) for it in caught if it.category is seedbank.SeedbankWarning
        ]

    children = [in_child(lambda index=index: member(index)) for index in range(count)]
    return tuple(map(list, zip(*(child.result() for child in children))))


def register_all(run):
    private = torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()
    private[0].seed()
    for name, generator in zip("abcd", private):
        run.register(name, generator)

    def draw():
        first = torch.rand(1, generator=private[0]).item()
        return (
            *draws(),
            first,
            private[1].integers(2**32, dtype="u4"),
            private[2].normal(),
            private[3].gauss(0, 1),
        )

    return draw


def take(run):
    draw = register_all(run)
    draw()
    return run.checkpoint("step-1"), draw()


def test_every_member_gets_its_own_states_back_from_an_emptied_server(run, server):
    run.set_random_seed_generator("noise", 7).reserve(10)
    (first, *others), _ = as_members(3, take)
    assert [checkpoint for checkpoint, _ in others] == [None, None]
    file = io.BytesIO()
    torch.save({"rng": first[0]}, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["rng"]
    server.kill()
    server.start(emptied=True)

    def resume(run):
        draw = register_all(run)
        restored = run.restore(saved if run.member < 2 else "step-1")
        return draw(), restored.resized, run.incarnation

    outcomes, warned = as_members(3, resume)
    assert [it[:2] for it in outcomes] == [(it[1], False) for it in (first, *others)]
    assert warned == [[], [], []]
    after = seedbank.join("job")
    assert {it[2] for it in outcomes} == {after.incarnation}
    assert after.get_random_seed_generator("noise").reserve(1).offset == 10
    assert after.list_snapshots() == ["before-restore-1"]


def test_a_process_that_outlived_the_servers_data_may_restore_but_a_stale_one_may_not(run, server):
    saved, expected = take(run)
    server.kill()
    server.start(emptied=True)
    stale = pickle.loads(pickle.dumps(run))
    run.restore(saved)
    assert draws() == expected[:4]
    with pytest.raises(seedbank.StaleWorkerError):
        stale.restore(saved)


def test_a_resize_is_an_error_unless_the_states_may_be_derived(run):
    as_members(2, take)

    def resume(run, on_resize="derive"):
        draw = register_all(run)
        restored = run.restore("step-1", on_resize=on_resize)
        assert (restored.resized, restored.saved_members) == (True, 2)
        return draw()

    refused, _ = as_members(3, lambda run: resume(run, "derive" if run.member else "error"))
    assert all("states of 2 members, and the job has 3" in str(it) for it in refused)
    forgetful, _ = as_members(3, lambda run: run.restore("step-1", on_resize="derive"))
    assert "which no member has registered" in str(forgetful[0])
    assert run.list_snapshots() == ["step-1"]
    three, four = as_members(3, resume)[0], as_members(4, resume)[0]
    assert three == four[:3]
    assert all(len(set(stream)) == 4 for stream in zip(*four))


def test_a_refused_restore_changes_nothing_and_tells_every_member_why(run):
    as_members(2, take)
    as_members(2, lambda run: run.checkpoint("bare"))

    def with_extra(run):
        run.member and run.register("extra", random.Random())
        run.restore("bare")

    for work, cause in [
        (
            lambda run: run.restore(["step-1", "bare"][run.member]),
            'member 1 brought the label "bare"',
        ),
        (
            lambda run: run.restore("step-1"),
            'has "numpy.PCG64/b" for member 0, which has not registered',
        ),
        (with_extra, 'member 1 has registered "random/extra", which is missing'),
    ]:
        for error in as_members(2, work)[0]:
            assert isinstance(error, seedbank.CheckpointError) and cause in str(error)
    assert run.list_snapshots() == ["step-1", "bare"]


def test_a_numpy_generator_of_another_kind_is_refused_before_anything_changes(run):
    run.register("a", np.random.default_rng(1))
    run.checkpoint("c")
    other = seedbank.join("job")
    other.register("a", np.random.RandomState(1))
    with pytest.raises(seedbank.CheckpointError, match="numpy.RandomState.MT19937/a"):
        other.restore("c")
    assert run.list_snapshots() == ["c"]


def test_a_damaged_or_foreign_checkpoint_is_refused(run):
    saved = run.checkpoint("c")
    for checkpoint, cause in [
        (saved | {"snapshot": saved["snapshot"].replace('"1234"', '"1235"')}, "altered"),
        (saved | {"format_version": 2}, "newer format"),
        (None, "gave member 0"),
        ({"rng": saved}, "gave member 0"),
        ("absent", "no snapshot"),
    ]:
        with pytest.raises(seedbank.SeedbankError, match=cause):
            run.restore(checkpoint)
    with pytest.raises(seedbank.ScopeError), run.scope("s"):
        run.checkpoint("inside")


def test_a_deadline_names_the_missing_and_leaves_no_snapshot(run):
    with pytest.raises(seedbank.MembersMissingError, match="members 0, 1, 3-5 of 6 did not arrive"):
        seedbank.join("job", member=2, members=6).checkpoint("c", timeout=0.05)
    assert run.list_snapshots() == []


def test_members_that_share_a_distinct_stream_are_reported(run):
    def work(run):
        torch.manual_seed(run.member // 2)
        np.random.seed(0)
        run.register("loader", random.Random(run.member % 2), distinct=True)
        return run.checkpoint("c", distinct=["torch"])

    _, warned = as_members(3, work)
    message = "members {} hold the same state for {!r}, which should be distinct".format
    loader, default = message([0, 2], "random/loader"), message([0, 1], "torch")
    assert warned == [[loader, default], [default], [loader]]


def test_the_last_few_are_kept_and_a_label_from_before_a_restore_is_replaced(run):
    run.create_snapshot("by hand")
    for step in range(8, 13):
        run.checkpoint(f"step-{step}")
    assert run.list_snapshots() == ["by hand", "step-10", "step-11", "step-12"]
    with pytest.raises(seedbank.AlreadyExistsError):
        run.checkpoint("step-12")
    run.restore("step-10")
    run.checkpoint("step-11", keep=2)
    assert run.list_snapshots() == ["by hand", "step-10", "before-restore-1", "step-11"]


def test_other_hardware_and_versions_are_named(run, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(np, "__version__", "1.26.4")
        elsewhere.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
        saved = run.checkpoint("c")
    with pytest.warns(seedbank.SeedbankWarning) as caught:
        differences = run.restore(saved).differences
    assert [it.partition(",")[0] for it in differences] == [
        "numpy was 1.26.4",
        "torch.cpu was SVE256",
    ]
    assert len(caught) == 2


def test_the_paddle_tracker_draws_as_fleets_does(run):
    from paddle.distributed.fleet.layers.mpu.random import RNGStatesTracker

    def story(tracker):
        paddle.seed(1)
        tracker.add("model_parallel_rng", 5)
        drawn = []
        for _ in range(2):
            saved = tracker.get_states_tracker()
            with tracker.rng_state():
                drawn.append(paddle.rand([1]).item())
            drawn.append(paddle.rand([1]).item())
        tracker.set_states_tracker(saved)
        with tracker.rng_state():
            return [*drawn, paddle.rand([1]).item()]

    assert story(run.paddle_tracker()) == in_child(lambda: story(RNGStatesTracker())).result()


def test_fleets_recompute_rewinds_our_tracker(run):
    from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
    from paddle.distributed.fleet.utils import recompute

    def layer(x):
        with get_rng_state_tracker().rng_state():
            return paddle.nn.functional.dropout(x * x, 0.5)

    run.paddle_tracker().add("model_parallel_rng", 5)
    assert get_rng_state_tracker() is run.paddle_tracker()
    x = paddle.ones([99])
    x.stop_gradient = False
    y = recompute(layer, x)
    y.sum().backward()
    assert x.grad.tolist() == (2 * y).tolist()


def test_a_trackers_states_travel_with_the_checkpoint(run):
    def draw(run):
        with run.torch_tracker().fork():
            return torch.rand(1).item()

    def first_life(run):
        run.torch_tracker().add("model-parallel-rng", 2718 + run.member, distinct=True)
        with pytest.raises(ValueError, match="already exists"):
            run.torch_tracker().add("other", 2718 + run.member)
        first = draw(run)
        run.checkpoint("c")
        return first, draw(run)

    expected = [
        tuple(torch.rand(2, generator=torch.Generator().manual_seed(2718 + it)).tolist())
        for it in range(2)
    ]
    assert as_members(2, first_life) == (expected, [[], []])
    assert as_members(2, lambda run: run.restore("c") and draw(run))[0] == [
        it[1] for it in expected
    ]


def test_a_resize_from_a_label_that_comes_again_gives_new_streams(run, server):
    def life(saved):
        def work(run):
            saved and run.restore(saved, on_resize="derive")
            return draws(), run.checkpoint("latest")

        return work

    saved, first_draws = None, []
    for members in (1, 2, 3, 2):
        ((drawn, saved), *_), warned = as_members(members, life(saved))
        assert not any(warned)
        first_draws.append(drawn)
        server.kill()
        server.start(emptied=True)
    assert all(len(set(library)) == 4 for library in zip(*first_draws))
    # The first resize from a label has the bits that the manual gives.
    reference = random.Random()
    words = np.frombuffer(seedbank.derive(1234, "resize/random", "latest", 0).mt19937(), "<u4")
    reference.setstate((3, (*words.tolist(), 624), None))
    assert first_draws[1][3] == reference.gauss(0, 1)


def test_streams_that_members_shared_stay_shared_or_are_warned_of(run):
    def first_life(run):
        torch.manual_seed(5)
        run.checkpoint("all")
        np.random.seed(run.member // 2)
        run.checkpoint("pairs")
        return torch.rand(1).item()

    def resume(label, policy):
        return as_members(3, lambda run: run.restore(label, on_resize=policy) and draws())

    [expected, *_], _ = as_members(4, first_life)
    kept, warned = resume("all", "keep_shared")
    torch_draws, *others = zip(*kept)
    assert (set(torch_draws), [len(set(it)) for it in others]) == ({expected}, [3, 3, 3])
    assert not any(warned)
    parted, [[warning], [], []] = resume("all", "derive")
    assert len({it[0] for it in parted}) == 3
    assert "all members shared ['torch']" in warning and "keep_shared" in warning
    _, [[warning], [], []] = resume("pairs", "keep_shared")
    assert "groups of members shared ['numpy']" in warning


def test_the_checkpoints_of_an_abandoned_history_are_the_first_to_go(run):
    def kept():
        return [it for it in run.list_snapshots() if not it.startswith("before")]

    for label in "abcd":
        run.checkpoint(label, keep=None)
    run.restore("b")
    run.checkpoint("e", keep=4)
    assert kept() == ["a", "b", "d", "e"]
    run.restore("d")
    run.checkpoint("f", keep=4)
    assert kept() == ["a", "b", "d", "f"]


def test_a_killed_members_seat_is_free_though_its_loader_worker_lives_on(run):
    def is_seated():
        with pytest.raises(seedbank.CheckpointError) as refusal:
            seedbank.join("job", member=1, members=3).checkpoint("c", timeout=0)
        return not isinstance(refusal.value, seedbank.MembersMissingError)

    def member():
        own = seedbank.join("job", member=0, members=2)
        if os.fork() == 0:
            os.close(release), os.read(held, 1), os._exit(0)
        while True:
            with contextlib.suppress(seedbank.CheckpointError):
                own.checkpoint("c")

    held, release = os.pipe()
    killed = in_child(member)
    eventually(is_seated)
    killed.process.kill()
    # The server's own pings would take 20 seconds or more to notice.
    eventually(lambda: not is_seated(), patience=10)
    os.close(held), os.close(release)


def address_of(server):
    host, port = server.endpoint.rsplit(":", 1)
    return host, int(port)


def test_a_users_own_socket_to_the_server_works_in_a_forked_child(run, server):
    def greet():
        own.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        return own.recv(9, socket.MSG_WAITALL)

    with socket.create_connection(address_of(server)) as own:
        frame = in_child(greet).result()
    assert frame[3] == HTTP2_SETTINGS


def test_children_forked_while_connections_come_and_go_get_none_and_lose_no_file(run, server):
    def is_to_server(descriptor):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as copy,
        ):
            return copy.getpeername() == address_of(server)

    def status_of_a_child(_):
        seedbank.join("job").close()
        # This may take the number of a socket that has just been closed.
        with open(__file__, "rb") as file:
            if (child := os.fork()) == 0:
                with contextlib.suppress(BaseException):
                    has_connection = any(map(is_to_server, os.listdir("/proc/self/fd")))
                    os._exit(1 if has_connection else 0 if file.read(1) else 2)
                os._exit(3)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(status_of_a_child, range(60))) == {0}


def test_a_join_before_the_process_group_is_reported(run):
    assert_one(
        on_ranks(2, lambda: torch.distributed.get_rank() or run.checkpoint("c"))[1], "group has 2"
    )
