"""The gradient sum, and plain loops that are built on it."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from ranks import agreed, assert_one, digest, on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import seedbank
from seedbank.torch import GradientSum
from seedbank.torch._sum import exchange

STREAMS = seedbank.Streams(1234)


def along_the_tree(terms):
    """The manual's definition: the left half is the largest power of two that leaves a right."""
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return along_the_tree(terms[:half]) + along_the_tree(terms[half:])


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_any_number_of_slots_is_added_along_the_tree(ranks):
    with STREAMS.scope("terms"):
        terms = torch.randn(19, 101) * torch.randn(19, 1).exp()

    def work():
        exchange._BUCKET_BYTES = 160
        model = nn.ParameterList([torch.zeros(1), torch.zeros(0), torch.zeros(100)])
        gradients, totals = GradientSum(model), []
        for slots in range(1, 20):
            step = next(iter(STREAMS.loader(terms, slots=slots, shuffle=False)))
            for batch in gradients.over(step):
                (torch.cat(list(model)) * batch).sum().backward()
            totals.append(digest(it.grad for it in model))
        return totals

    assert agreed(ranks, work) == [digest([along_the_tree(terms[:it])]) for it in range(1, 20)]
    assert digest([along_the_tree(terms)]) != digest([functools.reduce(torch.add, terms)])


class Awkward(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.head.weight = self.embedding.weight
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.GELU())
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.unused, self.seldom = nn.Linear(8, 8), nn.Linear(8, 8)
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.narrow = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
        self.register_buffer("shift", torch.randn(8))

    def forward(self, tokens):
        x = self.frozen(self.embedding(tokens)) * self.narrow + self.shift
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        x = self.seldom(x) if tokens[0] == 0 else x
        extra = self.convolution(x.reshape(-1, 2, 2, 2)).float().mean()
        return nn.functional.cross_entropy(self.head(x), tokens) + extra


TOKENS = torch.arange(33) % 9


def train(*, wraps=False, reentrant=False, half=None, start=0):
    # Each rank starts from weights of its own, and has to get the first one's.
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    model = Awkward(reentrant)
    wrapped = DistributedDataParallel(model) if wraps and dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", 2.0**20, enabled=half is torch.float16)
    loader, gradients = STREAMS.loader(TOKENS, 2, slots=4), GradientSum(wrapped, scaler=scaler)
    loader.load_state_dict(loader.state_dict() | {"step_in_epoch": start})
    while loader.epoch < 3:
        for step in loader:
            for batch in gradients.over(step):
                with torch.autocast("cpu", half) if half else contextlib.nullcontext():
                    loss = wrapped(batch) / step.slots
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
    assert model.unused.weight.grad is model.frozen.weight.grad is None
    assert model.seldom.weight in optimizer.state and model.head.weight.isfinite().all()
    assert half is not torch.float16 or 1 < scaler.get_scale() < 2.0**20
    return digest(model.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reentrant": True},
        {"half": torch.bfloat16},
        # These start at the last step of an epoch, in which only the first rank has a slot.
        {"half": torch.float16, "start": 4},
        {"wraps": True, "start": 4},
    ],
    ids=str,
)
def test_an_awkward_model_gets_the_same_weights_on_any_number_of_ranks(options):
    assert len({agreed(ranks, lambda: train(**options)) for ranks in (1, 2, 3)}) == 1


def test_the_sum_is_what_autograd_accumulates_for_sparse_and_complex_parameters_too():
    def work():
        with STREAMS.scope("init"):
            model = nn.ModuleList(
                [nn.Embedding(20, 3, sparse=True), nn.Linear(3, 1, dtype=torch.cfloat)]
            )

        def backward(tokens):
            model[1](model[0](tokens).cfloat()).abs().sum().backward()

        step = next(iter(STREAMS.loader(TOKENS, 2, slots=2, shuffle=False)))
        for batch in GradientSum(model).over(step):
            backward(batch)
        ours = [it.grad for it in model.parameters()]
        model.zero_grad()
        backward(TOKENS[:4])
        for total, parameter in zip(ours, model.parameters()):
            assert total.layout == parameter.grad.layout
            torch.testing.assert_close(total.to_dense(), parameter.grad.to_dense())
        return digest(it.to_dense() for it in ours)

    assert agreed(1, work) == agreed(3, work)


