"""Each way in imports only the libraries that it needs."""

import pkgutil
import subprocess
import sys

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


def test_no_submodule_shares_a_name_with_a_public_one():
    submodules = {
        module.name.rpartition(".")[2] for module in pkgutil.walk_packages(corral.__path__, "corral.")
    }
    assert not submodules & set(dir(corral))
