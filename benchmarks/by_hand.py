"""Each regularizer beside the few lines of torch that a user would write for it, and the models to run on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import corral

cross_entropy = F.cross_entropy
FLOATS, IMAGES, ALL = ("mlp", "cnn"), ("cnn",), ("mlp", "cnn", "transformer")


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 4, batch_first=True)
        layers = nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(x)


class MeanOverTime(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


def problem(name: str) -> tuple[nn.Sequential, Tensor, Tensor]:
    """A model whose first layer is an identity or an embedding, and one batch."""
    torch.manual_seed(0)
    if name == "mlp":
        layers = [
            nn.Identity(),
            nn.Linear(32, 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        ]
        x = torch.randn(64, 32)
    elif name == "cnn":
        layers, x = [nn.Identity()], torch.rand(32, 3, 32, 32)
        for inputs, outputs in [(3, 32), (32, 64), (64, 64)]:
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Flatten(), nn.Linear(1024, 10)]
    else:
        layers = [nn.Embedding(500, 96), Block(96), Block(96), MeanOverTime(), nn.Linear(96, 10)]
        x = torch.randint(500, (24, 64))
    return nn.Sequential(*layers), x, torch.randint(10, (len(x),))


class Hand:
    """A plain training step's pieces. A case supplies the loss, or what follows the step."""

    def __init__(self, model: nn.Sequential, optimizer: torch.optim.Optimizer, case: "Case") -> None:
        self.model, self.optimizer, self.rest = model, optimizer, model[1:]
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
        self.kept: Any = None
        self.activations: list[Tensor] = []
        for layer in model.modules():
            if case.activation and isinstance(layer, nn.ReLU):
                layer.register_forward_hook(lambda _, args, output: case.activation(self, output))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(self.model(x), y)

    def loss_at(self, change: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        changed = {name: change(weight) for name, weight in self.weights.items()}
        return cross_entropy(torch.func.functional_call(self.model, changed, x), y)

    def total(self, penalty: Callable[[Tensor], Tensor]) -> Tensor:
        return sum(map(penalty, self.weights.values()))

    def points(self, x: Tensor) -> Tensor:
        """The inputs, or their embedding, with gradients tracked."""
        return x.detach().requires_grad_() if x.is_floating_point() else self.model[0](x)

    def adam_step(self, weight: Tensor) -> Tensor:
        state = self.optimizer.state[weight]
        return 1e-3 / ((state["exp_avg_sq"] / (1 - 0.999 ** state["step"])).sqrt() + 1e-8)


@dataclass(frozen=True)
class Case:
    part: corral.Regularizer | corral.Recipe
    loss: Callable[[Hand, Tensor, Tensor], Tensor] = Hand.loss
    inputs: Callable[[Tensor], Tensor] | None = None
    activation: Callable[[Hand, Tensor], Tensor | None] | None = None
    each_weight: Callable[[Hand, Tensor], object] | None = None
    after: Callable[[Hand], object] | None = None
    models: tuple[str, ...] = ALL


def group_lasso(hand: Hand, weight: Tensor) -> None:
    """The usual approximation, with one step size for a whole group."""
    rows, steps = weight.flatten(1), hand.adam_step(weight).flatten(1).mean(1, keepdim=True)
    rows.mul_((1 - 1e-6 * steps / rows.norm(dim=1, keepdim=True).clamp_min(1e-12)).clamp_min(0))


def soft_threshold(weight: Tensor, threshold: Tensor) -> None:
    weight.copy_(weight.sign() * (weight.abs() - threshold).relu())


def l1_ball(hand: Hand, weight: Tensor) -> None:
    sums = weight.flatten().abs().sort(descending=True).values.cumsum(0)
    soft_threshold(weight, ((sums - 1e3) / torch.arange(1, len(sums) + 1)).max().clamp_min(0))


def spectral_ball(hand: Hand, weight: Tensor) -> None:
    left, values, right = torch.linalg.svd(weight.flatten(1), full_matrices=False)
    weight.copy_((left * values.clamp(max=1) @ right).view_as(weight))


def budget_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    size = hand.total(lambda w: w.square().sum()) / 2
    hand.kept = (size.detach() / 100 - 1).mul(1e-6).add(hand.kept or 0).clamp_min(0)
    return hand.loss(x, y) + hand.kept * size


def average(hand: Hand) -> None:
    hand.kept = hand.kept or torch.optim.swa_utils.AveragedModel(
        hand.model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99), use_buffers=True
    )
    hand.kept.update_parameters(hand.model)


def shift(x: Tensor) -> Tensor:
    windows = F.pad(x, [2] * 4, "replicate").unfold(2, 32, 1).unfold(3, 32, 1)
    return windows[torch.arange(len(x)), :, *torch.randint(5, (2, len(x)))]


