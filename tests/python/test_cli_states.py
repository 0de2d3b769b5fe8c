"""States that go to and from the real libraries."""

import pickle
import random
import struct

import numpy as np
import paddle
import pytest
import torch


def cuda_state(seed, offset):
    return torch.tensor(list(struct.pack("<QQ", seed, offset)), dtype=torch.uint8)


def paddle_draws(count):
    return paddle.randint(0, 2**31 - 1, [count]).numpy().tolist()


@pytest.mark.parametrize("seed", [7, 2**63 + 5, 2**64 - 1])
def test_paddle_continues_from_what_we_export(hosted, tmp_path, seed):
    hosted.json(f"generator create g --seed {seed}")
    hosted.json("generator random g --count 400")
    hosted.json(f"reserve g --count {2**63 + 1}")
    hosted.json("state export g --format paddle-pickle --file state.pkl")
    expected = hosted.array(f"sample randint --generator g --high {2**31 - 1} --shape 500").tolist()
    path = tmp_path / "state.pkl"
    for state in [pickle.loads(path.read_bytes()), paddle.load(str(path))]:
        assert str(state).split()[:3] == ["-1", str(seed), str(2**63 + 1)]
        paddle.set_rng_state([state])
        assert paddle_draws(500) == expected


def test_paddle_takes_a_list_that_we_export(hosted, tmp_path):
    hosted.json("seed --device cpu --value 3")
    hosted.json("state export --all --type cpu --format paddle-pickle --file all.pdstates")
    paddle.set_rng_state(paddle.load(str(tmp_path / "all.pdstates")))
    restored = paddle_draws(10)
    paddle.seed(3)
    assert restored == paddle_draws(10)


def test_we_continue_from_what_paddle_saves(hosted, tmp_path):
    paddle.seed(123)
    paddle_draws(1000)
    [state] = paddle.get_rng_state()
    (tmp_path / "text").write_text(str(state))
    paddle.save([state], str(tmp_path / "saved"))
    for protocol in "2345":
        (tmp_path / protocol).write_bytes(pickle.dumps(state, int(protocol)))
    expected = paddle_draws(400)
    for name in ["text", "saved", *"2345"]:
        hosted.json(f"state import --device cpu --file {name}")
        line = f"sample randint --device cpu --high {2**31 - 1} --shape 400"
        assert hosted.array(line).tolist() == expected


def test_torch_loads_what_we_export(hosted, tmp_path):
    states = [cuda_state(2**64 - 1, 12), cuda_state(0, 2**63)]
    torch.save({"model": torch.ones(10**6), "cuda": states}, tmp_path / "in.pt")
    hosted.json("node declare cuda=2")
    hosted.json("state import --all --file in.pt")
    hosted.json("state export --all --format torch-save --file all.pt")
    hosted.json("state export --device cuda:1 --format torch-save --file one.pt")
    for mmap in [False, True]:
        loaded = torch.load(tmp_path / "all.pt", weights_only=True, mmap=mmap)
        loaded.append(torch.load(tmp_path / "one.pt", weights_only=True, mmap=mmap))
        torch.testing.assert_close(loaded, [*states, states[1]])


def save_without_checksums(value, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(value, path)
    finally:
        torch.serialization.set_crc32_options(True)


SAVERS = {
    "zip": torch.save,
    "zip of protocol 5": lambda value, path: torch.save(value, path, pickle_protocol=5),
    "zip without checksums": save_without_checksums,
    "legacy": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle 2": lambda value, path: path.write_bytes(pickle.dumps(value, 2)),
    "pickle 5": lambda value, path: path.write_bytes(pickle.dumps(value, 5)),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_states_are_found_among_weights_however_they_were_saved(cli, tmp_path, saver):
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300))
    gathered = torch.stack([cuda_state(1, 4), cuda_state(2, 8)])
    looped = {"negative": -(2**70), "set": {1, frozenset([2])}, "text": "\udcff"}
    looped["self"] = looped
    checkpoint = {
        "model": model.state_dict(),
        "half": torch.ones(7, dtype=torch.bfloat16),
        "mask": torch.zeros(16, dtype=torch.uint8),
        "other": looped,
        "rng": list(gathered),
        "loader": torch.Generator().manual_seed(9),
        "python": random.Random(1),
        "legacy": np.random.RandomState(10),
        "new": [
            np.random.Generator(it(1))
            for it in (np.random.PCG64DXSM, np.random.SFC64, np.random.Philox)
        ],
    }
    SAVERS[saver](checkpoint, tmp_path / "file")
    found = [
        (it["kind"], it["seed"], it["offset"]) for it in cli.json("state inspect file")["states"]
    ]
    assert found == [
        ("torch-cuda", "1", "4"),
        ("torch-cuda", "2", "8"),
        ("torch-cpu", "9", None),
        ("python", None, None),
        ("numpy-legacy", "10", None),
        ("numpy-pcg64-dxsm", None, None),
        ("numpy-sfc64", None, None),
        ("numpy-philox", None, None),
    ]


def test_what_np_save_wrote_is_read_like_a_pickle_of_the_same_state(cli, tmp_path):
    drawn = np.random.RandomState(5)
    drawn.normal()
    (tmp_path / "expected").write_bytes(pickle.dumps(drawn))
    (expected,) = cli.json("state inspect expected")["states"]
    (tmp_path / "saved").mkdir()
    np.save(tmp_path / "saved/a", drawn)
    np.save(tmp_path / "saved/b", np.array(drawn.get_state(), dtype=object))
    np.save(tmp_path / "saved/c", {"rng": drawn.get_state(legacy=False)})
    np.save(tmp_path / "saved/d", [None, drawn])
    with open(tmp_path / "saved/e.npy", "wb") as file:
        np.lib.format.write_array(file, np.array(drawn), version=(2, 0))
    np.save(tmp_path / "saved/weights", np.frombuffer(pickle.dumps(drawn), np.uint8))
    found = cli.json("state inspect saved")["states"]
    assert [it["entry"] or "" for it in found] == ["", "", "rng", "[1]", ""]
    assert {it["fingerprint"] for it in found} == {expected["fingerprint"]}
    cli.assert_fails("state inspect saved/weights.npy", "holds numbers")


def test_equal_engines_have_one_fingerprint_across_libraries_until_one_draws(cli, tmp_path):
    ahead = np.random.RandomState(5)
    ahead.random_sample()
    states = [torch.Generator().manual_seed(5).get_state(), np.random.RandomState(5), ahead]
    torch.save({"rng": states}, tmp_path / "file")
    first, second, third = [it["fingerprint"] for it in cli.json("state inspect file")["states"]]
    assert first == second != third
