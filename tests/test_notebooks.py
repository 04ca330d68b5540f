import sys

import nbclient
import nbformat
import pytest

from tests.support import ROOT, python_path

# Each notebook, and the figures that it shows.
FIGURES = {"1_tour": 4, "2_paper_figures": 2, "3_your_own_agent": 2, "4_deep_sea": 3}
FIGURES["5_new_posterior"] = 1


def test_every_notebook_is_listed():
    assert {path.stem for path in ROOT.glob("notebooks/*.ipynb")} == set(FIGURES)


@pytest.mark.parametrize("name", FIGURES)
def test_a_notebook_runs_at_small_size_and_shows_its_figures(name, tmp_path, monkeypatch):
    monkeypatch.setenv("WQLJAX_QUICK", "1")
    monkeypatch.setenv("PYTHONPATH", python_path())
    # This Python's own kernel, and not one that the user has installed under the same name.
    monkeypatch.setenv("JUPYTER_PATH", f"{sys.prefix}/share/jupyter")
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == FIGURES[name]
    if name == "5_new_posterior":
        assert (tmp_path / "laplace.pdf").read_bytes().startswith(b"%PDF")
        assert "Laplace WQL &" in (tmp_path / "laplace.tex").read_text(encoding="utf-8")
        code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
        assert len("\n".join(code).splitlines()) < 60
