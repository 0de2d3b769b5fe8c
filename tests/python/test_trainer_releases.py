"""The libraries' other releases and names, and the checkpoints of seedbank's own last release."""

import json
import pickle
import shutil
import sys

import lightning
import pytest
import pytorch_lightning
import stored_jobs
import tomllib
import torch
import torch.distributed.checkpoint as dcp
import transformers
from harness import ROOT, in_child
from mixing_job import Model, loader
from ranks import agreed, assert_one, digest, on_ranks, with_log
from test_lightning import fit
from test_transformers_steps import build

import seedbank
from seedbank._trainers.versions import OLDEST

STORED = ROOT / "tests/data/v2/trainers"


def test_the_extras_have_the_versions_that_an_import_accepts():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [it for extra in extras["optional-dependencies"].values() for it in extra]
    assert sorted({*listed}) == [f"{name.replace('_', '-')}>={it}" for name, it in OLDEST.items()]


@pytest.mark.parametrize(
    ("library", "version"),
    [(transformers, "5.2.0"), (lightning, "2.4.0"), (pytorch_lightning, "2.5.2.post0")],
)
def test_an_older_release_is_refused_at_import_with_both_numbers(library, version):
    def refusal():
        sys.modules[library.__name__].__version__ = version
        for name in [it for it in sys.modules if it.startswith("seedbank._trainers.hugg")]:
            del sys.modules[name]
        sys.modules.pop(f"seedbank.{library.__name__}", None)
        with pytest.raises(ImportError) as raised:
            __import__(f"seedbank.{library.__name__}")
        return str(raised.value)

    assert (
        f"{OLDEST[library.__name__]} or later, and this is {version}" in in_child(refusal).result()
    )


def test_pytorch_lightning_has_the_same_trainer(tmp_path):
    from seedbank.pytorch_lightning import Trainer

    class Theirs(pytorch_lightning.LightningModule):
        on_after_batch_transfer = Model.on_after_batch_transfer
        on_before_optimizer_step = Model.on_before_optimizer_step
        configure_optimizers = Model.configure_optimizers
        training_step = Model.training_step

    def work(ranks, checkpoint=None):
        pytorch_lightning.seed_everything(7, verbose=False)
        module, model = Theirs(), Model()
        module.net, module.noise = model.net, model.noise
        saver = pytorch_lightning.callbacks.ModelCheckpoint(
            tmp_path / "theirs", "{step}", every_n_train_steps=5, save_top_k=-1
        )
        options = {"max_epochs": 3, "gradient_clip_val": 0.5, "default_root_dir": tmp_path}
        trainer = Trainer(devices=ranks, global_batch_size=12, callbacks=[saver], **options)
        trainer.fit(module, loader(), ckpt_path=checkpoint)
        return digest(module.parameters())

    expected = agreed(1, lambda: digest(fit(tmp_path).parameters()))
    assert agreed(1, lambda: work(1)) == expected
    assert agreed(3, lambda: work(3, tmp_path / "theirs/step=5.ckpt")) == expected


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def assert_as_then(name, weights):
    """They were computed on some other CPU."""
    assert weights == pytest.approx(torch.load(STORED / f"{name}.pt"), abs=1e-4)


def test_a_lightning_checkpoint_that_counts_passes_resumes(tmp_path):
    def work(checkpoint=None):
        return flat(fit(tmp_path, checkpoint, global_batch_size=12, accumulate_grad_batches=1))

    assert_as_then("lightning", agreed(1, work))
    assert_as_then("lightning", agreed(3, lambda: work(STORED / "step=5.ckpt")))


def test_a_hugging_face_checkpoint_of_version_1_resumes(tmp_path):
    def work(checkpoint=None):
        (trainer := build(tmp_path)).train(checkpoint)
        return flat(trainer.model)

    assert_as_then("transformers", agreed(1, work))
    copy = shutil.copytree(STORED / "checkpoint-6", tmp_path / "copy")
    assert_as_then("transformers", agreed(3, lambda: work(str(copy))))


def test_the_values_that_users_have_pickled_load():
    stored = pickle.loads((STORED / "values.pickle").read_bytes())
    assert stored == (seedbank.GeneratorState(7, 8), seedbank.Reservation(7, 8, 4))


@pytest.fixture
def stored(tmp_path):
    """The files of release 0.2.0, and what its jobs ended with."""
    shutil.unpack_archive(ROOT / "tests/data/v3/jobs.tar.xz", tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_a_checkpoint_of_version_2_resumes_with_its_records(stored, tmp_path, name):
    def work():
        if name == "lightning":
            return stored_jobs.fit(folder, folder / "step=6.ckpt", 3)
        return stored_jobs.hugging_face(folder, folder / "checkpoint-6")

    folder = tmp_path / name
    before = seedbank.steps(folder).losses
    outcomes, warned = on_ranks(3, with_log(work))
    (weights, log) = outcomes[0]
    assert weights == pytest.approx(stored[name], abs=1e-4)
    # Another CPU rounds otherwise.
    assert_one(log + warned, "may be because" if warned else "as recorded before")
    assert seedbank.steps(folder).losses == pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["torch.save", "DCP"])
@pytest.mark.parametrize("name", ["stream", "indexed"])
def test_a_loaders_state_of_version_2_loads(stored, tmp_path, name, is_sharded):
    def made():
        return stored_jobs.loader(stored_jobs.Stream() if name == "stream" else stored_jobs.ROWS)

    def rest(loader):
        return [digest(it["x"] for it in step.batches.values()) for step in loader]

    loader = made()
    if is_sharded:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=name == "stream")
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / name, planner=planner, no_dist=True)
    else:
        loader.load_state_dict(torch.load(tmp_path / f"{name}.pt"))
    assert rest(loader) == rest(made())[5:]


def test_a_label_that_was_used_twice_gives_the_same_draw_after_a_resize(stored, tmp_path):
    drawn, _ = on_ranks(
        1, lambda: stored_jobs.draw_after_a_resize(tmp_path / "run", stored["checkpoint"])
    )
    assert drawn == [stored["draw"]]
