"""The package works when it is installed elsewhere, and the README's example runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import numpy as np, pymc as pm, pymc_tall as tall
y = np.random.default_rng(0).normal(3, 1, 10_000)
with pm.Model():
    pm.Normal("y", pm.Normal("mu", 1, 0.2), observed=y)
    idata = pm.sample(step=tall.ConfidenceMH(), chains=2, random_seed=1, progressbar=False)
print(tall.__file__, float(idata.posterior["mu"].mean()) - (25 + y.sum()) / 10_025)
"""
pytestmark = pytest.mark.slow


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    path, error = python("-c", SCRIPT, cwd=tmp_path, env=env).split()[-2:]
    assert Path(path).is_relative_to(tmp_path)
    assert abs(float(error)) < 4 * 0.01 / 500**0.5  # four standard errors, at an ESS of 500


def test_the_flights_example(tmp_path):
    output = python(ROOT / "examples" / "flights.py", cwd=tmp_path)
    assert "of the 327,346 rows" in output
    assert float(output.split("A draw read ")[1].split("%")[0]) < 10
    assert (tmp_path / "flights.png").stat().st_size > 10_000
