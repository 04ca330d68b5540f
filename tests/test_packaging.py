"""The package installs, and runs away from the checkout. Its dependencies are this Python's."""

import shutil
import subprocess

import pytest

from tests.support import ROOT, run_python


def wheel(source):
    run_python("-m", "build", "--no-isolation", source, "--outdir", source.parent / "dist")
    (built,) = (source.parent / "dist").glob("*.whl")
    return built


def git_url(source):
    identity = "-c user.name=wqljax -c user.email= -c commit.gpgsign=false"
    for words in ("init", "add .", f"{identity} commit -m Release"):
        subprocess.run(["git", *words.split()], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_runs_a_sweep(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "wqljax", source / "wqljax")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    run_python("-m", "pip", "install", *offline, "--no-compile", "--target", site, package(source))

    away = {"cwd": tmp_path, "import_from": site}
    assert str(site) in run_python("-c", "import wqljax; print(wqljax.__file__)", **away)
    printed = run_python(site / "bin" / "wqljax", "run", "chain", "--seeds", "2", **away)
    assert "354.57" in printed
    assert (site / "wqljax" / "py.typed").exists()
    assert list(site.glob("wqljax-*.dist-info/licenses/LICENSE"))
