"""The regularizers that suit a model and its data, where they go, and how strong they may be."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from corral import regularizers as parts
from corral.core import Recipe, Regularizer
from corral.core.randomness import seeded
from corral.core.trees import features, tensors
from corral.errors import CorralError
from corral.families.module import ModuleFamily
from corral.families.profile import has_classes
from corral.training.batches import Examples
from corral.trials.dataset import sample_inputs
from corral.trials.types import NO_ROWS, Trial, TrialConfig
from corral.tuning.space import Range, Space
from corral.tuning.symmetries import Neighbours
from corral.validation.splits import Split


def propose(family: ModuleFamily) -> Space:
    """Every range that applies, less those that fail a step on this model, loss and optimizer."""
    with seeded(0, family.device):
        model, batch = family.build(0), family.example
        notes: list[str] = []
        floats = [values for values in features(batch.x) if values.is_floating_point()]
        images = bool(floats) and floats[0].ndim == 4
        recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
        # Smoothing pays where labels are all but certain. Gates need large weights, which decay denies.
        smoothing = 0.1 if images and family.profile.logit_layer else 0.03
        ranges = [
            Range(parts.WeightDecay(0.03 if recurrent else 0.1), 0.01, 3.0),
            Range(parts.Dropout(0.25), 0.05, 0.6),
            Range(parts.LabelSmoothing(smoothing), 0.01, 0.3),
            Range(parts.EMA(0.97), 0.9, 0.995),
            *_for_sequences(model),
        ]
        if images:
            for_images, notes = _for_images(family, batch)
            ranges += for_images
        elif floats:
            ranges += _for_vectors(model, floats[0])
        if family.unlabelled is not None:
            ranges += _for_unlabelled(floats, has_classes(family.loss))
        if not takes_step(family, *(each.part for each in ranges)):
            ranges = [each for each in ranges if takes_step(family, each.part)]
    return Space(*ranges, notes=notes)


def takes_step(family: ModuleFamily, *regularizers: Regularizer) -> bool:
    """Whether the family can train under these parts, or one of them is refused."""
    config = TrialConfig(Recipe(*regularizers), 1e-3, 1, family.setup.batch_size)
    trial = Trial(config, Split(family.data.sample(config.batch_size), NO_ROWS), seed=0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loop = family.start([trial])
            loop.advance()
            loop.objective.remove()
    except CorralError:
        return False
    return True


def _for_sequences(model: nn.Module) -> Iterator[Range]:
    if any(isinstance(layer, nn.Embedding) for layer in model.modules()):
        yield Range(parts.Dropout(0.1, on=nn.Embedding), 0.03, 0.5)
    if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        yield Range(parts.DropConnect(0.25, on="*weight_hh*"), 0.05, 0.7)


def _for_vectors(model: nn.Module, x: Tensor) -> Iterator[Range]:
    yield _scaled(parts.InputNoise(0.1), 0.02, 0.8, _spread(x))
    yield Range(parts.Mixup(0.3), 0.1, 2.0, usual=False)
    if x.ndim == 2:
        yield Range(parts.SwapNoise(0.08), 0.02, 0.3, usual=False)
        readers = (
            name
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear) and layer.in_features == x.shape[1]
        )
        if (first := next(readers, None)) is not None:
            yield Range(parts.GroupLasso(0.005, on=first, over="inputs"), 0.0003, 0.05, usual=False)


def _for_images(family: ModuleFamily, batch: Examples) -> tuple[list[Range], list[str]]:
    size = next(values for values in features(batch.x) if values.ndim == 4).shape[2:]
    ranges, notes, warps = [], [], False
    if any(target.ndim > 2 and target.shape[-2:] == size for target in tensors(batch.y)):
        ranges.append(Range(parts.Mirror(0.5), 0.5, 0.5))
        notes.append("The targets lie on the pixels, so they are mirrored and moved with their images.")
    elif (sample := sample_inputs(family.data, family.setup.batch_size)) is not None and sample[0].ndim == 4:
        neighbours = Neighbours(*sample)
        warps = neighbours.warps_pay()
        for mirror in (parts.Mirror(0.5), parts.Mirror(0.5, vertical=True)):
            safe, reason = neighbours.rule_on(mirror)
            if safe:
                ranges.append(Range(mirror, 0.5, 0.5))
            notes.append(reason)
    pixels = max(min(size) / 16, 0.3)
    # Drawn things, such as handwriting, vary in slant and size more than they turn.
    affine = parts.Affine(1.0, degrees=12.0, scale=0.2, shear=0.4, shift=0.08) if warps else parts.Affine(0.5)
    ranges += [
        Range(affine, 0.25, 2.0, usual=warps),
        _scaled(parts.Shift(1.0), 0.35, 2.0, pixels, usual=not warps),
        Range(parts.Cutout(0.3), 0.15, 0.6, usual=False),
        Range(parts.Mixup(0.2), 0.1, 1.5, usual=False),
        Range(parts.CutMix(0.5), 0.1, 1.5, usual=False),
    ]
    return ranges, notes


def _for_unlabelled(floats: list[Tensor], classes: bool) -> Iterator[Range]:
    """The parts that learn from inputs without targets."""
    if floats:
        distance = _spread(floats[0]) * floats[0][0].numel() ** 0.5
        yield _scaled(parts.VAT(0.2), 0.03, 0.8, distance, usual=False)
    else:
        yield Range(parts.VAT(2.0, on=nn.Embedding), 0.3, 10.0, usual=False)
    # These two take their augmentation and noise from the rest of the recipe.
    yield Range(parts.MeanTeacher(1.0, decay=0.9), 0.2, 8.0, usual=False)
    if classes:
        yield Range(parts.PseudoLabels(1.0, threshold=0.8), 0.2, 4.0, usual=False)


def _spread(x: Tensor) -> float:
    """The deviation of a typical input, which one column on a large scale does not set."""
    deviations = x.float().std(0, correction=0).flatten()
    varying = deviations[deviations > 0]
    return float(torch.quantile(varying[:1_000_000], 0.5)) if len(varying) else 1.0


def _scaled(part: Regularizer, low: float, high: float, unit: float, usual: bool = True) -> Range:
    start, low, high = (float(f"{each * unit:.2g}") for each in (part.strengths_at(0)[0], low, high))
    return Range(part.at(start), low, high, usual)
