"""The rate, the length and the regularizers that suit a pretrained model, before any trial."""

import math
from collections.abc import Iterator

import numpy as np
from torch import nn

from corral import regularizers as parts
from corral.core.dict_batches import holds_causal_model
from corral.core.trees import features, tensors
from corral.families.pretrained import PretrainedFamily
from corral.families.profile import CONVOLUTIONS, has_classes
from corral.trials.dataset import sample_inputs
from corral.tuning.proposals import takes_step
from corral.tuning.rates import rate_against_adam
from corral.tuning.space import Range, Space
from corral.tuning.symmetries import Neighbours

# Adam's best rate falls in proportion to a layer's width: these give 5e-5 and 1e-3 at a width of 768.
_RATE_BY_WIDTH = 0.0384
_ADAPTER_RATE_BY_WIDTH = 0.768
_CONVOLUTION_RATE = 0.004  # of the size of the weights, since batch norm leaves that size free
_HIGHEST_RATE = 1e-3
_GRADIENT_DESCENT_FACTOR = 30.0
_STEPS = 120
_ADAPTER_STEPS = 75
_FEWEST_EPOCHS = 3
_MOST_EPOCHS = 10


def plain_rate(family: PretrainedFamily) -> float:
    """The rate of a plain fine-tune."""
    model, setup = family.template.model, family.setup
    filters = [layer.weight.detach() for layer in model.modules() if isinstance(layer, CONVOLUTIONS)]
    matrices = [each for each in model.parameters() if each.ndim == 2]
    sizes = [each.numel() for each in matrices]
    width = np.average([min(each.shape) for each in matrices], weights=sizes) if matrices else 1.0
    if not family.template.tunable:
        rate = _ADAPTER_RATE_BY_WIDTH / width
    elif sum(each.numel() for each in filters) > sum(sizes):
        rate = _CONVOLUTION_RATE * np.median([float(each.float().square().mean().sqrt()) for each in filters])
    else:
        rate = _RATE_BY_WIDTH / width
    factor = 1.0 if setup.optimizer is None else rate_against_adam(setup.optimizer)
    return float(f"{min(rate, _HIGHEST_RATE) * (factor or _GRADIENT_DESCENT_FACTOR):.1g}")


def steps_per_epoch(family: PretrainedFamily, rows: int) -> float:
    return math.ceil(rows / family.setup.batch_size) / family.setup.accumulation


def plain_epochs(family: PretrainedFamily) -> int:
    """The length of a plain fine-tune. Few rows need more epochs, to make steps enough."""
    steps = _STEPS if family.template.tunable else _ADAPTER_STEPS
    return min(max(round(steps / steps_per_epoch(family, family.data.rows)), _FEWEST_EPOCHS), _MOST_EPOCHS)


def propose_for_pretrained(family: PretrainedFamily) -> Space:
    """In the order in which they are tried. Whether one that is not usual applies is found on its turn."""
    x = family.example.x
    notes: list[str] = []
    ranges = []
    if family.profile.logit_layer is not None:  # calibration takes back the confidence that it costs
        ranges.append(Range(parts.LabelSmoothing(0.1), 0.03, 0.3))
    if any(each.ndim == 4 and each.is_floating_point() for each in features(x)):
        ranges += _for_images(family, notes)
    elif isinstance(x, dict) and "attention_mask" in x and not holds_causal_model(family.template.model):
        ranges.append(Range(parts.TokenDropout(0.1), 0.03, 0.3, usual=False))
    if family.unlabelled is not None:
        ranges.append(Range(parts.MeanTeacher(1.0, decay=0.9), 0.2, 8.0, usual=False))
        if has_classes(family.loss):
            ranges.append(Range(parts.PseudoLabels(1.0, threshold=0.8), 0.2, 4.0, usual=False))
    # Over a run, decay shrinks the change by exp(−strength × the sum of the rates), so that sum sets it.
    steps = plain_epochs(family) * steps_per_epoch(family, family.data.rows)
    decay = float(f"{1 / (plain_rate(family) * steps):.1g}")
    ranges.append(Range(parts.WeightDecay(decay, anchor="initial"), decay / 10, decay * 10, usual=False))
    if not any(isinstance(layer, nn.Dropout) and layer.p for layer in family.template.model.modules()):
        ranges.append(Range(parts.Dropout(0.1), 0.03, 0.3, usual=False))
    usual = [each.part for each in ranges if each.usual]
    if usual and not takes_step(family, *usual):
        ranges = [each for each in ranges if not each.usual or takes_step(family, each.part)]
    return Space(*ranges, notes=notes)


def _for_images(family: PretrainedFamily, notes: list[str]) -> Iterator[Range]:
    sample = None
    if all(target.ndim <= 2 for target in tensors(family.example.y)):
        sample = sample_inputs(family.data, family.setup.batch_size)
    ruling = Neighbours(*sample).rule_on(parts.Mirror(0.5)) if sample and sample[0].ndim == 4 else None
    if ruling is not None and ruling.safe is not None:
        notes.append(ruling.reason)
    # A crop or a mirror image moves what amounts, such as a position, may measure.
    classes = has_classes(family.loss)
    yield Range(parts.ResizedCrop(0.6), 0.2, 0.9, usual=classes)
    if ruling is None or ruling.safe is not False:
        yield Range(parts.Mirror(0.5), 0.5, 0.5, usual=classes and bool(ruling and ruling.safe))
    yield Range(parts.Recolor(0.5), 0.2, 1.0, usual=False)
