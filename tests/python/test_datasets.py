"""What `Streams.dataset` notices and passes on. `test_scopes.py` has its draws."""

import albumentations
import numpy as np
import pytest
import torch
import transformers
from ranks import on_ranks
from torch.utils import data

import seedbank

# A warning in a loader's worker is an error there, which torch raises again here.
pytestmark = pytest.mark.filterwarnings("error::seedbank.SeedbankWarning")


class Noisy:
    classes = ("cat", "dog")

    def __init__(self, length=8):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"x": index + torch.rand(1)}


def keyed(dataset=None, exact=None, **options):
    return seedbank.Streams(1, exact=exact).dataset(
        Noisy() if dataset is None else dataset, **options
    )


def values(loader):
    return [batch["x"].item() for batch in loader]


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": None}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=str,
)
def test_an_epoch_that_nobody_advances_is_refused_or_noticed_once(options):
    if not options.get("persistent_workers"):
        values(loader := data.DataLoader(keyed(), **options))
        with pytest.raises(seedbank.InexactError, match="set_epoch was not called"):
            values(loader)
    loader = data.DataLoader(keyed(exact=False), **options)
    first = values(loader)
    with pytest.raises(seedbank.SeedbankWarning, match="set_epoch was not called"):
        values(loader)
    assert values(loader) == first


def test_it_is_noticed_in_a_dataset_too_large_to_remember(monkeypatch):
    monkeypatch.setattr("seedbank._local.repeats._MOST_WATCHED", 512)
    dataset = keyed(Noisy(10**9))
    loader = data.DataLoader(dataset, 100, sampler=range(0, 10**9, 900_001))
    list(loader)
    with pytest.raises(seedbank.InexactError, match="set_epoch was not called"):
        next(iter(loader))


def test_an_index_that_comes_again_is_noticed():
    dataset = keyed()
    dataset.set_epoch(0)
    with pytest.raises(seedbank.InexactError, match="sampler repeats indices"):
        values(data.DataLoader(dataset, sampler=data.WeightedRandomSampler([20] + [1] * 7, 40)))


def test_correct_use_gets_no_warning():
    constant = [{"x": torch.ones(1)}] * 8
    for dataset in (keyed(repeats=True), keyed(constant)):
        assert values(data.DataLoader(dataset)) == values(data.DataLoader(dataset))

    looked_at, told_late, resumed = keyed(), keyed(), keyed()
    looked_at[0], next(iter(data.DataLoader(looked_at, 4))), resumed[0]
    drawn = []
    for epoch in range(3):
        looked_at.set_epoch(epoch), resumed.set_epoch(epoch + 3)
        for dataset in (looked_at, told_late, resumed):
            drawn += values(data.DataLoader(dataset))
        looked_at[0], told_late.set_epoch(epoch + 1)
    assert len(set(drawn)) == 6 * 8


class Linear(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def test_the_stock_hugging_face_trainer_is_stopped_on_two_ranks(tmp_path):
    def train():
        options = {"per_device_train_batch_size": 2, "save_steps": 6, "use_cpu": True}
        arguments = transformers.TrainingArguments(str(tmp_path), num_train_epochs=3, **options)
        transformers.Trainer(Linear(1, 1), arguments, train_dataset=keyed()).train()

    assert on_ranks(1, train) == ([None], [])
    assert "set_epoch was not called" in str(on_ranks(2, train)[0][0])


def test_the_wrapped_datasets_attributes_epoch_and_batched_reads_come_through():
    class Batched(Noisy):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitems__(self, indices):
            return [(self.epoch, len(indices))] * len(indices)

    class DrawsInBatches(Noisy):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    dataset = keyed(Batched())
    assert dataset.classes == ("cat", "dog") and not hasattr(dataset, "targets")
    loader = data.DataLoader(dataset, 8, num_workers=1, persistent_workers=True, collate_fn=set)
    for epoch in (0, 5):
        dataset.set_epoch(epoch)
        assert (list(loader), dataset.dataset.epoch) == ([{(epoch, 8)}], epoch)
    [batch] = data.DataLoader(keyed(DrawsInBatches()), 8)
    assert batch["x"].flatten().tolist() == values(data.DataLoader(keyed()))


class Crops:
    def __init__(self):
        steps = [albumentations.RandomCrop(4, 4), albumentations.HorizontalFlip()]
        self.augment = albumentations.Compose(steps)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = np.arange(2**16, dtype=np.float32).reshape(256, 256, 1)
        return {"x": self.augment(image=image)["image"][0, 0, 0]}


def test_a_private_pipeline_is_reseeded_for_each_sample():
    def epochs(**options):
        crops = Crops()
        dataset = keyed(crops, reseed=crops.augment.set_random_seed)
        loader = data.DataLoader(dataset, **options)
        return [it for epoch in range(2) for it in dataset.set_epoch(epoch) or values(loader)]

    with pytest.raises(seedbank.InexactError, match="reseed="):
        values(data.DataLoader(keyed(Crops()), num_workers=2))
    alone = epochs()
    assert len(set(alone)) == 16 and epochs(num_workers=2) == alone
