"""The examples in the README and the docs run as printed, and the links lead somewhere."""

import re
import runpy
import shlex
import sys

import pytest

from tests.support import ROOT, run_python
from wqljax.cli.main import main

PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run_and_save_their_plots(page, folder, capsys):
    script = blocks(page, "python")
    (folder / "page.py").write_text(script, encoding="utf-8")
    # A new interpreter costs seconds. The README gets one, as does a page that sets JAX's devices.
    if page == "README.md" or "use_cpu_devices" in script:
        printed = run_python("page.py", cwd=folder)
    else:
        runpy.run_path("page.py", run_name="__main__")
        printed = capsys.readouterr().out
    assert "score" in printed
    assert {path.name for path in folder.glob("*.png")} == set(re.findall(r"\w+\.png", script))


def test_command_line_examples_run(folder, capsys):
    for line in blocks("docs/command-line.md", "sh").splitlines():
        program, *arguments = shlex.split(line)
        assert (program, main(arguments)) == ("wqljax", 0)
        assert "best return" in capsys.readouterr().out


def test_the_demo_scores_as_the_readme_shows(tmp_path):
    (line,) = re.findall(r"/(wqljax run .*)", (ROOT / "Makefile").read_text())
    printed = run_python("-m", *line.split(), cwd=tmp_path)
    (score, margin), (shown, shown_margin) = (
        map(float, re.search(r"wql +(\S+) ± (\S+)", text).groups())
        for text in (printed, blocks("README.md", "text"))
    )
    # Another processor may round differently, which amounts to other seeds.
    assert score == pytest.approx(shown, abs=margin + shown_margin)
    assert (tmp_path / "results" / "six_arms" / "curves.png").exists()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")([\w./-]*)#?([\w-]*)[)"]', PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
