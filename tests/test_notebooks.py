"""Each notebook runs from top to bottom, and draws its pictures."""

import base64
import io
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
jupyter_client = pytest.importorskip("jupyter_client")

FOLDER = Path(__file__).parents[1] / "notebooks"
PICTURES = {
    "1-perceptron-to-svm": 7,
    "2-tagging": 4,
    "3-finding-a-face": 5,
    "4-networks-and-structures": 4,
    "5-cpu-and-cuda": 2,
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def run(notebook):
    """The outputs of all cells, from this interpreter."""
    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be
        manager = jupyter_client.AsyncKernelManager(
            kernel_spec_manager=jupyter_client.kernelspec.KernelSpecManager(kernel_dirs=[]),
            connection_file=f"{folder}/kernel.json",
            **({} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{folder}/kernel"}),
        )
        assert manager.kernel_spec.argv[0] == sys.executable
        client = nbclient.NotebookClient(notebook, manager, timeout=600)
        client.execute(cwd=folder, cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures_in(outputs):
    encoded = [out.data["image/png"] for out in outputs if "image/png" in out.get("data", {})]
    return [Image.open(io.BytesIO(base64.b64decode(text))) for text in encoded]


@pytest.fixture(autouse=True)
def _inline_pictures(monkeypatch, tmp_path):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))


def test_every_notebook_is_run():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(PICTURES)


@pytest.mark.parametrize("name", PICTURES)
def test_no_outputs_are_stored(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize("name", PICTURES)
def test_notebook_draws_its_pictures(name):
    outputs = run(read(name))
    pictures = pictures_in(outputs)
    assert len(pictures) == PICTURES[name]
    for picture in pictures:
        darkest, lightest = picture.convert("L").getextrema()
        assert lightest - darkest > 128
    complaints = "".join(out.text for out in outputs if out.get("name") == "stderr")
    assert "ConvergenceWarning" not in complaints
    assert "DataWarning" not in complaints
