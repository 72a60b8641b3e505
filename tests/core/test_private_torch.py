import ast
from pathlib import Path

import torch
from torch import nn

import corral

SAMPLES = (torch, torch.Tensor, nn.Module(), torch.optim.SGD([torch.zeros(1)]))
TORCHS_OWN = {name for each in SAMPLES for name in dir(each)} | {"_orig_mod"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Private names that are imported from torch, reached through it, or belong to one of its objects."""
    tree = ast.parse(source)
    assigned = (
        node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    defined = {node.attr for node in assigned if ast.unparse(node.value) == "self"}
    defined |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names]
            names = [name for path in paths if path.split(".")[0] == "torch" for name in path.split(".")]
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            through_torch = ast.unparse(node).split(".")[0] in ("torch", "nn", "F", "Tensor")
            names = [node.attr] if through_torch or node.attr in TORCHS_OWN - defined else []
        elif isinstance(node, ast.Constant) and node.value in TORCHS_OWN:
            names = [node.value]
        yield from filter(is_private, names)


def test_each_form_of_private_use_is_found():
    source = "from torch.nn import _A\nimport torch._B\nnn.c._D\nx._version\ngetattr(x, '_orig_mod')\nx._mine"
    assert set(private_uses(source)) == {"_A", "_B", "_D", "_version", "_orig_mod"}


def test_one_file_holds_every_private_use_of_torch():
    root = Path(corral.__file__).parent
    found = {
        path.relative_to(root).as_posix(): list(private_uses(path.read_text(encoding="utf-8")))
        for path in root.rglob("*.py")
    }
    assert found.pop("core/_torch.py")
    assert {name: uses for name, uses in found.items() if uses} == {}
