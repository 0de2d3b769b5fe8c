"""Made `jobs.tar.xz` with the package of commit e67df40, and tests/python on the path."""

import json
import shutil
import tempfile
from pathlib import Path

import stored_jobs
import torch
import torch.distributed.checkpoint as dcp
from ranks import agreed, on_ranks

import seedbank


def save_loader(name, dataset):
    steps = iter(loader := stored_jobs.loader(dataset))
    for _ in range(5):
        next(steps)
    torch.save(loader.state_dict(), folder / f"{name}.pt")
    dcp.save({"loader": loader}, checkpoint_id=folder / name)


def use_a_label_twice():
    with seedbank.join(seed=1, data_dir=scratch / "first") as run:
        states = [seedbank.Stateful(run).state_dict() for _ in range(2)]
    return json.loads(states[-1]["checkpoint"])


with tempfile.TemporaryDirectory() as name:
    (folder := (scratch := Path(name)) / "jobs").mkdir()
    expected = {
        "transformers": agreed(1, lambda: stored_jobs.hugging_face(folder / "transformers")),
        "lightning": agreed(1, lambda: stored_jobs.fit(folder / "lightning")),
        "checkpoint": on_ranks(2, use_a_label_twice)[0][0],
    }
    [expected["draw"]], _ = on_ranks(
        1, lambda: stored_jobs.draw_after_a_resize(scratch / "second", expected["checkpoint"])
    )
    save_loader("stream", stored_jobs.Stream())
    save_loader("indexed", stored_jobs.ROWS)
    (folder / "expected.json").write_text(json.dumps(expected))
    for unneeded in folder.rglob("training_args.bin"):
        unneeded.unlink()
    shutil.make_archive(str(Path(__file__).parent / "jobs"), "xztar", folder)
