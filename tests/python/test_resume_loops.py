"""A watched loop verifies its resumes as the trainers do."""

import os

import torch
from ranks import agreed, assert_one, die, digest, killed, on_ranks, refusal, with_log
from torch import nn

import seedbank
from seedbank.torch import GradientSum

ROWS = torch.arange(480.0).sin().view(120, 4)


def loop(folder, dies_at=None, forgets=(), **options):
    file = folder / "checkpoint.pt"
    run = seedbank.join("job", 3, data_dir=folder, fresh=not file.exists(), **options)
    # As most scripts do. So the ranks share a state, which nothing draws from.
    torch.manual_seed(0)
    with run.scope("init"):
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    loader, gradients = run.loader(ROWS, 2, slots=6), GradientSum(model)
    run.watch(model, optimizer)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    parts["rng"] = seedbank.Stateful(run, on_resize="derive")
    for name, state in torch.load(file).items() if file.exists() else ():
        if name not in forgets:
            parts[name].load_state_dict(state)
    for step in loader:
        for batch in gradients.over(step):
            model(batch).square().mean().backward()
        optimizer.step(), schedule.step()
        if loader.step == dies_at:
            run.flush(), die()
        if loader.step % 4 == 0:
            state = {name: it.state_dict() for name, it in parts.items()}
            run.member or torch.save(state, file)
    run.close()
    return digest(model.parameters())


def test_a_right_resume_on_other_ranks_is_verified_and_gives_no_warning(tmp_path, cli):
    killed(2, lambda: loop(tmp_path / "b", dies_at=7))
    weights, log = agreed(3, with_log(lambda: loop(tmp_path / "b")))
    assert weights == agreed(1, lambda: loop(tmp_path / "a"))
    assert_one(log, "resume at step 4 is verified", "optimizer as saved", "steps 4 to 6")
    assert cli.json("diff a b")["result"] == "equal"


def test_what_the_loop_forgets_to_load_is_found(tmp_path):
    killed(2, lambda: loop(tmp_path, dies_at=7))
    said = refusal(3, lambda: loop(tmp_path, forgets=["optimizer"]))
    assert "not got back optimizer: momentum_buffer of 0.weight" in said
    assert "weights of step 5" in refusal(3, lambda: loop(tmp_path, forgets=["schedule"]))


def test_a_branch_may_differ(tmp_path):
    killed(1, lambda: loop(tmp_path, dies_at=7))
    branch = with_log(
        lambda: os.environ.update(SEEDBANK_BRANCH="1") or loop(tmp_path, None, ["schedule"])
    )
    assert_one(agreed(3, branch)[1], "a new history begins at step 4")
    assert len(seedbank.steps(tmp_path).losses) == 10


def test_a_state_that_members_shared_is_warned_of_once_it_is_drawn_from(tmp_path):
    def work(saved=None):
        torch.manual_seed(0)
        with seedbank.join(seed=1, data_dir=tmp_path) as run:
            stateful = seedbank.Stateful(run, on_resize="derive")
            saved and stateful.load_state_dict(saved)
            torch.rand(1)
            state = stateful.state_dict()
        return None if run.member else state

    saved = on_ranks(2, work)[0][0]
    assert_one(on_ranks(3, lambda: work(saved))[1], "all members shared ['torch']")


def test_a_loop_that_accumulates_over_its_scopes_is_verified_too(tmp_path):
    def work(saved=None):
        with seedbank.join(seed=1, data_dir=tmp_path, fresh=not saved) as run:
            torch.manual_seed(0)
            optimizer = torch.optim.Adam((model := nn.Linear(4, 1)).parameters())
            run.watch(model, optimizer)
            if saved:
                model.load_state_dict(saved[0]), run.restore(saved[1])
            for batch in range(4 * bool(saved), 4 + 4 * bool(saved)):
                with run.scope("train", batch, 0):
                    model(ROWS[batch]).sum().backward()
                if batch % 2:
                    optimizer.step(), optimizer.zero_grad()
            torch.save((model.state_dict(), run.checkpoint("last")), tmp_path / "saved")

    assert agreed(1, with_log(work))[1] == []
    assert "not got back optimizer" in refusal(1, lambda: work(torch.load(tmp_path / "saved")))
