"""Regularization for PyTorch: parts that compose, a search for the right mix, and a report."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from corral.errors import CorralError as CorralError
from corral.errors import CorralWarning as CorralWarning

__version__ = "0.1.0.dev0"

# Searched lowest first and on demand, so a name imports no more libraries than its layer needs.
_PUBLIC_LAYERS = ("core", "regularizers", "models", "training", "ensembles", "tuning", "estimators")
# Known by name, so that loading a model and predicting import no search.
_ESTIMATORS = ("CorralClassifier", "CorralImageClassifier", "CorralRegressor", "CorralTableModel", "load")

if TYPE_CHECKING:
    from corral.core import *
    from corral.ensembles import *
    from corral.estimators import *
    from corral.models import *
    from corral.regularizers import *
    from corral.training import *
    from corral.tuning import *
else:

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return __dir__()
        if not name.startswith("_"):
            if find_spec(f"corral.{name}"):
                return import_module(f"corral.{name}")
            for layer in ("estimators",) if name in _ESTIMATORS else _PUBLIC_LAYERS:
                module = import_module(f"corral.{layer}")
                if name in module.__all__:
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module 'corral' has no attribute {name!r}")

    def __dir__() -> list[str]:
        names = [name for layer in _PUBLIC_LAYERS for name in import_module(f"corral.{layer}").__all__]
        return sorted([*names, "CorralError", "CorralWarning"])
