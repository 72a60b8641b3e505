import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import corral
from tests.images.shapes import drawings


def propose(images, labels):
    x, y = torch.tensor(images[:, None]).float(), torch.tensor(np.unique(labels, return_inverse=True)[1])
    return corral.propose_space(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 10)), (x / 255, y)
    )


def mirrors(space):
    return ["vertical" if each.part.vertical else "sideways" for each in space.only(corral.Mirror)]


def test_digits_are_warped_but_not_mirrored_and_it_says_so():
    digits = load_digits()
    space = propose(digits.images, digits.target)
    assert not mirrors(space)
    assert "Mirroring left to right is refused" in space.notes[0]
    assert list(space.only(corral.Affine))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["bar", "ring", "dash"], ["sideways", "vertical"]),
        (["bar", "roof", "floor"], ["sideways"]),
        (["slash", "backslash"], []),
    ],
)
def test_only_the_mirrors_that_keep_labels_are_proposed(names, expected):
    assert mirrors(propose(*drawings(names))) == expected


def test_one_pair_of_classes_among_many_is_enough_to_refuse():
    space = propose(*drawings(["bar", "ring", "dash", "cross", "roof", "floor", "slash", "backslash"], 320))
    assert not mirrors(space)
    assert "one class look like another" in space.notes[0]


def test_without_evidence_nothing_is_mirrored():
    images, labels = drawings(["bar", "ring"])
    space = propose(images, np.random.default_rng(0).permutation(labels))
    assert not mirrors(space)
    assert "too little to show" in space.notes[0]


def test_masks_move_with_their_images():
    x = torch.tensor(drawings(["slash"], 80)[0][:, None]) / 255
    masks = (x[:, 0] > 0.5).long()
    found = corral.search(lambda: nn.Conv2d(1, 2, 1), (x, masks), lr=0.3, epochs=10, rounds=1, n_jobs=1)
    assert mirrors(found.space) == ["sideways"]
    assert (found.model(x).argmax(1) == masks).float().mean() > 0.95
    assert found.report(effort=0.2).findings[0].has_skill
