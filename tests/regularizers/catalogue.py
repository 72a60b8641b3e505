"""Every regularizer once, with the models and the loop that the shared tests run it on."""

import torch
from torch import nn

import corral


def squash(x):
    return x * torch.rand(len(x), *[1] * (x.ndim - 1), dtype=x.dtype, device=x.device)


def rescale(x, t):
    return x * (1 + t)


IMAGE_PARTS = [
    corral.Shift(1),
    corral.Shift(2, padding="zeros"),
    corral.Affine(1.0),
    corral.ResizedCrop(0.5),
    corral.Recolor(0.8),
    corral.Mirror(0.5),
    corral.Cutout(0.5),
    corral.CutMix(1.0),
    corral.TangentProp(0.1, tangents=("shift_x", "rotation")),
]
FLOAT_PARTS = [
    corral.Augment(0.5, squash),
    corral.Mixup(1.0),
    corral.InputNoise(0.2),
    corral.FGSM(0.1),
    corral.PGD(0.1, steps=2, bounds=(-1.0, 1.0)),
    corral.PGD(0.5, steps=2, norm="l2", weight=0.5, random_start=False),
    corral.VAT(0.5),
    corral.TangentProp(0.1, transform=rescale),
    corral.TangentProp(1.0, transform=rescale, of="probabilities"),
    corral.MeanTeacher(1.0, augment=corral.InputNoise(0.2)),
    corral.JacobianPenalty(0.1, probes=2),
    corral.GradientPenalty(0.1),
]
TOKEN_PARTS = [
    corral.TokenDropout(0.3),
    corral.TokenDropout(0.3, replacement=0, keep=(1, 2)),
    corral.FGSM(0.1, on=nn.Embedding),
    corral.PGD(0.1, steps=2, on=nn.Embedding),
    corral.VAT(0.5, on=nn.Embedding),
    corral.TangentProp(0.1, transform=rescale, on=nn.Embedding),
    corral.GradientPenalty(0.1, on=nn.Embedding),
]
GENERAL_PARTS = [
    corral.L2(0.1),
    corral.L2(0.1, anchor="initial"),
    corral.WeightDecay(0.1),
    corral.WeightDecay(0.1, anchor="initial"),
    corral.L1(0.01),
    corral.L1(0.01, proximal=False),
    corral.GroupLasso(0.01),
    corral.GroupLasso(0.01, over="inputs", proximal=False),
    corral.MaxNorm(0.4),
    corral.MaxNorm(0.002, anchor="initial"),
    corral.NormBall(1.0),
    corral.NormBall(0.005, anchor="initial"),
    corral.NormBall(4.0, norm="l1"),
    corral.NormBall(0.5, norm="spectral"),
    corral.NormBudget(0.5, rate=0.01),
    corral.ActivationNoise(0.2),
    corral.WeightNoise(0.05),
    corral.SharpnessAware(0.1),
    corral.LabelSmoothing(0.2),
    corral.LabelNoise(0.2),
    corral.LabelNoise(0.5, transition=[[0, 1, 0], [0, 0, 1], [0.5, 0.5, 0]], sample=True),
    corral.EMA(0.9),
    corral.SWA(1),
    corral.Tie(0.1, on="left", to="right"),
    corral.SparseActivations(0.1),
    corral.SparseActivations(0.1, penalty="student_t"),
    corral.SparseActivations(0.1, penalty="kl", on=nn.Sigmoid),
    corral.TopK(3),
    corral.Dropout(0.3),
    corral.Dropout(0.3, gaussian=True),
    corral.Dropout(0.3, shared="example", on="left"),
    corral.DropConnect(0.3),
    corral.DropConnect(0.3, anchor="initial"),
    corral.Distillation(1.0),
    corral.RDrop(1.0),
    corral.MeanTeacher(1.0, decay=0.9),
    corral.PseudoLabels(1.0, threshold=0.36),
    corral.PseudoLabels(1.0, threshold=0.0, shares=(1, 1, 2)),
    corral.TaskWeights(1.0, fixed={"": 2.0}),
]
TABLE_PARTS = [
    corral.SwapNoise(0.3),
    corral.Reconstruction(0.1, on="body", decoder=(8, 5)),
    corral.Reconstruction(0.1, on="body", decoder=(8, 6, 5), corrupt=corral.InputNoise(0.2), tie=1.0),
]
CATALOGUE = [*GENERAL_PARTS, *FLOAT_PARTS, *IMAGE_PARTS, *TABLE_PARTS, *TOKEN_PARTS]