def affine(x: Tensor) -> Tensor:
    grid = F.affine_grid(torch.eye(2, 3) + 0.1 * torch.randn(len(x), 2, 3), x.shape, align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def boxes(count: int) -> Tensor:
    rows, columns = (torch.arange(32) - torch.randint(32, (2, count, 1, 1))).abs() < 8
    return rows[..., None] & columns[..., None, :]


def mixed_loss(hand: Hand, x: Tensor, y: Tensor, cut: bool = False) -> Tensor:
    share = boxes(1).float() if cut else torch.distributions.Beta(1.0, 1.0).sample()
    order = torch.randperm(len(x))
    output = hand.model(x.lerp(x[order], share))
    return cross_entropy(output, y).lerp(cross_entropy(output, y[order]), share.mean())


def top_k(hand: Hand, h: Tensor) -> Tensor:
    return torch.zeros_like(h).scatter(1, *h.topk(8, dim=1, sorted=False)[::-1])


def sparse_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    loss = hand.loss(x, y) + 1e-6 * sum(h.abs().sum() for h in hand.activations) / len(x)
    hand.activations.clear()
    return loss


def label_noise_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    return F.nll_loss((hand.model(x).softmax(1) @ (0.9 * torch.eye(10) + 0.01)).log(), y)


def tie_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    pairs = zip(hand.model[1].parameters(), hand.model[2].parameters(), strict=True)
    return hand.loss(x, y) + 1e-4 * sum((a - b).square().sum() for a, b in pairs if a.ndim > 1)


def kl(reference: Tensor, output: Tensor) -> Tensor:
    return F.kl_div(output.log_softmax(1), reference.log_softmax(1), reduction="batchmean", log_target=True)


def r_drop_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    first, second = hand.model(x), hand.model(x)
    return cross_entropy(first, y) + (kl(first, second) + kl(second, first)) / 2


def sharpness_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    gradients = torch.autograd.grad(hand.loss(x, y), list(hand.weights.values()))
    scale, remaining = 0.05 / torch.stack([each.norm() for each in gradients]).norm(), iter(gradients)
    return hand.loss_at(lambda weight: weight + scale * next(remaining), x, y)


def fgsm_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    points = hand.points(x)
    clean = cross_entropy(hand.rest(points), y)
    (gradient,) = torch.autograd.grad(clean, points, retain_graph=True)
    return (clean + cross_entropy(hand.rest(hand.model[0](x) + 0.03 * gradient.sign()), y)) / 2


def pgd_loss(hand: Hand, x: Tensor, y: Tensor, start: float = 0.03) -> Tensor:
    points = hand.model[0](x)
    delta = torch.empty_like(points).uniform_(-start, start)
    for _ in range(10):
        delta.requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(hand.rest(points + delta), y), delta)
        delta = (delta.detach() + 0.0075 * gradient.sign()).clamp(-0.03, 0.03)
    return cross_entropy(hand.rest(points + delta), y)


def vat_loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
    def unit(values: Tensor) -> Tensor:
        return F.normalize(values.flatten(1)).view_as(values)

    output = hand.rest(points := hand.model[0](x))
    probe = (0.01 * unit(torch.randn_like(points))).requires_grad_()
    (gradient,) = torch.autograd.grad(kl(output.detach(), hand.rest(points + probe)), probe)
    return cross_entropy(output, y) + kl(output.detach(), hand.rest(points + unit(gradient)))


