"""The CUDA paths, with no GPU. torch's CUDA generator is stood in for by one with the same sixteen
bytes, and Paddle's is its real generator class, given a device number."""

import struct

import paddle
import pytest
import torch

import seedbank
from seedbank import GeneratorState, Reservation


class CudaGenerator(torch.Generator):
    device = torch.device("cuda:1")
    state = (67280421310721, 0)

    def get_state(self):
        return torch.tensor(list(struct.pack("<QQ", *self.state)), dtype=torch.uint8)

    def set_state(self, state):
        self.state = struct.unpack("<QQ", bytes(state.tolist()))

    def launch(self, increment):
        self.state = (self.state[0], self.state[1] + increment)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(seedbank._local.libraries.of("torch"), "_has_cuda", lambda: False)
    monkeypatch.setattr(seedbank._native, "current_gpu", lambda: None)


@pytest.fixture
def gpu1(no_gpu, monkeypatch):
    generator = CudaGenerator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, generator))
    return generator


def test_a_scope_swaps_the_current_gpus_generator(run, gpu1):
    derived = seedbank.derive(1234, "scope/torch.cuda", "s", 1)
    with run.scope("s", 1):
        assert gpu1.state == (derived.seed, derived.philox_offset)
    assert gpu1.state == CudaGenerator.state


def test_a_scope_in_a_graphs_capture_says_where_it_belongs(gpu1, monkeypatch):
    def refuse(*_):
        raise RuntimeError("Cannot call CUDAGeneratorImpl::set_current_seed during capture")

    monkeypatch.setattr(CudaGenerator, "set_state", refuse)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    before = torch.get_rng_state()
    with pytest.raises(seedbank.ScopeError, match="replay"), seedbank.Streams(1).scope("s"):
        pass
    assert torch.equal(torch.get_rng_state(), before)


def test_a_reservation_is_applied_to_torch_and_held_to_its_count(gpu1):
    with Reservation(7, 40, 8).apply():
        assert gpu1.state == (7, 40)
        gpu1.launch(8)
    with (
        pytest.raises(seedbank.OverdrawnError, match="12 offsets were used, but only 8 were"),
        Reservation(7, 40, 8).apply(gpu1),
    ):
        gpu1.launch(12)
    assert gpu1.state == CudaGenerator.state
    with pytest.raises(ValueError, match="multiple of 4"), Reservation(7, 41, 8).apply(gpu1):
        pass
    with (
        pytest.raises(ValueError, match="CPU generator"),
        Reservation(7, 40, 8).apply(torch.Generator()),
    ):
        pass


def test_a_reservation_is_applied_to_paddle():
    generator = paddle.base.core.set_random_seed_generator("for test_cuda", 1)
    generator.set_state(GeneratorState(1, 5, device=3).to_paddle())
    with (
        pytest.raises(seedbank.OverdrawnError, match="9 offsets"),
        Reservation(2**63, 41, 8).apply(generator),
    ):
        assert str(generator.get_state()).split()[:3] == ["3", str(2**63), "41"]
        generator.set_state(GeneratorState(2**63, 50, device=3).to_paddle())
    assert GeneratorState.of(generator.get_state()) == GeneratorState(1, 5)


def test_the_nine_functions_act_on_this_nodes_hosted_generators(run, gpu1, hosted):
    cuda = seedbank.cuda
    seedbank.join("job", node="n").declare_devices(2)
    cuda.manual_seed_all(5)
    cuda.manual_seed(-1)
    assert [cuda.initial_seed(it) for it in (0, "cuda", torch.device("cuda:1"))] == [
        5,
        2**64 - 1,
        2**64 - 1,
    ]
    cuda.set_rng_state(gpu1.get_state(), 0)
    states = cuda.get_rng_state_all()
    cuda.seed_all()
    cuda.seed()
    assert len({5, cuda.initial_seed(0), cuda.initial_seed()}) == 3
    cuda.set_rng_state_all(states)
    assert torch.equal(cuda.get_rng_state(0).to_torch(), gpu1.get_state())
    assert hosted.json("generator show --run job --device cuda:1 --node n")["seed"] == str(
        2**64 - 1
    )


def test_with_no_gpu_seeding_is_harmless_and_reading_is_an_error(no_gpu, monkeypatch):
    monkeypatch.setattr(seedbank._run, "last_joined", None)
    seedbank.cuda.manual_seed(1), seedbank.cuda.manual_seed_all(1)
    seedbank.cuda.seed(), seedbank.cuda.seed_all()
    with pytest.raises(seedbank.NotFoundError, match="no GPU"):
        seedbank.cuda.get_rng_state()