class Net(nn.Module):
    """A body of width 8, then a head that has something for every selector in the catalogue."""

    def __init__(self, *body):
        super().__init__()
        self.body = nn.Sequential(*body)
        self.left, self.right, self.gate, self.out = (
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            nn.Sigmoid(),
            nn.Linear(8, 3),
        )

    def forward(self, x):
        return self.head(self.body(x))

    def head(self, hidden):
        return self.out(self.left(hidden).tanh() + self.gate(self.right(hidden)))


class Recurrent(Net):
    def __init__(self):
        super().__init__(nn.LSTM(5, 8, batch_first=True))

    def forward(self, x, offset):
        return self.head(self.body(x)[0][:, -1]) + offset[:, None]


class Transformer(Net):
    def __init__(self):
        super().__init__(nn.Embedding(11, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))

    def forward(self, input_ids, attention_mask):
        hidden = self.body[1](self.body[0](input_ids), src_key_padding_mask=attention_mask == 0)
        return {"logits": self.head(hidden)}


def problem(name, seed=0, dtype=torch.float64):
    """A model, inputs and targets. Some targets are missing."""
    torch.manual_seed(seed)
    y = torch.randint(3, (12,)).index_fill(0, torch.tensor(3), -100)
    if name == "mlp":
        model, x = Net(nn.Linear(5, 8), nn.Tanh()), torch.randn(12, 5, dtype=dtype)
    elif name == "cnn":
        convolution = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        model, x = Net(*convolution, nn.Flatten(), nn.Linear(80, 8)), torch.randn(12, 2, 6, 7, dtype=dtype)
    elif name == "lstm":
        model, x = Recurrent(), (torch.randn(12, 4, 5, dtype=dtype), torch.zeros(12, dtype=torch.long))
    else:
        mask = torch.arange(6) < torch.randint(2, 7, (12, 1))
        model, x = Transformer(), {"input_ids": torch.randint(11, (12, 6)), "attention_mask": mask.long()}
        y = torch.randint(3, (12, 6)).where(mask, -100)
    return model.to(dtype), x, y


PARTS_FOR = {
    "mlp": [*GENERAL_PARTS, *FLOAT_PARTS, *TABLE_PARTS],
    "cnn": [*GENERAL_PARTS, *FLOAT_PARTS, *IMAGE_PARTS],
    "lstm": [*GENERAL_PARTS, *FLOAT_PARTS[1:]],
    "transformer": [*GENERAL_PARTS, *TOKEN_PARTS],
}


def home(part):
    """The simplest problem that ``part`` suits."""
    return next(name for name, parts in PARTS_FOR.items() if part in parts)


def company(part):
    """What ``part`` cannot act without."""
    return corral.Recipe(corral.Dropout(0.2)) if isinstance(part, corral.RDrop) else corral.Recipe()


def everything(name):
    """All the parts that suit a problem, with one average."""
    return corral.Recipe(*(part for part in PARTS_FOR[name] if not isinstance(part, corral.SWA)))


def attached(model, recipe, loss="cross_entropy", seed=0, optimizer=torch.optim.SGD, **settings):
    objective = corral.Objective(model, recipe, loss, seed=seed)
    optimizer = optimizer(model.parameters(), **{"lr": 0.1} | settings)
    objective.attach(optimizer)
    return objective, optimizer


def take_steps(objective, optimizer, x, y, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        objective(x, y).backward()
        optimizer.step()


def final_state(objective):
    with objective.averaged() as model:
        return {name: values.clone() for name, values in model.state_dict().items()}


def trained(model, recipe, x, y, steps=3, **settings):
    """The state after a few steps: the average, if the recipe keeps one."""
    objective, optimizer = attached(model, recipe, **settings)
    take_steps(objective, optimizer, x, y, steps)
    return final_state(objective)


def label(value):
    return repr(value).removeprefix("corral.")[:60] if isinstance(value, corral.Regularizer) else None
