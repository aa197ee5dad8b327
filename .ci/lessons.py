"""Run the lessons. ``python .ci/lessons.py [NUMBER ...]`` stores their outputs in the notebooks.

As a MkDocs hook, it adds each lesson to the site, and fails if its stored outputs are out of date.
"""

import base64
import hashlib
import io
import math
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat
from mkdocs.structure.files import File
from nbconvert import HTMLExporter
from PIL import Image

FOLDER = Path(__file__).parents[1] / "examples" / "lessons"
LESSONS = sorted(FOLDER.glob("*.ipynb"), key=lambda path: int(path.name.split("_")[0]))
AT_ONCE = 2  # a lesson keeps one core busy for most of its time
WIDTH, COLOURS = 720, 64  # of a stored plot, which then takes about 20 kB


def run(path: Path) -> tuple[nbformat.NotebookNode, float]:
    """Return a lesson with new outputs, and its seconds. A failed cell raises an error."""
    notebook, started = nbformat.read(path, 4), time.perf_counter()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env["OPENBLAS_NUM_THREADS"] = "1"  # its threads would wait for the other lesson's
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(notebook, timeout=600, record_timing=False)
        client.execute(cwd=folder, env=env)
    print(f"{path.name}: {(seconds := time.perf_counter() - started):.0f} s", flush=True)
    return notebook, seconds


def plots(notebook: nbformat.NotebookNode) -> list[int]:
    """Count the plots of each cell."""
    outputs = (cell.get("outputs", []) for cell in notebook.cells)
    return [sum("image/png" in output.get("data", {}) for output in own) for own in outputs]


def fingerprint(notebook: nbformat.NotebookNode) -> str:
    """Hash a lesson's code."""
    code = "".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def shrunk(png: str) -> str:
    """Return a plot with fewer pixels and colours."""
    image, file = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"), io.BytesIO()
    image.thumbnail((WIDTH, WIDTH))
    # By area, so that a pale band is not merged with the white around it.
    image.quantize(COLOURS, Image.Quantize.MEDIANCUT, kmeans=1).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def store(path: Path) -> None:
    """Save a lesson with what it prints, its plots and its warnings, but no progress bars."""
    notebook, seconds = run(path)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        for output in cell.outputs:
            if output.get("name") == "stderr":
                output.text = "".join(re.findall(r"TallWarning: .*\n", output.text))
            elif png := output.get("data", {}).get("image/png"):
                output.data, output.metadata = {"image/png": shrunk(png)}, {}
            elif output.output_type == "display_data":
                output.data = {}
        cell.outputs = [
            output for output in cell.outputs if output.get("text") or output.get("data")
        ]
    first, time_taken = notebook.cells[0], f"about {10 * math.ceil(seconds / 10)} seconds"
    first.source = re.sub(r"about \d+ seconds(?= on two)", time_taken, first.source)
    kernel = notebook.metadata.kernelspec
    notebook.metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    notebook.metadata["code_hash"] = fingerprint(notebook)
    nbformat.write(nbformat.from_dict(notebook), path)


def on_config(config):
    titles = (nbformat.read(path, 4).cells[0].source.splitlines()[0][2:] for path in LESSONS)
    pages = [{title: f"lessons/{path.stem}.html"} for title, path in zip(titles, LESSONS)]
    config.nav.insert(1, {"Lessons": pages})


def on_files(files, config):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for path, (notebook, _) in zip(LESSONS, pool.map(run, LESSONS)):
            stored = nbformat.read(path, 4)
            is_current = stored.metadata.get("code_hash") == fingerprint(stored)
            if not is_current or plots(stored) != plots(notebook) or sum(plots(notebook)) < 2:
                raise RuntimeError(f"{path.name} has stale or too few plots. Run .ci/lessons.py.")
            page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": path.stem}})
            files.append(File.generated(config, f"lessons/{path.stem}.html", content=page))


if __name__ == "__main__":
    wanted = [p for p in LESSONS if p.name.split("_")[0] in sys.argv[1:] or not sys.argv[1:]]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(store, wanted))
