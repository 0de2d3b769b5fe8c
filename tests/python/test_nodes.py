"""A member that is restored on a node with another label."""

import pytest

import seedbank

REMEDY = "was on the node 'node1'.*now on 'node7'.*node='node1'"


def on(node, **more):
    return seedbank.join("job", node=node, **more)


def next_range(run):
    reserved = run.default_generator("cuda:0").reserve(8)
    return reserved.seed, reserved.offset


@pytest.fixture
def used(run):
    """A checkpoint in which the device has drawn, and the range that it got next."""
    next_range(first := on("node1"))
    return first.checkpoint("c"), next_range(first)


def test_the_restore_is_refused_and_its_remedy_works(used):
    moved = on("node7")
    for call in (lambda: moved.restore(used[0]), lambda: next_range(moved)):
        with pytest.raises(seedbank.InexactError, match=REMEDY):
            call()
    (back := on("node1")).restore(used[0])
    assert next_range(back) == used[1]


def test_a_job_that_has_used_no_device_moves_freely_until_it_does(run):
    (moved := on("node7")).restore(on("node1").checkpoint("c"))
    later = moved.checkpoint("d")
    (moved := on("node7")).restore(later)
    moved.default_generator("cuda:0", node="node1").reserve(8)
    for call in (lambda: next_range(moved), lambda: seedbank.cuda.manual_seed_all(1)):
        with pytest.raises(seedbank.InexactError, match=REMEDY):
            call()


def test_a_handle_from_before_the_restore_counts_as_a_use(run):
    saved = on("node1").checkpoint("c")
    (moved := on("node7")).default_generator("cuda:0")
    with pytest.raises(seedbank.InexactError, match=REMEDY):
        moved.restore(saved)


def test_with_consent_it_is_warned_of_once(used):
    with pytest.warns(seedbank.SeedbankWarning, match=REMEDY):
        (moved := on("node7", exact=False)).restore(used[0])
    assert next_range(moved)[1] == 0
    on("node7").restore(moved.checkpoint("d"))


def test_a_branch_may_move_once(used, monkeypatch):
    monkeypatch.setenv("SEEDBANK_BRANCH", "moved")
    (moved := on("node7")).restore(used[0])
    next_range(moved)
    later = moved.checkpoint("d")
    with pytest.raises(seedbank.InexactError, match="was on the node 'node7'"):
        on("node8").restore(later)
