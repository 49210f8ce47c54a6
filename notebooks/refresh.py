"""Run the notebooks and save them with their pictures: `python lab.py refresh [NOTEBOOK ...]`."""

import sys
from base64 import b64decode
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook after a run. An explorer needs a kernel, so only its picture stays."""
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    NotebookClient(notebook, timeout=600, **options).execute(cwd=FOLDER)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop(WIDGET, None)
    return notebook


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or sorted(FOLDER.glob("*.ipynb")):
        notebook = execute(path)
        nbformat.write(notebook, path)
        for cell in notebook.cells:
            if name := cell.metadata.get("figure"):  # a picture that the README shows
                picture = b64decode(cell.outputs[0].data["image/png"])
                (FOLDER.parent / "figures" / name).write_bytes(picture)
        print(path)
