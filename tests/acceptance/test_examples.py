"""Tests that the examples and the Python code blocks in the docs run unmodified."""

import re
import runpy
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxnb
from tests.support import KEY, ROOT, make_blobs, mark_slow_after, slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def parse_accuracies(output):
    return [float(value) for value in re.findall(r"Accuracy.*: (\d\.\d+)", output)]


def test_quickstart_is_accurate_and_explains(run_example):
    output = run_example("quickstart.py")
    assert min(parse_accuracies(output)) > 0.9
    assert "P(malignant) from" in output


@slow
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_quickstart_reads_user_csv(separator, run_example, tmp_path):
    X, y = make_blobs()
    table = pd.DataFrame(X + 9 * y[:, None]).assign(risk=np.array(["None", "low", "high"])[y])
    table.to_csv(tmp_path / "table.csv", sep=separator)
    output = run_example("quickstart.py", "table.csv", "risk")
    assert "4 columns" in output
    assert "'None'" in output
    assert parse_accuracies(output) == [1, 1, 1]
    with pytest.raises(SystemExit, match=r"table\.csv has no column 'risk'.*--sep"):
        run_example("quickstart.py", "table.csv", "risk", "--sep", "|")


@slow
def test_credit_example_agrees_in_points_sql_and_service(run_example, tmp_path):
    output = run_example("credit.py")
    assert float(re.findall(r"AUC: (\S+)", output)[0]) > 0.75
    assert "major shift" in output
    assert "'decision': 'decline'" in output
    (output_directory,) = tmp_path.glob("credit-*")
    assert len(pd.read_csv(output_directory / "points.csv")) <= 31
    unscored, scored = (
        pd.read_csv(output_directory / name, dtype=str) for name in ("next.csv", "scored.csv")
    )
    pd.testing.assert_frame_equal(scored.iloc[:, :-3], unscored)
    assert scored["reasons"].notna().equals(scored["decision"] == "decline")

    rows = pd.read_csv(output_directory / "scored.csv")
    with closing(sqlite3.connect(":memory:")) as database:
        rows.to_sql("applicants", database)
        result = pd.read_sql((output_directory / "model.sql").read_text("utf-8"), database)
    exact_scores = 600 + 20 * np.log2(np.exp(-result["logit"]) / 50)
    np.testing.assert_allclose(rows["score"], exact_scores, atol=3)
    service_class = runpy.run_path(str(ROOT / "examples" / "service.py"))["Service"]
    service = service_class(output_directory / "model.onnx")
    for index, row in rows[:30].iterrows():
        response = service.score_request(row.dropna().to_dict())
        assert response["risk"] == pytest.approx(result["probability"][index], abs=1e-3)


@slow
def test_text_example_is_accurate(run_example):
    assert parse_accuracies(run_example("text.py"))[0] > 0.8


@slow
@pytest.mark.optimized
@pytest.mark.parametrize("name", ["differentiable_head.py", "own_likelihood.py"])
def test_example_improves_on_baseline_accuracy(name, run_example):
    before, after = parse_accuracies(run_example(name))
    assert after > before


@slow
def test_parquet_stream_matches_dask_fit():
    command = [sys.executable, ROOT / "examples" / "parquet_folder.py", "--workers", "1"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "40,000 rows" in output
    assert parse_accuracies(output)[0] > 0.85
    assert float(output.split()[-1]) < 1e-5


@slow
def test_readme_shows_the_scorecard_that_its_code_prints(capsys):
    section = (ROOT / "README.md").read_text("utf-8").split("## A scorecard")[1].split("\n## ")[0]
    namespace = {"jaxnb": jaxnb, "key": KEY}
    exec(PYTHON_BLOCK.findall(section)[0], namespace)
    assert f"```text\n{capsys.readouterr().out}```" in section
    cfg = jaxnb.additive(max_total_bins=10)
    auc = jaxnb.cross_validate(KEY, namespace["X"], namespace["y"], cfg).auc.mean()
    assert f"AUC of {auc:.2f}" in section


@pytest.mark.parametrize(
    "page", mark_slow_after({p.name: p for p in PAGES if PYTHON_BLOCK.search(p.read_text("utf-8"))})
)
def test_documentation_code_blocks_run(page):
    source = "\n".join(PYTHON_BLOCK.findall(page.read_text("utf-8")))
    exec(compile(source, page, "exec"), {"__name__": __name__})
