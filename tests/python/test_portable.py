"""Portable scopes, on plain tensors and on DTensors."""

import json
import math
import random

import pytest
import torch
import torch.distributed.tensor as dtensor
from harness import ROOT
from ranks import agreed, digest, on_ranks, refusal
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.checkpoint import checkpoint

import seedbank

STREAMS = seedbank.Streams(1234)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def write_to_parts(tensor):
    early = tensor[:, 1:4]
    tensor.normal_()
    early.mul_(2)
    tensor[1, 5] = 3
    tensor.data[0][:, ::2].uniform_()
    for part in tensor.chunk(3, dim=2)[1:]:
        nn.init.xavier_uniform_(part[:, :2])
    return tensor


FILLS = [
    nn.init.xavier_uniform_,
    nn.init.kaiming_normal_,
    lambda it: nn.init.trunc_normal_(it, a=-1, b=1),
    lambda it: nn.init.trunc_normal_(it, a=1, b=2),
    lambda it: it.bernoulli_(0.3),
    lambda it: torch.bernoulli(torch.rand_like(it)),
    torch.randn_like,
    write_to_parts,
]


def drawn(draw, *path):
    with STREAMS.portable_scope(*path or ["init"]):
        return draw()


def test_it_matches_the_published_vectors():
    cases = json.loads((ROOT / "tests/data/portable.json").read_text())
    for case in (it for it in cases if it["start"] == "0"):
        with STREAMS.portable_scope("init"):
            for _ in range(int(case["place"])):
                torch.rand(0), torch.rand(1, device="meta")
            tensor = torch.empty(50, 100, dtype=getattr(torch, case["dtype"]))
            getattr(tensor, case["kind"] + "_")(*map(float, case["parameters"]))
        bits = tensor.float().view(torch.uint32).flatten().tolist()
        assert sum(i * x for i, x in enumerate(bits, 1)) == int(case["weighted_sum_of_5000"])


@pytest.mark.parametrize(
    ("mesh", "layouts"),
    [
        ((3,), [[Shard(0)], [Shard(1)], [Shard(2)], [Replicate()]]),
        ((2, 2), [[Shard(0), Shard(2)], [Shard(1), Shard(1)], [Replicate(), Shard(0)]]),
    ],
)
def test_any_sharding_gives_the_plain_tensor(mesh, layouts):
    def filled(empty):
        # With 2 rows, one of three shards is empty.
        made = [(fill, empty(2, 7, 13, dtype=it)) for it in DTYPES for fill in FILLS]
        return drawn(lambda: [fill(tensor) for fill, tensor in made])

    def work():
        on = init_device_mesh("cpu", mesh)

        def sharded(layout):
            return filled(lambda *a, **k: dtensor.empty(*a, **k, device_mesh=on, placements=layout))

        return [digest(it.full_tensor() for it in sharded(layout)) for layout in layouts]

    assert agreed(math.prod(mesh), work) == [digest(filled(torch.empty))] * len(layouts)


def test_the_padding_row_of_a_sharded_embedding_is_zero():
    def work():
        with torch.device("meta"):
            embedding = nn.Embedding(7, 2, padding_idx=4)
        fully_shard(embedding, mesh=init_device_mesh("cpu", (3,))).to_empty(device="cpu")
        drawn(embedding.reset_parameters)
        return embedding.weight.full_tensor().tolist()

    expected = drawn(lambda: torch.randn(7, 2)).tolist()
    assert agreed(3, work) == [*expected[:4], [0, 0], *expected[5:]]


def test_dropout_is_recomputed_alike_or_refused():
    def dropout(x):
        return drawn(lambda: nn.functional.dropout(x))

    x = torch.ones(64, requires_grad=True)
    (y := checkpoint(dropout, x, use_reentrant=False)).sum().backward()
    assert torch.equal(x.grad, y) and y.unique().tolist() == [0, 2]
    for reentrant in (False, True):
        with pytest.raises(seedbank.ScopeError, match="recompute"), STREAMS.portable_scope("x"):
            checkpoint(nn.functional.dropout, x, use_reentrant=reentrant)


def test_strided_shards_give_the_plain_tensor_and_partial_ones_are_refused():
    def work():
        mesh, whole = init_device_mesh("cpu", (2, 2)), drawn(lambda: torch.randn(16, 3))
        for inner in (Shard(0), Replicate()):
            layout = [_StridedShard(0, split_factor=2), inner]
            expected = dtensor.distribute_tensor(whole, mesh, layout)
            assert torch.equal(drawn(expected.clone().normal_).to_local(), expected.to_local())
        with pytest.raises(seedbank.ScopeError, match="Partial"):
            drawn(dtensor.DTensor.from_local(whole, mesh, [Partial(), Replicate()]).normal_)

    agreed(4, work)


