"""The notebooks run with no key. To refresh their outputs: jupyter execute --inplace notebooks/*.ipynb"""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def shape(notebook):
    """The printed text, and the kind of each other output. Those hold run ids, which are new each time."""
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    return printed, [sorted(output.data) for output in outputs(notebook) if "data" in output]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_gives_its_committed_outputs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    committed = shape(notebook)
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": FOLDER}}).execute()
    assert shape(notebook) == committed
    assert any("image/png" in kinds for kinds in committed[1])
