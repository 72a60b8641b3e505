import signal

import pytest
import torch

import corral


@pytest.fixture(autouse=True)
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(corral=corral, torch=torch, nn=torch.nn)


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_interrupts():
    """A shell starts background jobs with SIGINT ignored, and Python then installs no handler for it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
