"""What only a GPU can show. Collected with `--gpu`."""

import pytest
import torch
from harness import assert_same_bits

import seedbank

DRAWS = [
    ("uniform", torch.rand, torch.float32),
    ("uniform --dtype float64", torch.rand, torch.float64),
    ("normal", torch.randn, torch.float32),
]


@pytest.mark.parametrize("count", [1, 1000, 300_000, 5_000_003])
@pytest.mark.parametrize(("kind", "draw", "dtype"), DRAWS)
def test_a_launch_equals_torchs_and_uses_as_many_offsets(gpu, kind, draw, dtype, count):
    generator = torch.Generator("cuda:0").manual_seed(2**40 + 42)
    generator.set_offset(1352)
    theirs = draw(count, dtype=dtype, device="cuda:0", generator=generator).cpu().numpy()
    line = f"fill {kind} --seed {2**40 + 42} --offset 1352 --count {count} --on cuda:0 --torch"
    assert_same_bits(gpu.array(line), theirs)
    assert int(gpu.json(f"{line} --out out.npy")["increment"]) == generator.get_offset() - 1352


def test_torch_continues_from_an_exported_state(hosted, tmp_path):
    torch.cuda.manual_seed(5)
    torch.rand(1000, device="cuda")
    torch.save(torch.cuda.get_rng_state(), tmp_path / "in.pt")
    expected = torch.rand(1000, device="cuda")
    hosted.json("state import --device cuda:0 --file in.pt")
    hosted.json("state export --device cuda:0 --file out.pt --format torch-save")
    torch.cuda.set_rng_state(torch.load(tmp_path / "out.pt"))
    assert torch.equal(torch.rand(1000, device="cuda"), expected)


def test_scopes_checkpoints_and_reservations_reach_torchs_cuda_generator(run):
    def dropout(*path):
        with run.scope(*path):
            return torch.nn.functional.dropout(torch.ones(9999, device="cuda"))

    assert torch.equal(dropout("a"), dropout("a")) and not torch.equal(dropout("a"), dropout("b"))
    saved, expected = run.checkpoint("c"), torch.rand(9, device="cuda")
    run.restore(saved)
    assert torch.equal(torch.rand(9, device="cuda"), expected)

    reservation = run.default_generator("cuda").reserve(4, alignment=4)
    with reservation.apply():
        theirs = torch.rand(999, device="cuda").cpu().numpy()
    assert_same_bits(reservation.fill("uniform", 999, gpu_model=(4, 256)), theirs)
    with pytest.raises(seedbank.OverdrawnError), reservation.apply():
        torch.rand(10**8, device="cuda")
