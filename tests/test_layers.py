"""A folder imports only from those above it, and only some know PyMC's graphs."""

import ast
from pathlib import Path

import pytest

import pymc_tall

ROOT = Path(pymc_tall.__file__).parent
LAYERS = [
    "rows",
    "formula",
    "kernels",
    "model",
    "proxy",
    "fit",
    "chains",
    "steps",
    "shards",
    "diagnostics",
]
MAY_IMPORT = {"pytensor": {"model"}, "pymc": {"model", "chains", "steps", "shards", "diagnostics"}}


def faults(layer, source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    below = LAYERS[LAYERS.index(layer) + 1 :] + ["_compat"] * (layer in ("formula", "kernels"))
    return [
        name
        for name in names
        for package, folder, *_ in [[*name.split("."), ""]]
        if (package == "pymc_tall" and folder in below)
        or layer not in MAY_IMPORT.get(package, LAYERS)
    ]


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_upwards(layer):
    found = {
        path.name: faults(layer, path.read_text("utf-8")) for path in (ROOT / layer).rglob("*.py")
    }
    assert not any(found.values()), found


@pytest.mark.parametrize(
    "line",
    [
        "from pymc_tall.fit.ways import set_up",
        "from pymc_tall import steps",
        "import pytensor.tensor",
    ],
)
def test_a_wrong_import_is_caught(line):
    assert faults("proxy", line)
