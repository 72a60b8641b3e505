from types import SimpleNamespace

import pytest

from corral.families import members
from tests.ensembles.learners import fit_exactly


@pytest.fixture
def exact(monkeypatch):
    """Members are scikit-learn's learners, fitted exactly."""
    monkeypatch.setattr(members, "train", fit_exactly)
    monkeypatch.setattr(members.MemberFamily, "_profile", SimpleNamespace(stacks=False, memory=1))
