import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats
from torch.testing import assert_close

import corral
from corral.regularizers import colors


def test_a_crop_is_a_box_within_the_image_of_uniform_area_and_its_target_moves_with_it():
    centres = (torch.arange(20) + 0.5) / 20
    positions = torch.stack(torch.meshgrid(centres, centres, indexing="ij")).expand(1000, 2, 20, 20)
    cropped, target = corral.ResizedCrop(0.8).apply(positions, positions[:, 0], seed=0)
    assert torch.equal(cropped[:, 0], target)
    sides = (cropped[..., 15, 15] - cropped[..., 5, 5]) * 2
    middles = cropped[..., 9:11, 9:11].mean((2, 3))
    assert stats.kstest(sides.prod(1).numpy(), stats.uniform(0.2, 0.8).cdf).pvalue > 0.01
    assert 1.3 < (sides[:, 0] / sides[:, 1]).max() <= 4 / 3
    places = (middles - sides / 2) / (1 - sides)
    assert ((places > 0) & (places < 1)).all()
    assert stats.kstest(places.flatten().numpy(), "uniform").pvalue > 0.01


PILLOW = [
    *(
        (operation, amount, lambda image, kind=kind, amount=amount: kind(image).enhance(1 + amount))
        for amount in (-0.6, 0.6)
        for operation, kind in [
            (colors.brightness, ImageEnhance.Brightness),
            (colors.contrast, ImageEnhance.Contrast),
            (colors.saturation, ImageEnhance.Color),
            (colors.sharpness, ImageEnhance.Sharpness),
        ]
    ),
    (colors.posterize, -0.5, lambda image: ImageOps.posterize(image, 5)),
    (colors.solarize, 0.5, lambda image: ImageOps.solarize(image, 128)),
    (colors.autocontrast, 1.0, ImageOps.autocontrast),
    (colors.equalize, -1.0, ImageOps.equalize),
]


@pytest.mark.parametrize(("operation", "amount", "expected"), PILLOW)
def test_each_colour_operation_is_pillows(operation, amount, expected):
    pixels = (torch.rand(160, 160, 3) * 180 + 30).to(torch.uint8)
    wanted = torch.tensor(np.array(expected(Image.fromarray(pixels.numpy())))).double()
    found = operation(pixels.permute(2, 0, 1)[None, None] / 255, torch.full((1, 1, 1, 1, 1), amount))
    found = found[0, 0].clamp(0, 1).permute(1, 2, 0) * 255
    assert_close(found[1:-1, 1:-1], wanted[1:-1, 1:-1], rtol=0, atol=3)  # Pillow rounds at each stage


def test_each_image_gets_one_operation_and_each_is_as_likely(monkeypatch):
    marks = [lambda images, amount, k=k: images + k / 10 for k in range(9)]
    monkeypatch.setattr(colors, "OPERATIONS", marks)
    images = torch.rand(4, 1, 1, 1) / 100
    added = torch.stack([corral.Recolor().apply(images, seed=seed) - images for seed in range(150)]) * 10
    assert_close(added, added.round())
    for one_image in added.round().long().flatten(1).T:
        assert stats.chisquare(one_image.bincount(minlength=9).numpy()).pvalue > 0.01


def test_recolouring_keeps_the_range_and_the_target_and_undoes_a_normalisation():
    images, masks = torch.rand(18, 3, 6, 6), torch.rand(18, 6, 6)
    changed, same_masks = corral.Recolor().apply(images, masks, seed=0)
    assert 0 <= changed.min() < changed.max() <= 1
    assert torch.equal(same_masks, masks)
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.3, 0.25]])[..., None, None]
    part = corral.Recolor(mean=mean.flatten().tolist(), std=std.flatten().tolist())
    assert_close(part.apply((images - mean) / std, seed=0) * std + mean, changed)
    whole = corral.Recolor().apply((images * 255).to(torch.uint8), seed=0)
    assert whole.dtype == torch.uint8
    assert (whole / 255 - changed).abs().mean() < 0.02


@pytest.mark.parametrize("side", ["left", "right"])
def test_token_dropout_has_its_rate_and_spares_special_tokens_padding_and_labels(side):
    ids = torch.tensor([1, 5, 6, 3, 7, 8, 2, 0, 0]).repeat(2000, 1)
    ids = ids.flip(1) if side == "left" else ids
    x = {"labels": ids.clone(), "input_ids": ids, "attention_mask": (ids != 0).long()}
    hidden = corral.TokenDropout(0.25, keep=[3]).apply(x, seed=0)
    replaced = corral.TokenDropout(0.25, replacement=4, keep=[3]).apply(x, seed=0)
    dropped = replaced["input_ids"] != ids
    assert_close(dropped.double().mean(0), 0.25 * (ids[0] > 4), rtol=0.15, atol=0)
    assert_close(replaced, x | {"input_ids": ids.masked_fill(dropped, 4)})
    assert_close(hidden, x | {"attention_mask": x["attention_mask"] * ~dropped})


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: corral.TokenDropout(0.1).apply(torch.ones(2, 3, dtype=torch.long)), "replacement="),
        (lambda: corral.TokenDropout(0.1, 0).apply(torch.ones(2, 3)), "needs token ids"),
        (lambda: corral.TokenDropout(0.1, keep=["[CLS]"]), "list of token ids"),
        (lambda: corral.Recolor(mean=[0.5]), "mean and std"),
        (lambda: corral.Recolor(mean=[0, 0], std=[1, 1]).apply(torch.ones(2, 3, 4, 4)), "3 channel"),
    ],
)
def test_misuse_is_refused(attempt, message):
    with pytest.raises(corral.CorralError, match=message):
        attempt()
