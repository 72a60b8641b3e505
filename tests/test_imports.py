"""Each way in imports only the libraries that it needs."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import corral


def libraries_after(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    run = subprocess.run(
        [sys.executable, "-c", f"{report}\n{code}"], capture_output=True, text=True, check=True
    )
    return set(run.stderr.split())


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"], ["--version"]])
def test_help_imports_no_numerical_library(arguments):
    assert not libraries_after(f"from corral.cli import main; main({arguments})") & {
        "torch",
        "numpy",
        "pandas",
    }


def test_regularizers_and_training_need_only_torch():
    libraries = libraries_after("import corral; corral.Dropout, corral.Objective, corral.train")
    assert not libraries & {"pandas", "sklearn", "scipy", "joblib", "matplotlib", "duckdb", "rich"}


FIT_WITHOUT_THE_REST = """
class Absent:
    def find_spec(self, name, *_):
        if name in ("pyarrow", "duckdb", "safetensors", "matplotlib", "PIL", "typer", "rich"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent())
import corral, pandas as pd
X = pd.DataFrame({"a": [1.5, 2, 3, 5] * 5, "b": pd.Categorical(["u1", "v2"] * 10)})
corral.CorralRegressor("fast").fit(X, X["a"]).predict(X)
"""


def test_a_fit_on_typed_columns_needs_no_library_for_files_or_pages():
    assert "corral.estimators.tables" in libraries_after(FIT_WITHOUT_THE_REST)


def test_no_submodule_shares_a_name_with_a_public_one():
    submodules = {
        module.name.rpartition(".")[2] for module in pkgutil.walk_packages(corral.__path__, "corral.")
    }
    assert not submodules & set(dir(corral))


def test_predicting_imports_no_search():
    models = Path(__file__).parent / "estimators" / "format-1"
    modules = libraries_after(
        f"import corral, pandas as pd\n"
        f"corral.load({str(models / 'CorralRegressor')!r}).predict(pd.read_csv({str(models / 'rows.csv')!r}))"
    )
    assert not modules & {"corral.tuning", "corral.trials", "corral.families", "corral.ensembles"}
