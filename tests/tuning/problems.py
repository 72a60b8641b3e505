"""Small seeded problems for the tests of the search and its report."""

import torch
from torch import nn


def noisy(rows=200, seed=0, columns=20):
    """Two of the columns carry the class, so a wide network overfits."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, columns, generator=generator)
    return x, (x[:, 0] + x[:, 1] + 0.7 * torch.randn(rows, generator=generator) > 0).long()


class Perceptron(nn.Module):
    def __init__(self, inputs=20, outputs=2, own_dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Dropout(own_dropout))
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.body(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = (
            nn.Embedding(7, 8),
            nn.LSTM(8, 16, batch_first=True),
            nn.Linear(16, 7),
        )

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def counting(rows=80):
    """Each token is the one before plus 1, modulo 7."""
    tokens = (torch.randint(7, (rows, 1), generator=torch.Generator().manual_seed(0)) + torch.arange(6)) % 7
    return tokens[:, :-1], tokens[:, 1:]


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))
