"""An attack that reads only a model's outputs, so that misleading gradients cannot fool it.

Andriushchenko et al., "Square attack: a query-efficient black-box adversarial attack via random search",
2020. This is its L∞ form, for square images with one channel in [0, 1].
"""

from bisect import bisect_left

import torch
from torch import Tensor, nn

_FIRST_AREA = 0.8
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # of the area, at these shares of the queries


@torch.no_grad()
def square_attack(model: nn.Module, x: Tensor, y: Tensor, radius: float, queries: int, seed: int) -> Tensor:
    """For each image, the corner of its box with the lowest margin that a random search finds."""
    generator = torch.Generator().manual_seed(seed)
    low, high, size = (x - radius).clamp(0, 1), (x + radius).clamp(0, 1), x.shape[-1]

    def coins(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator) < 0.5

    def band(count: int, side: int) -> Tensor:
        offsets = torch.arange(size) - torch.randint(size - side + 1, (count, 1), generator=generator)
        return (offsets >= 0) & (offsets < side)

    best = high.where(coins(len(x), 1, 1, size), low)
    lowest = margins(model, best, y)
    for query in range(1, queries):
        rows = (lowest >= 0).nonzero()[:, 0]
        if not len(rows):
            break
        side = max(round(size * (_FIRST_AREA / 2 ** bisect_left(_HALVINGS, query / queries)) ** 0.5), 1)
        square = band(len(rows), side)[:, None, :, None] & band(len(rows), side)[:, None, None, :]
        current, raised = best[rows], coins(len(rows), 1, 1, 1)
        painted = high[rows].where(raised, low[rows]).where(square, current)
        # A square that changes nothing would waste the query, so it takes the other sign.
        wasted = (painted == current).flatten(1).all(1).nonzero()[:, 0]
        other = low[rows[wasted]].where(raised[wasted], high[rows[wasted]])
        painted[wasted] = other.where(square[wasted], current[wasted])
        found = margins(model, painted, y[rows])
        better = found < lowest[rows]
        best[rows[better]], lowest[rows[better]] = painted[better], found[better]
    return best


def margins(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The label's logit less the largest other."""
    logits = torch.cat([model(batch) for batch in x.split(128)])
    return logits.gather(1, y[:, None])[:, 0] - logits.scatter(1, y[:, None], -torch.inf).amax(1)
