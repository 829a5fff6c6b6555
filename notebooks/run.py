"""Runs the notebooks, and stores them with their outputs: python notebooks/run.py [FILE...]"""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from PIL import Image

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def run(path):
    """The notebook with fresh outputs, from this interpreter."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be
        manager = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=f"{folder}/kernel.json",
            **({} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{folder}/kernel"}),
        )
        env = os.environ | {"IPYTHONDIR": folder, "MPLBACKEND": "inline"}
        client = NotebookClient(
            notebook, manager, timeout=600, record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=Path(path).parent, env=env, cleanup_kc=True)
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def picture(output):
    """The output's image, or None."""
    encoded = output.get("data", {}).get("image/png")
    return encoded and Image.open(io.BytesIO(base64.b64decode(encoded)))


def store(notebook, path):
    """Write it with a palette for each picture, which takes fewer bytes."""
    for output in outputs(notebook):
        if image := picture(output):
            small = image.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            small.save(file := io.BytesIO(), "png", optimize=True)
            output.data["image/png"] = base64.b64encode(file.getvalue()).decode()
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        store(run(path), path)