@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_an_ordinary_scope_is_refused_only_where_shards_repeat():
    def rows(placement, streams=STREAMS):
        weight = dtensor.empty(
            36, 4, device_mesh=init_device_mesh("cpu", (3,)), placements=placement
        )
        with streams.scope("init"):
            weight.normal_()
        weight.clone().normal_()
        return len(weight.full_tensor().unique(dim=0))

    assert agreed(3, lambda: rows([Replicate()])) == 36
    assert "same shard; use portable_scope" in refusal(3, lambda: rows([Shard(0)]))
    outcomes, warned = on_ranks(3, lambda: rows([Shard(0)], seedbank.Streams(1, exact=False)))
    assert outcomes == [12] * 3 and len(warned) == 3


def test_values_follow_the_index_and_not_the_layout_or_the_spelling():
    expected = drawn(lambda: torch.randn(6, 10))
    for draw in [
        torch.empty(10, 6).T.normal_,
        torch.empty(6, 20)[:, ::2].normal_,
        lambda: torch.randn(6, 10, out=torch.empty(0)),
        lambda: torch.normal(0, 1, (6, 10), generator=None),
        lambda: torch.randn(600)[:60].view(6, 10),
        torch.inference_mode()(lambda: torch.randn(6, 10)),
    ]:
        assert torch.equal(drawn(draw), expected)
    mask = drawn(lambda: torch.rand(999)) < 0.3
    assert torch.equal(drawn(lambda: torch.empty(999, dtype=torch.bool).bernoulli_(0.3)), mask)
    assert torch.equal(drawn(lambda: torch.bernoulli(torch.full([999], 0.3))), mask.float())
    assert not torch.equal(drawn(lambda: torch.randn(6, 10), "other"), expected)
    assert drawn(lambda: torch.rand(3)).untyped_storage().resizable()


def test_a_model_is_built_unchanged_and_other_libraries_are_scoped():
    def build():
        model = nn.TransformerEncoderLayer(8, 2, 16).eval()
        nn.init.orthogonal_(model.linear1.weight), nn.init.sparse_(model.linear2.weight, 0.25)
        assert ((model.linear2.weight == 0).sum(dim=0) == 2).all()
        return digest([*model.parameters(), model(torch.ones(1, 2, 8))]), random.random()

    before = torch.get_rng_state()
    assert drawn(build) == drawn(build) != drawn(build, "other")
    assert torch.equal(torch.get_rng_state(), before)


def test_the_distributions_are_right_into_their_tails():
    count = 1 << 24
    normal, uniform = drawn(lambda: (torch.randn(count).double(), torch.rand(count).double()))

    def assert_frequency(found, probability, trials=count):
        assert abs(found - trials * probability) < 5 * math.sqrt(trials * probability) + 1

    for bound in (0, 0.5, 1, 2, 3, 4, 4.5, 5):
        for side in (normal, -normal):
            assert_frequency((side > bound).sum(), math.erfc(bound / math.sqrt(2)) / 2)
    for shares in (uniform, torch.special.ndtr(normal)):
        counts = shares.histc(1000, 0, 1)
        assert abs(((counts - count / 1000) ** 2).sum() / (count / 1000) - 999) < 5 * 1998**0.5
        # Neighbours, which share a block or a pair, are independent in their tails too.
        assert_frequency((shares.view(-1, 2) > 0.99).all(dim=1).sum(), 1e-4, count / 2)
    assert_frequency(drawn(lambda: torch.empty(count).bernoulli_(1e-4)).sum(), 1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_uniform_values_stay_within_their_bounds_after_rounding(dtype):
    for low, high in [(0, 1), (-0.0301, 0.0301), (-5, -4.9)]:
        values = drawn(lambda: torch.empty(1 << 18, dtype=dtype).uniform_(low, high))  # noqa: B023
        bounds = torch.tensor([low, high]).float()
        assert bounds[0] <= values.float().min() and values.float().max() < bounds[1]


@pytest.mark.parametrize(
    ("draw", "named"),
    [
        (lambda: torch.randint(9, [1]), "aten.randint"),
        (lambda: torch.ones(1).exponential_(), "aten.exponential_"),
        (lambda: torch.normal(torch.ones(1), 1.0), "aten.normal.Tensor_float"),
        (lambda: torch.rand(1, dtype=torch.float64), "torch.float64"),
        (lambda: torch.rand(1, generator=torch.Generator()), "generator"),
        (lambda: torch.ones(1).normal_(0, -1), "std"),
        (lambda: torch.bernoulli(torch.tensor([2.0])), "probability"),
        (lambda: torch.randperm(300, dtype=torch.uint8), "permutation of 300"),
    ],
)
def test_what_is_not_covered_is_an_error_that_names_it(draw, named):
    with pytest.raises(seedbank.SeedbankError, match=named):
        drawn(draw)


def test_dtensors_own_factories_are_refused():
    def work():
        # As on a GPU, where torch has a tracker and would draw the shard as a plain tensor.
        tracker = type("Tracker", (), {"_distribute_region": lambda *_: torch.no_grad()})
        dtensor._random._rng_tracker = tracker()
        mesh = init_device_mesh("cpu", (2,))
        drawn(lambda: dtensor.randn(4, device_mesh=mesh, placements=[Shard(0)]))

    assert all("only the shard" in str(it) for it in on_ranks(2, work)[0])
