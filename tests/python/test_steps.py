"""A plain loop's step is what DDP would compute with one rank for each slot."""

import gc

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning import Fabric
from ranks import agreed, assert_one, digest, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import seedbank
from seedbank.torch import GradientSum

STREAMS = seedbank.Streams(1234)
POINTS = torch.arange(28 * 4.0).square().sin().view(28, 4)


class Moving(nn.Module):
    """Its buffers change in each of the ways that torch allows, and feed the output."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)
        )
        self.register_buffer("through_data", torch.zeros(4))
        self.register_buffer("replaced", torch.zeros(4))
        self.register_buffer("scale", torch.ones(4))
        self.register_buffer("not_a_number", torch.tensor(torch.nan))

    def forward(self, x):
        y = self.layers(x) + self.through_data.clone() + self.replaced * self.scale
        self.through_data.data.lerp_(x.mean(0), 0.1)
        self.replaced = 0.5 * self.replaced + y.detach().amax(0)
        return y.sin().mean()


def build(kind=Moving):
    with STREAMS.scope("init"):
        return kind()


def in_ddp(model):
    return DistributedDataParallel(model) if dist.is_initialized() else model


def train(model, slots=3, optimizer=torch.optim.SGD, after_step=lambda step: None):
    optimizer, gradients = optimizer(model.parameters(), 0.05), GradientSum(model)
    for step in STREAMS.loader(POINTS, 2, slots=slots):
        for batch in gradients.over(step):
            (model(batch) / step.slots).backward()
        optimizer.step()
        after_step(step)
    return digest(model.state_dict().values())


def test_it_is_what_ddp_computes_with_a_rank_for_each_slot():
    def flat(model):
        return torch.cat([it.flatten().nan_to_num() for it in model.state_dict().values()]).tolist()

    def stock():
        model = DistributedDataParallel(build())
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for batches in POINTS[:24].view(4, 3, 2, 4):
            optimizer.zero_grad()
            model(batches[dist.get_rank()]).backward()
            optimizer.step()
        return flat(model)

    def ours():
        model = build()
        optimizer, gradients = torch.optim.SGD(model.parameters(), 0.05), GradientSum(model)
        for step in STREAMS.loader(POINTS[:24], 2, slots=3, shuffle=False):
            for batch in gradients.over(step):
                (model(batch) / step.slots).backward()
            optimizer.step()
        return flat(model)

    expected = on_ranks(3, stock)[0][0]
    assert agreed(2, ours) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("slots", "wrap"), [(4, lambda it: it), (2, lambda it: it), (4, in_ddp)])
def test_the_whole_state_is_the_same_on_any_ranks(slots, wrap):
    def work():
        model = build()
        # DDP itself cannot write to such a view.
        model.scale = model.scale if wrap is in_ddp else torch.ones(1).expand(4)
        return train(wrap(model), slots)

    assert len({agreed(ranks, work) for ranks in (1, 2, 3)}) == 1


def test_between_steps_the_first_ranks_buffers_count():
    def work():
        model = build()

        def meddle(step):
            # What only the others do is dropped, as in DDP.
            if 0 in step.batches:
                model.through_data.add_(step.batches[0].sum())
            else:
                model.replaced.add_(1)

        train(model, after_step=lambda step: meddle(step) if step.number < 3 else None)
        return digest(model.state_dict().values())

    assert agreed(1, work) == agreed(3, work) != agreed(1, lambda: train(build()))


class Cached(nn.Linear):
    """Like a table of positions, which grows with the input and has its length in an attribute."""

    length, shape = 0, None

    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        wanted = 2 + int(40 * x[0, 0].abs())
        if wanted > self.length:
            self.length, self.shape = torch.tensor(wanted), (wanted,)
            self.register_buffer("table", torch.arange(wanted) / wanted, persistent=False)
        return super().forward(x).mean() * self.table.view(self.shape)[wanted - 1]


def test_a_cache_that_grows_keeps_its_length():
    def work():
        model = build(Cached)
        return train(model), int(model.length), len(model.table), list(model.state_dict())

    alone = agreed(1, work)
    assert agreed(3, work) == alone and alone[1] == alone[2] and alone[3] == ["weight", "bias"]


def test_a_constant_buffer_is_copied_once():
    class Copies(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            writes = not func.is_view and func is not torch.ops.aten.empty_like.default
            self.count += writes and torch.is_tensor(result) and result.numel() >= 9999
            return result

    def work():
        model = build()
        model.register_buffer("mask", torch.ones(9999, dtype=torch.bool))
        with Copies() as copies:
            train(model, slots=6)
        return copies.count

    assert agreed(1, work) == 1


def test_a_pass_may_clamp_a_parameter_but_not_move_it():
    class Taught(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.teacher = nn.Parameter(self.weight.detach().clone(), requires_grad=False)

        def forward(self, x):
            self.bias.data.clamp_(-0.01, 0.01)
            self.teacher.data.lerp_(self.weight.data, rate)
            return super().forward(x).mean()

    def work():
        return train(build(Taught), slots=6)

    rate = 0
    assert agreed(1, work) == agreed(3, work)
    rate = 0.5
    assert all("changes the parameter teacher" in str(it) for it in on_ranks(3, work)[0])


def test_ranks_whose_parameters_drift_apart_are_stopped():
    class Renormed(nn.Embedding):
        def forward(self, x):
            return super().forward(x.mul(49).long() + 50).mean()

    refusals, _ = on_ranks(3, lambda: train(build(lambda: Renormed(100, 4, max_norm=1))))
    assert all("different values of weight" in str(it) for it in refusals), refusals


class Rounding(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for it in self.param_groups[0]["params"]:
            it.data = (it.data * 64 + torch.rand_like(it)).floor() / 64
        return loss


def test_an_optimizers_draws_follow_from_the_step():
    def with_closure():
        model = build()
        optimizer, gradients = Rounding(model.parameters(), 0.05), GradientSum(model)
        for step in STREAMS.loader(POINTS, 2, slots=3):
            optimizer.step(
                lambda it=step: [(model(x) / it.slots).backward() for x in gradients.over(it)]
            )
        return digest(model.state_dict().values())

    def by_hand():
        model = build()
        optimizer, gradients = Rounding(model.parameters(), 0.05), GradientSum(model)
        for step in STREAMS.loader(POINTS, 2, slots=3):
            for batch in gradients.over(step):
                (model(batch) / step.slots).backward()
            with STREAMS.scope(path, step.number):
                optimizer.step()
        return digest(model.state_dict().values())

    def unscoped():
        torch.seed()
        # Its base class then has torch's hooks too.
        torch.optim.SGD([nn.Parameter(torch.ones(1))])
        before = torch.get_rng_state()
        return train(build(), optimizer=Rounding), before.equal(torch.get_rng_state())

    path = "train/optimizer"
    expected = agreed(1, by_hand)
    assert agreed(3, unscoped) == (expected, True)
    assert agreed(3, with_closure) == expected
    path = "the user's own"
    assert agreed(3, by_hand) != expected


def test_two_optimizers_draw_apart_and_one_that_raises_leaves_the_next_alone():
    class Drawing(torch.optim.SGD):
        def step(self, fails=False):
            drawn.append(torch.rand(()).item())
            assert not fails

    def work(fails):
        model = build(lambda: nn.Linear(4, 1))
        first, second = (Drawing([it]) for it in model.parameters())
        gradients = GradientSum(model)
        for step in STREAMS.loader(POINTS[:12], 2, slots=3):
            for batch in gradients.over(step):
                model(batch).sum().backward()
            first.step()
            try:
                second.step(fails and step.number == 0)
            except AssertionError:
                pass
        del gradients
        gc.collect()
        torch.manual_seed(0)
        first.step()
        return drawn

    drawn = []
    expected = agreed(1, lambda: work(False))
    assert len(set(expected)) == 5 and agreed(3, lambda: work(True)) == expected
    assert expected[-1] == torch.rand((), generator=torch.Generator().manual_seed(0)).item()


def test_what_ddp_is_told_to_do_otherwise_is_refused():
    def ignoring(*names, frozen=False):
        model = nn.Sequential(build(), nn.Identity())
        model[0].layers[1].bias.requires_grad_(not frozen)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        return train(DistributedDataParallel(model))

    def hooked(method, *arguments):
        getattr(model := DistributedDataParallel(build()), method)(*arguments)
        return train(model)

    built_in = dist.BuiltinCommHookType.FP16_COMPRESS
    for work, cause in [
        (lambda: ignoring("0.layers.1.bias"), "ignore module.0.layers.1.bias"),
        (lambda: ignoring("0.replaced"), "ignore the buffer module.0.replaced"),
        (lambda: hooked("register_comm_hook", None, fp16_compress_hook), "fp16_compress_hook"),
        (lambda: hooked("_register_builtin_comm_hook", built_in), "FP16_COMPRESS"),
    ]:
        refusals, _ = on_ranks(3, work)
        assert all(isinstance(it, ValueError) and cause in str(it) for it in refusals), refusals
    agreed(3, lambda: ignoring("0.layers.1.bias", "0.scale", frozen=True))


def test_what_accelerate_counts_in_its_own_way_is_refused():
    def work(accumulation=1, prepares=False, **options):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation, **options)
        model = build(lambda: nn.Linear(4, 1))
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scheduler = accelerator.prepare(scheduler) if prepares else scheduler
        gradients = GradientSum(model)
        for step in STREAMS.loader(POINTS, 2, slots=3):
            for batch in gradients.over(step):
                accelerator.backward(model(batch).mean() / step.slots)
            optimizer.step()
            scheduler.step()
        return digest(model.parameters())

    expected = agreed(1, lambda: work(prepares=True))
    assert agreed(3, work) == expected
    assert agreed(3, lambda: work(prepares=True, step_scheduler_with_optimizer=False)) == expected
    assert all("on 3 times" in str(it) for it in on_ranks(3, lambda: work(prepares=True))[0])
    assert_one([*map(str, on_ranks(1, lambda: work(2))[0])], "accumulates over 2 batches")


def test_a_fabric_loop_resumes_on_another_number_of_ranks(tmp_path):
    def work(ranks, resumes=False):
        fabric = Fabric(accelerator="cpu", devices=ranks, precision="bf16-mixed")
        fabric.launch()
        model = build(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1)))
        model, optimizer = fabric.setup(model, Rounding(model.parameters(), 0.05, momentum=0.9))
        loader, gradients = STREAMS.loader(POINTS, 2, slots=4), GradientSum(model)
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        if resumes:
            fabric.load(tmp_path / "saved", state)
        for _ in range(loader.epoch, 2):
            for step in loader:
                for batch in gradients.over(step):
                    fabric.backward(model(fabric.to_device(batch)).sin().mean() / step.slots)
                optimizer.step()
                if step.number == 5:
                    fabric.save(tmp_path / "saved", state)
        return digest(model.state_dict().values())

    assert (
        agreed(1, lambda: work(1)) == agreed(2, lambda: work(2)) == agreed(3, lambda: work(3, True))
    )
