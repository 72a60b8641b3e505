import math

import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage, stats
from torch import nn
from torch.testing import assert_close

import corral
from tests.regularizers.oracles import seen_by

MOVES = [corral.Shift(2), corral.Shift(2, padding="zeros"), corral.Affine(), corral.Mirror(0.5)]


@pytest.mark.parametrize(
    ("padding", "mode"), [("zeros", "grid-constant"), ("border", "nearest"), ("reflection", "mirror")]
)
def test_shift_is_scipys_with_every_offset_drawn_for_some_example(padding, mode):
    image = torch.rand(2, 5, 7)
    offsets = [(0, down, right) for down in range(-2, 3) for right in range(-2, 3)]
    shifted = torch.stack(
        [torch.tensor(ndimage.shift(image.numpy(), o, order=0, mode=mode)) for o in offsets]
    )
    found = corral.Shift(2, padding).apply(image.expand(1000, 2, 5, 7))
    matches = (found[:, None] == shifted).flatten(2).all(2)
    assert (matches.sum(1) == 1).all()
    assert stats.chisquare(matches.sum(0).numpy()).pvalue > 0.01


def test_an_affine_shift_is_scipys_bilinear_shift():
    images = torch.zeros(8, 2, 9, 11)
    images[:, 0], images[:, 1, 4, 5] = torch.rand(8, 9, 11), 1
    moved = corral.Affine(degrees=0, scale=0, shear=0, shift=0.2, padding="zeros").apply(images)
    for before, after in zip(images.numpy(), moved.numpy(), strict=True):
        down, right = ndimage.center_of_mass(after[1])
        assert max(abs(down - 4) / 9, abs(right - 5) / 11) <= 0.2
        assert_close(after[0], ndimage.shift(before[0], (down - 4, right - 5), order=1, mode="grid-constant"))


def test_rotation_is_rigid_on_an_oblong_image_and_spans_its_limit():
    rows, columns = torch.meshgrid(torch.arange(-7.0, 8), torch.arange(-12.0, 13), indexing="ij")
    images = torch.stack([rows, columns]).expand(300, 2, 15, 25)
    sources = corral.Affine(0.5, degrees=60, scale=0, shear=0, shift=0).apply(images)[:, :, 7, 12 + 4]
    assert_close(sources.norm(dim=1), torch.full((300,), 4.0))
    assert 29 < math.degrees(sources[:, 0].atan2(sources[:, 1]).abs().max()) <= 30


@pytest.mark.parametrize("vertical", [False, True])
def test_mirror_flips_the_asked_share(vertical):
    images = torch.rand(2000, 1, 2, 3)
    found = corral.Mirror(0.3, vertical).apply(images)
    flipped = (found == images.flip(-2 if vertical else -1)).flatten(1).all(1)
    assert torch.equal(found[~flipped], images[~flipped])
    assert flipped.double().mean() == pytest.approx(0.3, abs=0.03)


def test_cutout_blanks_one_box_in_each_image_and_leaves_the_targets():
    labels = torch.ones(200, 8, 12)
    images, same = corral.Cutout(0.5, fill=-1).apply(torch.rand(200, 2, 8, 12), labels)
    boxes = images == -1
    assert torch.equal(boxes, boxes.any(2, keepdim=True) & boxes.any(3, keepdim=True))
    assert boxes.sum((2, 3)).max() == 4 * 6
    assert len(boxes.unique(dim=0)) > 50
    assert torch.equal(same, labels)


@pytest.mark.parametrize("part", MOVES, ids=repr)
def test_per_pixel_targets_move_with_the_image_and_other_targets_stay(part):
    regions = F.interpolate(torch.randint(1, 5, (16, 1, 2, 2)).double(), size=(20, 20))
    targets = {"mask": regions[:, 0].to(torch.uint8), "depth": regions, "class": torch.arange(16)}
    images, moved = part.apply(regions, targets)
    known = moved["mask"].long() != -100
    assert not torch.equal(images, regions)
    assert_close(moved["depth"].nan_to_num(0), images)
    assert (moved["mask"] == images[:, 0].round())[known].double().mean() > 0.95
    assert torch.equal(known, images[:, 0] > 0)
    assert torch.equal(moved["class"], targets["class"])