def test_misuse_is_reported():
    model = nn.Linear(1, 1)
    step = next(iter(STREAMS.loader(torch.ones(9, 1), slots=3)))
    with pytest.warns(seedbank.SeedbankWarning, match="do not make a list"):
        list(GradientSum(model).over(step))
    with pytest.raises(seedbank.InexactError, match="SyncBatchNorm"):
        next(GradientSum(nn.SyncBatchNorm(1)).over(step))
    with pytest.raises(seedbank.InvalidArgumentError, match="DataParallel"):
        GradientSum(nn.DataParallel(model))
    with pytest.raises(ZeroDivisionError):
        for _ in GradientSum(model).over(step):
            _ = 1 / 0
    seedbank._local.swaps.require_none_open("go on")

    def out_of_step():
        loader = STREAMS.loader(torch.ones(9, 1), slots=3)
        loader.load_state_dict(loader.state_dict() | {"step": dist.get_rank()})
        list(GradientSum(model).over(next(iter(loader))))

    for work, cause in [
        (out_of_step, "at steps 0 to 2"),
        (lambda: list(GradientSum(model).over(step)), "given slots [0, 1, 2] of 3"),
    ]:
        assert all(cause in str(it) for it in on_ranks(3, work)[0])


def with_accelerate(folder, resumes):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    run = seedbank.join("job", 1234, data_dir=folder, fresh=not resumes)
    with run.scope("init"):
        model = Awkward(False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    loader, gradients = run.loader(TOKENS, 2, slots=4), GradientSum(model)
    accelerator.register_for_checkpointing(seedbank.Stateful(run, on_resize="keep_shared"), loader)
    if resumes:
        accelerator.load_state(folder / "saved")
    for _ in range(loader.epoch, 2):
        for step in loader:
            for batch in gradients.over(step):
                accelerator.backward(model(batch) / step.slots)
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if step.number == 6:
                accelerator.save_state(folder / "saved", safe_serialization=False)
    return digest(model.parameters())


def test_an_accelerate_loop_resumes_on_another_number_of_ranks(tmp_path):
    expected = agreed(1, lambda: with_accelerate(tmp_path / "one", False))
    assert agreed(2, lambda: with_accelerate(tmp_path / "two", False)) == expected
    assert agreed(3, lambda: with_accelerate(tmp_path / "two", True)) == expected


def test_a_distributed_checkpoint_gives_each_rank_its_own_states_back(tmp_path):
    def life(folder, act):
        run = seedbank.join("job", 1234, data_dir=tmp_path / folder)
        noise, loader = (
            run.set_random_seed_generator("noise", 7, exist_ok=True),
            run.loader(TOKENS, slots=3),
        )
        run.checkpoint("mine", keep=1)
        if act is dcp.save:
            torch.manual_seed(run.member), noise.reserve(5), next(iter(loader))
        act({"rng": seedbank.Stateful(run), "loader": loader}, checkpoint_id=tmp_path / "saved")
        assert "mine" in run.list_snapshots()
        return torch.rand(1).item(), noise.info().offset, loader.step

    first = [torch.rand(1, generator=torch.Generator().manual_seed(it)).item() for it in range(3)]
    expected = [(it, 15, 1) for it in first], []
    assert on_ranks(3, lambda: life("a", dcp.save)) == expected
    assert on_ranks(3, lambda: life("b", dcp.load)) == expected
    refusals, warned = on_ranks(
        1, lambda: seedbank.Stateful(seedbank.join(data_dir=tmp_path)).load_state_dict({})
    )
    assert_one([*map(str, refusals), *warned], "what Stateful.state_dict returned")
