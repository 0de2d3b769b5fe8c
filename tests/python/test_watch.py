"""`run.watch` in plain loops, a job's own records, and the checksums that records are made of."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
from ranks import agreed, assert_one, on_ranks
from torch import nn

import seedbank
from seedbank.torch import GradientSum
from seedbank.torch._records.checksum import Checksum

ROWS = torch.arange(240.0).sin().view(60, 4)


def start(folder, **options):
    run = seedbank.join("job", 3, data_dir=folder)
    with run.scope("init"):
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, **options)
    return run, model, optimizer


def with_loader(folder, fault=None):
    run, model, optimizer = start(folder)
    gradients = GradientSum(model)
    for step in run.loader(ROWS, 2, slots=7):
        if fault == "gradient" and step.number == 2:
            model[0].bias.register_hook(torch.neg)
        for batch in gradients.over(step):
            scale = 2 if fault == "loss" and step.number == 2 else 1
            (scale * model(batch).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    run.close()


def with_scopes(folder, odd_step=None):
    run, model, optimizer = start(folder)
    for step in range(4):
        optimizer.zero_grad()
        for slot in range(3):
            with run.scope("dropout", step, slot):
                loss = model(ROWS[3 * step + slot + ((step, slot) == (odd_step, 1))]).sum()
            loss.backward()
        optimizer.step()
    # Nothing of ours may stay on the model.
    assert not (model._forward_hooks or model._forward_pre_hooks)
    pickle.dumps(run)
    run.close()


def report(cli, a, b, *fields):
    said = json.loads(cli.run(f"diff {a} {b} --output json").stdout)
    return [said[it] for it in fields]


def test_a_loop_on_our_loader_is_recorded_alike_on_any_ranks(cli, tmp_path):
    for ranks, fault in [(1, None), (3, None), (2, "loss"), (3, "gradient")]:
        agreed(ranks, lambda it=(ranks, fault): with_loader(tmp_path / f"{it[1] or it[0]}", it[1]))
    result, summary = report(cli, 1, 3, "result", "summary")
    assert result == "equal" and "Not looked at" not in summary
    assert report(cli, 1, "loss", "cause", "step", "slot") == ["forward", "2", "0"]
    assert report(cli, 1, "gradient", "cause", "step", "parameter") == ["gradients", "2", "0.bias"]


def test_without_our_loader_the_data_are_the_inputs_of_the_model(cli, tmp_path):
    agreed(1, lambda: with_scopes(tmp_path / "a"))
    agreed(1, lambda: with_scopes(tmp_path / "b", odd_step=2))
    assert report(cli, "a", "b", "cause", "step", "slot") == ["data", "2", "1"]


def test_a_recorded_tensor_can_still_be_offloaded(tmp_path):
    def offload():
        run, model, optimizer = start(tmp_path)
        with run.scope("dropout", 0, 0):
            model(batch := ROWS.clone()).sum().backward()
        optimizer.step()
        run.record("own", 0, value=(own := ROWS.clone()))
        run.close()
        held = [batch, own, model[0].weight, model[0].weight.grad]
        return [it.untyped_storage().resize_(0).nbytes() for it in held]

    assert agreed(1, offload) == [0] * 4


def two_optimizers(run, model, optimizer, step, is_faulty):
    del optimizer.param_groups[0]["params"][2:]
    backward(run, model, step)
    optimizer.step()
    torch.optim.SGD(model[2].parameters(), 0.1 + is_faulty).step()


def with_closure(run, model, optimizer, step, is_faulty):
    def closure():
        backward(run, model, step)
        model[0].bias.grad += is_faulty

    optimizer.step(closure)


def skipping(run, model, optimizer, step, is_faulty):
    backward(run, model, step)
    if not is_faulty:
        optimizer.step()


def evaluating(run, model, optimizer, step, is_faulty):
    for part in run.loader(ROWS[:4], 2, slots=1, name="val"):
        with part.scope(0):
            model(part.batches[0])
    backward(run, model, step, step + is_faulty)
    with run.scope("sample", 0, 0):
        model(ROWS[step + is_faulty])
    optimizer.step()


def backward(run, model, step, row=0):
    model.zero_grad()
    with run.scope("train", step, 0):
        model(ROWS[row]).sum().backward()


@pytest.mark.parametrize(
    ("one_step", "cause", "parameter"),
    [
        (two_optimizers, "weights", "2.bias"),
        (with_closure, "gradients", "0.bias"),
        (skipping, "gradients", "2.bias"),
        (evaluating, "data", None),
    ],
)
def test_a_fault_in_the_last_step_of_an_unusual_loop(cli, tmp_path, one_step, cause, parameter):
    def job(name):
        run, model, optimizer = start(tmp_path / name)
        for step in range(4):
            one_step(run, model, optimizer, step, (name, step) == ("b", 3))
        run.close()

    agreed(1, lambda: (job("a"), job("b")))
    assert report(cli, "a", "b", "cause", "step", "parameter") == [cause, "3", parameter]


def test_a_trace_changes_no_bit_enters_no_copy_and_blames_no_module_for_its_weights(
    cli, tmp_path, monkeypatch
):
    def job(name, trace, bound=1):
        monkeypatch.setenv("SEEDBANK_TRACE", trace)
        run = seedbank.join("job", 3, data_dir=tmp_path / name)
        with run.scope("init"):
            options = {"activation": "gelu", "batch_first": True, "norm_first": True}
            frozen = nn.TransformerEncoderLayer(4, 2, **options).requires_grad_(False)
            model = nn.ModuleDict({"frozen": frozen, "head": nn.Linear(4, 1)}).eval()
        run.watch(model, optimizer := torch.optim.SGD(model.head.parameters(), 0.1))
        for step in range(2):
            with run.scope("train", step, 0):
                features = frozen(ROWS.view(2, 30, 4), None, ROWS[:, 0].view(2, 30) > 0.5)
                model.head(features).mean().backward()
                assert b"seedbank" not in pickle.dumps(model)
                copy.deepcopy(model).head(features)
            optimizer.step()
            model.head.weight.data.clamp_(-bound, bound)
        run.close()

    agreed(1, lambda: (job("plain", ""), job("traced", "1"), job("clamped", "1", 0.01)))
    assert report(cli, "plain", "traced", "result") == ["equal"]
    assert "weights or buffers of head" in report(cli, "traced", "clamped", "advice")[0]


def test_a_checksum_sees_into_a_dataclass():
    batch = dataclasses.make_dataclass("Batch", ["views"], slots=True)
    assert str(Checksum(batch([ROWS[0]]))) != str(Checksum(batch([ROWS[1]])))


def test_a_watch_that_cannot_work_says_why(tmp_path, monkeypatch):
    def unscoped():
        stock = torch.autograd.backward
        run, model, optimizer = start(tmp_path)
        for row in ROWS[:2]:
            model(row).sum().backward()
            optimizer.step()
        with pytest.raises(TypeError, match="its optimizer"), pytest.warns(match="ModuleDict"):
            run.watch(optimizer, model)
        assert torch.autograd.backward is stock

    assert_one(on_ranks(1, unscoped)[1], "cannot tell which step")
    monkeypatch.setenv("SEEDBANK_TRACE", "yes")
    assert "SEEDBANK_TRACE is 'yes'" in str(on_ranks(1, lambda: start(tmp_path))[0][0])


def test_own_records_count_in_the_order_in_which_they_were_made(hosted, server):
    def job(name, shift=0, extra=0):
        with seedbank.join(name, 1, endpoint=server.endpoint) as run:
            for step in range(3):
                run.record("input", step, value=shift * step)
                with run.scope("noise", step):
                    loss = torch.rand(1 + (shift + extra) * step).sum()
                    run.record("loss", step, value=loss)
                run.record("grad", step, value=2 * loss)

    job("a"), job("shifted", shift=1), job("stray", extra=1)
    assert report(hosted, "a", "shifted", "cause", "stream", "step") == ["record", "input", "1"]
    assert report(hosted, "a", "stray", "cause", "stream", "step") == ["draws", "noise", "1"]


def test_equal_says_what_was_compared_and_idle_scopes_are_no_evidence(hosted, server):
    for name, draws in [("drew", 1), ("idle", 0)]:
        with seedbank.join(name, 1, endpoint=server.endpoint) as run, run.scope("noise", 0):
            torch.rand(draws)
    assert report(hosted, "idle", "idle", "result") == ["nothing to compare"]
    assert report(hosted, "drew", "drew", "summary") == [
        "Equal: draws in 1 step. Not looked at: data, losses, gradients and weights."
    ]


def test_a_checksum_sees_dtype_shape_signs_and_places_but_not_the_layout():
    values = torch.arange(6.0 * 2048).sin()
    swapped = [values.index_copy(0, torch.tensor([0, it]), values[[it, 0]]) for it in (1, 2048)]
    zeros = [torch.zeros(4), -torch.zeros(4), torch.zeros(2, 2), torch.zeros(4, dtype=torch.int32)]
    odd = [torch.ones(n, dtype=it) for n in (0, 1, 3) for it in (torch.bool, torch.bfloat16)]
    different = [values, -values, *swapped, *zeros, *odd, None, [1, 2], [2, 1], np.zeros(4)]
    assert len({str(Checksum(it)) for it in different}) == len(different)

    square, halves = values[:16].view(4, 4), values.bfloat16()[1:]
    for one, other in [
        (square, square.t().contiguous().t()),
        (square, square.to_sparse()),
        (halves, halves.clone()),
    ]:
        assert str(Checksum(one)) == str(Checksum(other))
