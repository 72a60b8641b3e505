"""Time a training step of the image network with Winograd's convolutions and with torch's own.

python benchmarks/convolution.py
"""

import time
from unittest import mock

import torch
import torch.nn.functional as F

from corral.models import winograd
from corral.models.convolutional import ImageNetwork, to_channels_last, whitening_filters

BATCH_SIZE = 64
REPEATS = 7


def step_seconds(channels: int, side: int, width: float) -> float:
    """The quickest of several forward and backward passes, in processor time."""
    images, labels = torch.randn(BATCH_SIZE, channels, side, side), torch.randint(10, (BATCH_SIZE,))
    network = to_channels_last(ImageNetwork(whitening_filters(images), 10, width))
    times = []
    for _ in range(REPEATS):
        started = time.process_time()
        F.cross_entropy(network(images), labels).backward()
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    torch.set_num_threads(1)
    for channels, side, width in ((1, 28, 1.0), (3, 32, 0.5), (3, 32, 1.0), (3, 32, 2.0), (3, 64, 1.0)):
        ours = step_seconds(channels, side, width)
        with mock.patch.object(winograd, "_pays", return_value=False):
            torchs = step_seconds(channels, side, width)
        print(f"{channels} x {side} x {side}, width {width}: {ours * 1e3:.0f} ms, ratio {ours / torchs:.2f}")


if __name__ == "__main__":
    main()
