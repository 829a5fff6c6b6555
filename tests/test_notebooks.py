"""Each notebook is stored with its outputs, and still runs from top to bottom."""

import re

import pytest

pytest.importorskip("nbclient")

import nbformat

from notebooks.run import NOTEBOOKS, outputs, picture, run

pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def pictures(notebook):
    return [image for image in map(picture, outputs(notebook)) if image]


def complaints(notebook):
    return "".join(output.text for output in outputs(notebook) if output.get("name") == "stderr")


def test_it_is_stored_run_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run: make notebooks"
    assert pictures(notebook)
    assert not complaints(notebook)
    assert not re.search(r"(^|\s)/\w+/", "\n".join(o.get("text", "") for o in outputs(notebook)))
    assert "## Exercises" in notebook.cells[-1].source
    assert path.stat().st_size < 250_000


@pytest.mark.slow
def test_it_draws_its_pictures_again(path):
    notebook = run(path)
    assert len(pictures(notebook)) == len(pictures(nbformat.read(path, as_version=4)))
    for image in pictures(notebook):
        darkest, lightest = image.convert("L").getextrema()
        assert lightest - darkest > 128
    assert not re.search("ConvergenceWarning|DataWarning", complaints(notebook))