def gradient_loss(penalty: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """A loss with a penalty made of gradients. Batch norm must not mix the examples within it."""

    def loss(hand: Hand, x: Tensor, y: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            if x.ndim == 4:
                data_loss = hand.loss(x, y)
                output = hand.rest.eval()(points := hand.points(x))
                hand.rest.train()
            else:
                data_loss = cross_entropy(output := hand.rest(points := hand.points(x)), y)
        return data_loss + 1e-3 * penalty(output, points, y).square().sum() / len(x)

    return loss


def pulled_back(output: Tensor, points: Tensor, direction: Tensor) -> Tensor:
    return torch.autograd.grad(output, points, direction, create_graph=True)[0]


def tangent(output: Tensor, points: Tensor, y: Tensor) -> Tensor:
    handle = torch.zeros_like(output, requires_grad=True)
    pulled, direction = pulled_back(output, points, handle), points.detach()
    if points.ndim != 3:
        return pulled_back(pulled, handle, direction)
    # Training through LayerNorm that way gives a wrong gradient, so hold J·v fixed and pull it back.
    (change,) = torch.autograd.grad(pulled, handle, direction)
    return (2 * (pulled_back(output, points, change) * direction).sum()).sqrt()


def loss_gradient(output: Tensor, points: Tensor, y: Tensor) -> Tensor:
    return pulled_back(cross_entropy(output, y, reduction="sum"), points, torch.ones(()))


def cases(model: str) -> dict[str, Case]:
    """The cases that suit a model, by name."""
    at = nn.Embedding if model == "transformer" else None
    dropout = corral.Dropout(0.1, on=nn.ReLU)
    drop = lambda hand, h: F.dropout(h, 0.1)  # noqa: E731
    table = {
        "empty": Case(corral.Recipe()),
        "L2": Case(
            corral.L2(1e-4), lambda h, x, y: h.loss(x, y) + 5e-5 * h.total(lambda w: w.square().sum())
        ),
        "WeightDecay": Case(corral.WeightDecay(0.1), each_weight=lambda h, w: w.mul_(1 - 1e-4)),
        "L1": Case(corral.L1(1e-6), each_weight=lambda h, w: soft_threshold(w, 1e-6 * h.adam_step(w))),
        "GroupLasso": Case(corral.GroupLasso(1e-6), each_weight=group_lasso),
        "MaxNorm": Case(corral.MaxNorm(1.0), each_weight=lambda h, w: w.renorm_(2, 0, 1.0)),
        "NormBall l2": Case(
            corral.NormBall(9.0), each_weight=lambda h, w: w.mul_((9 / w.norm()).clamp(max=1))
        ),
        "NormBall l1": Case(corral.NormBall(1e3, "l1"), each_weight=l1_ball),
        "NormBall spectral": Case(corral.NormBall(1.0, "spectral"), each_weight=spectral_ball),
        "NormBudget": Case(corral.NormBudget(100.0, rate=1e-6), budget_loss),
        "Augment": Case(corral.Augment(1.0, torch.sin), inputs=torch.sin, models=FLOATS),
        "Shift": Case(corral.Shift(2), inputs=shift, models=IMAGES),
        "Affine": Case(corral.Affine(), inputs=affine, models=IMAGES),
        "Mirror": Case(
            corral.Mirror(),
            inputs=lambda x: x.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1)),
            models=IMAGES,
        ),
        "Cutout": Case(corral.Cutout(0.5), inputs=lambda x: x.masked_fill(boxes(len(x)), 0), models=IMAGES),
        "Mixup": Case(corral.Mixup(1.0), mixed_loss, models=FLOATS),
        "CutMix": Case(corral.CutMix(1.0), partial(mixed_loss, cut=True), models=IMAGES),
        "SwapNoise": Case(
            corral.SwapNoise(0.1),
            inputs=lambda x: x.where(torch.rand(x.shape) > 0.1, x.gather(0, torch.randint(len(x), x.shape))),
            models=("mlp", "transformer"),
        ),
        "InputNoise": Case(
            corral.InputNoise(0.1), inputs=lambda x: x + 0.1 * torch.randn_like(x), models=FLOATS
        ),
        "ActivationNoise": Case(
            corral.ActivationNoise(0.1, on=nn.ReLU), activation=lambda _, h: h + 0.1 * torch.randn_like(h)
        ),
        "WeightNoise": Case(
            corral.WeightNoise(0.01),
            lambda h, x, y: h.loss_at(lambda w: w + 0.01 * torch.randn_like(w), x, y),
        ),
        "SharpnessAware": Case(corral.SharpnessAware(0.05), sharpness_loss),
        "LabelSmoothing": Case(
            corral.LabelSmoothing(0.1), lambda h, x, y: cross_entropy(h.model(x), y, label_smoothing=0.1)
        ),
        "LabelNoise": Case(corral.LabelNoise(0.09), label_noise_loss),
        "EMA": Case(corral.EMA(0.99), after=average),
        "SWA": Case(corral.SWA(0), after=average),
        "Tie": Case(corral.Tie(1e-4, on="1", to="2"), tie_loss, models=("transformer",)),
        "SparseActivations": Case(
            corral.SparseActivations(1e-6, on=nn.ReLU),
            sparse_loss,
            activation=lambda hand, h: hand.activations.append(h),
        ),
        "TopK": Case(corral.TopK(8, axis=1, on=nn.ReLU), activation=top_k),
        "Dropout": Case(dropout, activation=drop),
        "DropConnect": Case(corral.DropConnect(0.1), lambda h, x, y: h.loss_at(partial(drop, h), x, y)),
        "RDrop": Case(corral.Recipe(dropout, corral.RDrop(1.0)), r_drop_loss, activation=drop),
        "FGSM": Case(corral.FGSM(0.03, on=at), fgsm_loss),
        "PGD": Case(corral.PGD(0.03, on=at), pgd_loss),
        "PGD from x": Case(corral.PGD(0.03, on=at, random_start=False), partial(pgd_loss, start=0.0)),
        "VAT": Case(corral.VAT(1.0, on=at), vat_loss),
        "TangentProp": Case(corral.TangentProp(1e-3, lambda x: x[:, None], on=at), gradient_loss(tangent)),
        "JacobianPenalty": Case(
            corral.JacobianPenalty(1e-3, probes=1),
            gradient_loss(lambda output, points, y: pulled_back(output, points, torch.randn_like(output))),
            models=FLOATS,
        ),
        "GradientPenalty": Case(corral.GradientPenalty(1e-3, on=at), gradient_loss(loss_gradient)),
    }
    return {name: case for name, case in table.items() if model in case.models}
