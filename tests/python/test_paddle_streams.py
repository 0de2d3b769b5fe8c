"""Checkpoints of the streams that Paddle keeps by name. Those last as long as their process."""

import subprocess
import sys
import warnings

import paddle
import pytest
from harness import in_child
from paddle.distributed.auto_parallel import random as auto
from paddle.framework.random import get_random_seed_generator, set_random_seed_generator

import seedbank


def named():
    set_random_seed_generator("attention", 5)
    return lambda: get_random_seed_generator("attention").random()


def auto_parallel():
    """Does what `shard_tensor` does for a parameter that is initialized lazily."""
    mesh, placements = paddle.distributed.ProcessMesh([0, 1]), [paddle.distributed.Shard(0)]
    name = auto.determinate_rng(0, process_mesh=mesh, placements=placements)

    def draw():
        with auto.rng_state(name):
            return paddle.rand([1]).item()

    return draw


def auto_parallel_compiled():
    """Does what the static engine does for a dropout."""
    auto.parallel_manual_seed(9), paddle.enable_static()
    name = auto.determinate_rng(0, [0], paddle.distributed.ProcessMesh([0, 1]))
    auto.init_auto_parallel_rng()
    return lambda: paddle.base.core.get_random_seed_generator(name).random()


@pytest.mark.parametrize("made", ["before the restore", "after it", "after the next checkpoint"])
@pytest.mark.parametrize("make", [named, auto_parallel, auto_parallel_compiled])
def test_a_stream_goes_on_where_it_was(run, make, made):
    def unbroken():
        draw = make()
        draw()
        return run.checkpoint("c"), [draw(), draw()]

    def passing_on():
        (own := seedbank.join("job")).restore(saved)
        return own.checkpoint("d")

    def resumed():
        draw = make() if made == "before the restore" else None
        seedbank.join("job").restore(saved)
        draw = draw or make()
        return [draw(), draw()]

    saved, expected = in_child(unbroken).result()
    if made == "after the next checkpoint":
        saved = in_child(passing_on).result()
    assert in_child(resumed).result() == expected


def test_a_fresh_start_drops_a_state_that_waits(run):
    def save():
        return named()(), run.checkpoint("c")

    def start_again():
        seedbank.join("job").restore(saved)
        seedbank.join("job", fresh=True)
        return named()()

    first, saved = in_child(save).result()
    assert in_child(start_again).result() == first


def test_one_that_the_checkpoint_lacks_is_warned_of_unless_it_is_registered(run):
    def story():
        named(), run.register("mine", get_random_seed_generator("attention"))
        saved = run.checkpoint("c")
        set_random_seed_generator("later", 6)
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            return run.restore(saved).differences, "paddle.named/" in saved["snapshot"]

    lack = "paddle.named/later was not in use at the checkpoint, and is left as it is"
    assert in_child(story).result() == ((lack,), False)


def test_paddle_may_be_imported_after_seedbank(run):
    script = """
import sys, seedbank
assert "paddle" not in sys.modules
import paddle
paddle.framework.random.set_random_seed_generator("attention", 5)
assert "paddle.named/attention" in seedbank.join("job").checkpoint("c")["snapshot"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
