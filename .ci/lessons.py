"""A MkDocs hook that runs the lessons, and adds each to the site with its plots."""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat
from mkdocs.structure.files import File
from nbconvert import HTMLExporter

FOLDER = Path(__file__).parents[1] / "examples" / "lessons"
LESSONS = sorted(FOLDER.glob("*.ipynb"), key=lambda path: int(path.name.split("_")[0]))
AT_ONCE = 2  # a lesson keeps one core busy for most of its time


def run(path: Path) -> nbformat.NotebookNode:
    """Return a lesson with its outputs. A failed cell, or a lack of plots, ends the build."""
    notebook, started = nbformat.read(path, 4), time.perf_counter()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        nbclient.NotebookClient(notebook, timeout=600).execute(cwd=folder, env=env)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    plots = sum("image/png" in output.get("data", {}) for output in outputs)
    if plots < max(sum(cell.source.count("plt.show()") for cell in notebook.cells), 2):
        raise RuntimeError(f"{path.name} has only {plots} plots.")
    print(f"{path.name}: {plots} plots, {time.perf_counter() - started:.0f} s", flush=True)
    return notebook


def on_config(config):
    titles = (nbformat.read(path, 4).cells[0].source.splitlines()[0][2:] for path in LESSONS)
    pages = [{title: f"lessons/{path.stem}.html"} for title, path in zip(titles, LESSONS)]
    config.nav.insert(1, {"Lessons": pages})


def on_files(files, config):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for path, notebook in zip(LESSONS, pool.map(run, LESSONS)):
            page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": path.stem}})
            files.append(File.generated(config, f"lessons/{path.stem}.html", content=page))
