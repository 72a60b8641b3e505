"""The search's estimate does not flatter, whatever form the data has."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler

import corral
from corral.training.budget import Budget
from corral.training.loop import Loop
from corral.trials.dataset import IndexedData
from corral.tuning.folds import make_folds
from tests.tuning.problems import Perceptron, noisy

CPU = torch.device("cpu")
plain = partial(corral.search, space=corral.Space(), lr=0.01, epochs=15, rounds=1, n_jobs=1)


def as_dataset(*tensors):
    return Subset(TensorDataset(*tensors), range(len(tensors[0])))


def folds_of(data, classes=True, **validation):
    return make_folds(IndexedData(data, CPU), None, classes, 0, Budget(), **validation)


def test_copies_in_a_dataset_do_not_flatter():
    x, y = noisy(50)[0].repeat(4, 1), (torch.arange(50) % 2).repeat(4)
    assert plain(Perceptron, as_dataset(x, y)).loss.value > 0.55


@pytest.mark.parametrize("labels", [torch.Tensor.long, torch.Tensor.float, lambda y: y.float()[:, None]])
@pytest.mark.parametrize("form", [as_dataset, lambda *tensors: tensors])
def test_rare_classes_are_spread_over_the_folds(form, labels):
    y = torch.arange(200) < 10
    folds = folds_of(form(noisy()[0], labels(y)))
    assert {int(y[split.validation].sum()) for split in (folds.scoring, *folds.racing)} == {2}


def test_copies_of_a_sequence_stay_together_however_they_are_padded():
    random = np.random.default_rng(0)
    rows = [(random.integers(1, 50, random.integers(5, 30)).tolist(), row % 2) for row in range(150)] * 2

    def pad(batch):
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(each) for each, _ in batch], batch_first=True)
        return {"input_ids": tokens, "attention_mask": tokens > 0}, torch.tensor([y for _, y in batch])

    units = folds_of(DataLoader(rows, 8, collate_fn=pad)).units
    assert np.array_equal(units[:150], units[150:])
    assert len(set(units)) == 150


def test_forward_in_time_it_is_scored_on_the_latest_rows_after_an_embargo():
    times = torch.randperm(200, generator=torch.Generator().manual_seed(0))
    folds = folds_of(noisy(), times=times, embargo=5)
    assert times[folds.scoring.validation].min() == 175
    for train, validation in (folds.scoring, *folds.racing):
        assert times[train].max() == times[validation].min() - 6


def test_overlapping_windows_draw_a_warning_with_both_estimates():
    series = torch.randn(419, generator=torch.Generator().manual_seed(0)) / 10 + torch.linspace(-2, 2, 419)
    x, y = series.unfold(0, 20, 1), torch.linspace(0, 5, 400).sin()
    model = partial(Perceptron, outputs=1)
    with pytest.warns(corral.CorralWarning, match="times=") as caught:
        found = plain(model, (x, y), loss="mse", epochs=20)
    assert "Validation runs forward in time" in " ".join(found.notes)
    assert str(caught[0].message) in found.notes


@pytest.mark.filterwarnings("error")
def test_independent_rows_draw_no_warning():
    assert len(plain(Perceptron, as_dataset(*noisy()), epochs=1).trials) == 0


def test_a_dataset_that_augments_at_random_is_noticed():
    class Jittered(Dataset):
        x, y = noisy(60)

        def __len__(self):
            return 60

        def __getitem__(self, row):
            return self.x[row] + torch.randn(20), self.y[row]

    with pytest.warns(corral.CorralWarning, match="Pass valid="):
        plain(Perceptron, Jittered(), epochs=1)
    assert "augmented" not in " ".join(plain(Perceptron, Jittered(), valid=noisy(20), epochs=1).notes)


def test_a_weighted_sampler_steers_training_but_not_validation():
    x, y = noisy()[0], (torch.arange(200) < 20).long()
    sampler = WeightedRandomSampler(torch.tensor([1.0, 9.0])[y], 200)
    data = IndexedData(DataLoader(list(zip(x, y, strict=True)), 10, sampler=sampler), CPU)
    drawn = torch.cat([labels for _, labels in data.for_training(np.arange(200), 10, seed=0)])
    assert drawn.float().mean() == pytest.approx(0.5, abs=0.1)
    assert torch.equal(data.batches(np.arange(200), 200)[0].y, y)


def test_a_harder_last_block_of_time_is_scored_as_it_is():
    x, _ = noisy(400)
    y = x[:, 0] + 3.0 * (torch.arange(400) >= 350)
    space = corral.Space(corral.Range(corral.Dropout(0.1), 0.05, 0.5))
    found = plain(
        partial(Perceptron, outputs=1), (x, y), loss="mse", times=torch.arange(400), space=space, epochs=4
    )
    assert found.trials.score.min() < 1 < 7 < found.loss.value


def test_a_final_training_that_goes_wrong_gives_way_to_the_best_trial(monkeypatch):
    def collapsing(loop, rate):
        step(loop, rate)
        if not isinstance(loop.objective.model, corral.Stack):
            nn.init.zeros_(loop.objective.model.head.weight)

    (x, _), step = noisy(), Loop._train_step
    monkeypatch.setattr(Loop, "_train_step", collapsing)
    space = corral.Space(corral.Range(corral.Dropout(0.1), 0.05, 0.5))
    found = plain(partial(Perceptron, outputs=1), (x, x[:, 0]), loss="mse", space=space, epochs=8)
    assert "did worse than a trial" in " ".join(found.notes)
    assert (found.model(x)[:, 0] - x[:, 0]).square().mean() < 0.3
