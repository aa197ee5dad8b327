"""The package installs in a fresh environment, and the README's examples run."""

import subprocess
import sys
import venv

import pytest

from tests import helpers
from tests.test_docs import PAGES, ROOT

FIRST_EXAMPLE = next(code for kind, code in PAGES[ROOT / "README.md"] if kind == "python")
CHECK = """
print(tall.__file__, pm.__version__, float(idata.posterior["beta"][..., 0].mean()))
"""
pytestmark = pytest.mark.slow


def python(*arguments, executable=sys.executable, **options):
    command = [executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", helpers.slowest("wheel", "git"))
def test_the_first_example_in_a_fresh_environment(source, tmp_path):
    requirements = [f"git+{ROOT.as_uri()}"]
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        requirements = list(tmp_path.glob("*.whl"))
        if sys.version_info >= (3, 12):
            requirements.append("pymc==6.3.0")  # the lowest of its series that we allow
    venv.create(tmp_path / "env", with_pip=True)
    fresh = {"executable": tmp_path / "env" / "bin" / "python", "cwd": tmp_path}
    python("-m", "pip", "install", "--no-compile", *requirements, **fresh)
    path, _, slope = python("-c", FIRST_EXAMPLE + CHECK, **fresh).split()[-3:]
    assert path.startswith(str(tmp_path))
    assert abs(float(slope) - 1) < 0.01  # four posterior sds


@pytest.mark.slowest
def test_the_flights_example(tmp_path):
    output = python(ROOT / "examples" / "flights.py", cwd=tmp_path)
    assert "of the 327,346 rows" in output
    assert float(output.split("A draw read ")[1].split("%")[0]) < 10
    assert (tmp_path / "flights.png").stat().st_size > 10_000


@pytest.mark.slowest
def test_the_births_example(tmp_path):
    output = python(ROOT / "examples" / "births.py", cwd=tmp_path)
    assert float(output.split("largest R-hat is ")[1].split()[0]) < 1.02
    assert (tmp_path / "births.png").stat().st_size > 10_000