@pytest.mark.parametrize("part", [*MOVES, corral.Cutout(0.5), corral.CutMix(1.0)], ids=repr)
def test_channels_last_is_kept_and_changes_no_value(part):
    images = torch.rand(6, 3, 5, 7)
    found = part.apply(images.contiguous(memory_format=torch.channels_last), seed=1)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert_close(found, part.apply(images, seed=1))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [(torch.ones(4, 9), None, "needs images"), (torch.ones(4, 1, 8, 8), torch.ones(4, 4, 4), "own size")],
)
def test_image_transforms_refuse_what_they_cannot_move(x, y, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.Shift(1).apply(x, y)


def focal(output, y):
    losses = F.cross_entropy(output, y, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


@pytest.mark.parametrize("rows", [1, 3, 32])
@pytest.mark.parametrize(
    ("loss", "plain", "targets"),
    [
        ("cross_entropy", F.cross_entropy, lambda n: torch.randint(3, (n,))),
        ("cross_entropy", F.cross_entropy, lambda n: torch.rand(n, 3).softmax(1)),
        ("binary_cross_entropy", F.binary_cross_entropy_with_logits, lambda n: torch.rand(n, 3).round()),
        ("mse", F.mse_loss, lambda n: torch.randn(n, 3)),
        (focal, lambda out, y: focal(out, y).mean(), lambda n: torch.randint(3, (n,))),
    ],
)
def test_mixup_is_the_weighted_sum_of_two_plain_losses(loss, plain, targets, rows):
    model, y = nn.Sequential(nn.Flatten(), nn.Linear(rows, 3)), targets(rows)
    x = torch.eye(rows).view(rows, rows, *[1] * (rows % 4))
    objective = corral.Objective(model, corral.Mixup(5.0), loss)
    mixed = seen_by(model[1], lambda: objective(x, y))
    share = mixed.diagonal().min()
    partners = (mixed - share * torch.eye(rows)).argmax(1)
    output = model(mixed)
    assert_close(objective.data_loss, share * plain(output, y) + (1 - share) * plain(output, y[partners]))


@pytest.mark.parametrize("alpha", [0.2, 2.0])
def test_the_mixing_share_is_beta_distributed(alpha):
    shares = corral.Noise(torch.device("cpu")).symmetric_beta(torch.full((2000,), alpha))
    assert stats.kstest(shares.numpy(), lambda x: 2 * stats.beta.cdf(x, alpha, alpha) - 1).pvalue > 0.01


def test_cutmix_mixes_losses_by_the_area_pasted():
    model, x = (
        nn.Sequential(nn.Flatten(), nn.Linear(6 * 64, 6)),
        torch.eye(6)[..., None, None].repeat(1, 1, 8, 8),
    )
    objective = corral.Objective(model, corral.CutMix(5.0))
    mixed = seen_by(model[0], lambda: objective(x, torch.arange(6)))
    assert not torch.equal(mixed, x)
    assert_close(objective.data_loss, F.cross_entropy(model(mixed), mixed.mean((2, 3))))


def test_cutmix_pastes_per_pixel_targets():
    model, y = nn.Conv2d(6, 6, 1), torch.arange(6)[:, None, None].repeat(1, 8, 8)
    objective = corral.Objective(model, corral.CutMix(5.0))
    mixed = seen_by(model, lambda: objective(F.one_hot(y).movedim(-1, 1).double(), y))
    assert not torch.equal(mixed.argmax(1), y)
    assert_close(objective.data_loss, F.cross_entropy(model(mixed), mixed.argmax(1)))


def test_augment_takes_kornia_and_a_seed_repeats_it_without_touching_global_state():
    kornia = pytest.importorskip("kornia.augmentation")
    images, part = torch.rand(200, 1, 4, 4), corral.Augment(1.0, kornia.RandomHorizontalFlip(p=0.5))
    state = torch.get_rng_state()
    found = part.apply(images, seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(found, part.apply(images, seed=3))
    assert 70 < (found == images.flip(-1)).flatten(1).all(1).sum() < 130
    objective = corral.Objective(model := nn.Conv2d(1, 1, 1), part, "mse").eval()
    assert torch.equal(seen_by(model, lambda: objective(images, images)), images)


def test_a_torchvision_transform_is_called_on_each_example_and_cannot_edit_the_callers_batch():
    class Jitter(nn.Module):
        __module__ = "torchvision.transforms.v2"

        def forward(self, image):
            return image.add_(torch.rand(()))

    images = torch.zeros(5, 1, 2, 2)
    assert len(corral.Augment(1.0, Jitter()).apply(images).unique()) == 5
    assert not images.any()


def test_augment_moves_boxes_with_the_examples_that_it_changes():
    def mirror(images, y):
        return images.flip(-1), {"boxes": 1 - y["boxes"]}

    def loss(output, y):
        return (output.flatten(1) - y["boxes"]).square().sum(1)

    images, y = torch.rand(40, 1, 3, 3), {"boxes": torch.rand(40, 4)}
    objective = corral.Objective(model := nn.Conv2d(1, 4, 3), corral.Augment(0.5, mirror, targets=True), loss)
    seen = seen_by(model, lambda: objective(images, y))
    changed = (seen != images).flatten(1).any(1, keepdim=True)
    assert 10 < changed.sum() < 30
    assert_close(
        objective.data_loss, loss(model(seen), {"boxes": (1 - y["boxes"]).where(changed, y["boxes"])}).mean()
    )


def test_augment_refuses_a_missing_probability_and_a_partial_resize():
    with pytest.raises(corral.CorralError, match=r"Augment\(1.0, function\)"):
        corral.Augment(torch.neg)
    with pytest.raises(corral.CorralError, match="keep their shapes"):
        corral.Augment(0.5, lambda x: x[:, :1]).apply(torch.ones(3, 2))


def test_swap_noise_takes_the_asked_share_of_cells_evenly_from_the_same_column():
    table = torch.arange(10 * 4000).view(10, 4000)
    found = corral.SwapNoise(0.3).apply(table)
    assert torch.equal(found % 4000, table % 4000)
    assert (found != table).double().mean() == pytest.approx(0.3 * 0.9, abs=0.01)
    assert stats.chisquare((found[found != table] // 4000).bincount().numpy()).pvalue > 0.01
