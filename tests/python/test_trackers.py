"""Our trackers in the place of Megatron's and Paddle fleet's. `test_checkpoints.py` saves them."""

import contextlib
import functools
import importlib

import paddle
import pytest
import torch
from harness import in_child

import seedbank


def draw():
    return torch.rand(1).item()


def stream(seed, count):
    return torch.rand(count, generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.mark.parametrize("between", ["nothing", "a fork", "a scope"])
def test_a_nested_fork_of_one_name_goes_on_with_its_stream(run, between):
    tracker = run.torch_tracker()
    tracker.add("a", 1), tracker.add("b", 2)
    middle = {
        "nothing": contextlib.nullcontext(),
        "a fork": tracker.fork("b"),
        "a scope": run.scope("s"),
    }
    with tracker.fork("a"):
        drawn = [draw()]
        with middle[between], tracker.fork("a"):
            drawn.append(draw())
        drawn.append(draw())
    with tracker.fork("a"):
        assert [*drawn, draw()] == stream(1, 4)


@pytest.fixture(scope="module")
def megatron():
    with pytest.MonkeyPatch.context() as patch:
        # megatron-core 0.16 imports a name that torch has since made private.
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        return importlib.import_module("megatron.core.tensor_parallel.random")


def with_megatron(megatron, story):
    """In a child, where the CPU's generator stands in for the GPU's that Megatron's code reads."""

    def work():
        torch.cuda.get_rng_state = torch.get_rng_state
        torch.cuda.manual_seed = torch.default_generator.manual_seed
        megatron._set_cuda_rng_state = lambda state, graph_safe=False: torch.set_rng_state(
            state.get_state() if graph_safe else state
        )
        megatron._get_cuda_rng_state = lambda clone=False, graph_safe=False: (
            torch.default_generator.clone_state() if graph_safe else torch.get_rng_state()
        )
        megatron._CUDA_RNG_STATE_TRACKER, megatron._CUDA_RNG_STATE_TRACKER_INITIALIZED = None, False
        seed = functools.partial(
            megatron.model_parallel_cuda_manual_seed, tp_rank=0, ep_rank=0, etp_rank=0
        )
        return story(seed)

    return in_child(work).result()


def forked(tracker):
    with tracker.fork():
        return draw()


def test_those_who_hold_megatrons_first_tracker_draw_from_ours(run, megatron):
    def story(seed):
        seed(1)
        first = megatron.get_cuda_rng_tracker()
        drawn = [forked(first)]
        ours = run.torch_tracker()
        drawn += [forked(first), forked(ours), forked(megatron.get_cuda_rng_tracker())]
        saved = run.checkpoint("c")
        forked(ours), run.restore(saved)
        return [*drawn, forked(first)], set(ours.states_) == set(first.states_), ours.seeds_

    assert with_megatron(megatron, story) == (stream(2719, 5), True, {1, 2719, 1025})


@pytest.mark.parametrize(
    "options",
    [{}, {"force_reset_rng": True}, {"use_cudagraphable_rng": True}],
    ids=str,
)
def test_checkpoints_follow_megatron_when_it_makes_a_new_tracker(run, megatron, options):
    def story(seed):
        ours = run.torch_tracker()
        if "force_reset_rng" in options:
            seed(7)
        seed(1, **options)
        theirs = megatron.get_cuda_rng_tracker()
        drawn = [forked(theirs), forked(ours)]
        saved = run.checkpoint("c")
        forked(theirs), run.restore(saved)
        is_for_graphs = megatron.is_graph_safe_cuda_rng_tracker(theirs)
        return [*drawn, forked(theirs)], is_for_graphs, len(megatron.get_all_rng_states() or ())

    is_for_graphs = "use_cudagraphable_rng" in options
    assert with_megatron(megatron, story) == (stream(2719, 3), is_for_graphs, 3 * is_for_graphs)


def test_megatrons_recompute_rewinds_our_tracker(run, megatron):
    def story(seed):
        def layer(x):
            with megatron.get_cuda_rng_tracker().fork():
                return torch.nn.functional.dropout(x * x, 0.5)

        run.torch_tracker(), seed(1)
        x = torch.ones(99, requires_grad=True)
        y = megatron.checkpoint(layer, False, x)
        y.sum().backward()
        return torch.equal(x.grad, 2 * y)

    assert with_megatron(megatron, story)


def test_what_paddlenlps_trainer_does_with_a_tracker(run):
    from paddle.distributed.fleet.layers.mpu import random as fleet

    def story(install):
        fleet.RNG_STATE_TRACKER = first = fleet.RNGStatesTracker()
        first.add("model_parallel_rng", 4)
        install()
        tracker, drawn = fleet.get_rng_state_tracker(), []
        for name, seed in [("global_seed", 4), ("local_seed", 5), ("local_seed", 6)]:
            if name not in tracker.states_ and seed not in tracker.seeds_:
                tracker.add(name, seed)
        saved = tracker.get_states_tracker()
        del saved["model_parallel_rng"]
        for holder in (tracker, first):
            for name in tracker.states_:
                with holder.rng_state(name):
                    drawn.append((name, paddle.rand([1]).item()))
            tracker.set_states_tracker(saved)
        return drawn

    stock = in_child(lambda: story(lambda: None)).result()
    assert in_child(lambda: story(run.paddle_tracker)).result() == stock and len(stock) == 4


def beside_fleets(run, story):
    """What `story(tracker)` returns with fleet's own tracker, and then with ours."""
    from paddle.distributed.fleet.layers.mpu import random as fleet

    def work(install):
        fleet.RNG_STATE_TRACKER = fleet.RNGStatesTracker()
        install()
        tracker = fleet.get_rng_state_tracker()
        tracker.add("a", 1), tracker.add("b", 2)
        return story(tracker)

    return [in_child(lambda it=it: work(it)).result() for it in (lambda: None, run.paddle_tracker)]


@pytest.mark.parametrize(
    "spoil",
    [lambda it: {"c": it["a"]}, lambda it: {"a": it["a"] * 2}, lambda it: {"a": []}],
    ids=["another stream", "more devices", "no device"],
)
def test_states_that_fleets_tracker_refuses_are_refused(run, spoil):
    def story(tracker):
        try:
            tracker.set_states_tracker(spoil(tracker.get_states_tracker()))
        except ValueError:
            return "refused", sorted(tracker.states_)

    assert beside_fleets(run, story) == [("refused", ["a", "b"])] * 2


def test_a_refusal_changes_no_stream(run):
    def story():
        tracker = run.paddle_tracker()
        tracker.reset(), tracker.add("a", 1), tracker.add("b", 2)
        other = tracker.get_states_tracker()["b"]
        with pytest.raises(seedbank.InvalidArgumentError, match="'b' is a int, not a state"):
            tracker.set_states_tracker({"a": other, "b": [1]})
        with tracker.rng_state("a"):
            drawn = paddle.rand([1]).item()
        paddle.seed(1)
        return drawn == paddle.rand([1]).item()

    assert in_child(story).result()


def test_a_state_that_is_set_inside_its_block_takes_effect_as_in_fleets(run):
    def story(tracker):
        saved, drawn = tracker.get_states_tracker(), []
        for rewinds in (True, False):
            with tracker.rng_state("a"):
                drawn.append(paddle.rand([1]).item())
                if rewinds:
                    tracker.set_states_tracker(saved)
                    drawn.append(paddle.rand([1]).item())
        return drawn

    stock, ours = beside_fleets(run, story)
    assert ours == stock and stock[0] == stock[1] != stock[2]
