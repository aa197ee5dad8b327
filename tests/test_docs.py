"""The Python blocks of the README and docs run, from top to bottom. The docs build runs the lessons."""

import os
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from tests import helpers

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
PAGES = {
    page: BLOCK.findall(page.read_text("utf-8"))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


# Bambi's own predictions for the cells of each state. The unseen one gets normal effects.
BY_HAND = """
import numpy as np
from scipy.special import expit, logit

def shares(state, like):
    own = cells[cells["state"] == state].assign(state=like)
    p = spec.predict(idata, data=own, inplace=False).posterior["p"].values
    if state != like:
        draws, rng = idata.posterior.sel(state__factor_dim=like), np.random.default_rng(0)
        for name, x in [("1|state", 1), ("collegeed|state", own["collegeed"].values)]:
            new = rng.normal(0, draws[f"{name}_sigma"]) - draws[name].values
            p = expit(logit(p) + new[..., None] * x)
    return (p @ own["count"].values / own["count"].sum()).ravel()

for state in ["Ohio", "Vermont"]:
    truth = shares(state, state)
    summary = [truth.mean(), truth.std(ddof=1), *np.quantile(truth, [0.03, 0.97])]
    np.testing.assert_allclose(table.loc[state], summary)
truth = shares("Wyoming", "Ohio")
error = truth.std() * (2 / len(truth)) ** 0.5
np.testing.assert_allclose(table.loc["Wyoming"][:2], [truth.mean(), truth.std()], atol=4 * error)
assert table["sd"].idxmax() == "Wyoming"
"""


def execute(notebook, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=folder)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_every_block_is_of_a_kind_that_ci_runs():
    languages = {language for blocks in PAGES.values() for language, _ in blocks}
    assert languages == {"python", "sh"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    sorted(p for p, blocks in PAGES.items() if "python" in dict(blocks)),
    ids=lambda p: p.name,
)
def test_a_page(page, tmp_path, monkeypatch):
    if "import bambi" in page.read_text("utf-8"):
        pytest.importorskip("bambi")
    cells = [nbformat.v4.new_code_cell(code) for kind, code in PAGES[page] if kind == "python"]
    cells += [nbformat.v4.new_code_cell(BY_HAND)] * (page.stem == "post-stratification")
    notebook = nbformat.v4.new_notebook(cells=cells)
    execute(notebook, tmp_path, monkeypatch)
    assert all(cell.execution_count for cell in notebook.cells)


def taught_sampler(bound=0.1):
    """Return the names that the manual's sampler defines, on so few rows that remainders matter."""
    code = "".join(code for _, code in PAGES[ROOT / "docs" / "how-it-works.md"][:2])
    exec(code.replace("100_000", "300").replace("0.1 * abs", f"{bound} * abs"), names := {})
    return names


@pytest.mark.parametrize(("bound", "is_right"), [(0.1, True), (1e-4, False)])
def test_the_taught_sampler_decides_as_all_rows_would(bound, is_right):
    page, moves, delta, errors = taught_sampler(bound), 4000, 0.001, 0

    def logp(theta):
        eta = page["x"] * theta
        return (page["y"] * eta - np.logaddexp(0, eta)).sum() - theta**2 / 2

    for seed in range(moves):
        page["rng"], same = np.random.default_rng(seed), np.random.default_rng(seed)
        old = page["anchor"] + page["sd"] * (seed % 5 - 2)
        new = old + 2.4 * page["sd"] * same.normal()
        accepts = np.log(same.random()) < logp(new) - logp(old)
        errors += page["step"](old, delta) != (new if accepts else old)
    assert (errors < moves * delta + helpers.Z_LIMIT * (moves * delta) ** 0.5) == is_right


def test_the_taught_sampler_agrees_with_ours():
    page = taught_sampler()
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=page["x"] * pm.Normal("theta"), observed=page["y"])
    ours = helpers.sample(model, helpers.quietly(tall.ConfidenceMH, model), draws=2000)
    draws = [page["anchor"]]
    for _ in range(40_000):  # then their error is small beside ours
        draws.append(page["step"](draws[-1]))
    assert helpers.worst_z(ours, {"theta": (np.mean(draws), np.std(draws))}) < helpers.Z_LIMIT


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/lessons/*.ipynb")), ids=lambda p: p.stem
)
def test_a_lesson_ends_with_exercises_and_their_solutions(path):
    cells = nbformat.read(path, 4).cells
    k = next(k for k, cell in enumerate(cells) if cell.source.startswith("## Exercises"))
    exercises = len(re.findall(r"^\d\. ", cells[k].source, re.M))
    assert exercises in (2, 3)
    assert [cell.cell_type for cell in cells[k + 2 :]] == ["markdown", "code"] * exercises
