"""The README, the manual, the docstrings, the scripts and the notebooks run. Select them with -m manual."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import api_reference
import pytest

import jbayes as jb

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.manual


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "ConvergenceWarning" not in done.stderr, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if code_in(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    if page.name == "pymc.md":
        pytest.importorskip("bambi")
    (tmp_path / "example.py").write_text(code_in(page), "utf-8")
    run(tmp_path, "example.py")


def test_examples_in_docstrings_run(tmp_path):
    run(tmp_path, ROOT / "tests" / "docstrings.py")


def test_every_public_function_and_class_has_an_example():
    items = dict(api_reference.public("jb", jb))
    assert len(items) > 80
    lacking = [
        name
        for name, item in items.items()
        if not inspect.ismodule(item) and ">>> " not in (item.__doc__ or "")
    ]
    assert not lacking


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page.name, link)


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/study_*.py")), ids=lambda s: s.name)
def test_studies_run(script, tmp_path):
    assert "coverage" in run(tmp_path, script, "--replicates", "20", "--plot", "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_api_reference_is_current(tmp_path):
    built = run(tmp_path, ROOT / "scripts" / "api_reference.py")
    assert built == (ROOT / "docs" / "api.md").read_text("utf-8"), "run scripts/api_reference.py"
