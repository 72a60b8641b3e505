import pytest
import torch

import corral


@pytest.fixture(autouse=True)
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(corral=corral, torch=torch, nn=torch.nn)
