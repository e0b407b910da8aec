"""Tests of the paper checks' utilities, and of the checks at reduced sizes for speed."""

from urllib.error import URLError

import bnbdt_noise
import bnbdt_sets
import bnbdt_table
import consistency
import equal_weights
import largest_case
import margin_bound
import numpy as np
import pandas as pd
import pima
import pytest
import rfb_nb
import simulations
import variance_law
from common import sources
from common.claims import Claim, Expectation, report_verdicts
from common.data import encode_ordinal, load_datasets
from common.estimates import Estimate, estimate_mean, estimate_with_jackknife
from common.folds import make_test_masks, score_splits
from common.published import BNBDT_TABLE, CATALOGUE, Entry, Shape
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.utils import Bunch

import jaxnb
from tests.support import DATA, make_blobs, needs_data, slow

SMALL_CONFIG = jaxnb.pav_gnb(n_members=30)  # Reuses other tests' executables for 120 × 8 data.


@pytest.fixture
def run_check(tmp_path, monkeypatch, capsys):
    """Run a check with overridden module constants. Returns its exit status and output."""

    def run_main(check, *argv, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(check, name, value)
        status = check.main(["--output", str(tmp_path), *map(str, argv)])
        assert list(tmp_path.glob(f"{check.__name__}*.png"))
        return status, capsys.readouterr().out

    return run_main


@pytest.fixture(autouse=True)
def openml_datasets(monkeypatch):
    """Mock OpenML with a dict from identifier to (table, labels). Other identifiers raise."""
    datasets = {}

    def fetch_openml(*, data_id, as_frame, parser, data_home):
        if data_id not in datasets:
            raise URLError("no route")
        table, labels = datasets[data_id]
        return Bunch(data=table, target=labels)

    monkeypatch.setattr(sources, "fetch_openml", fetch_openml)
    return datasets


@pytest.fixture
def mock_openml_blobs(openml_datasets, monkeypatch):
    """Serve synthetic blobs under the given names, and patch the catalog to their shape."""

    def register_datasets(*names):
        for seed, name in enumerate(names):
            X, y = make_blobs(120, 8, seed=seed)
            shape = Shape(120, 8, 3, np.bincount(y).max())
            monkeypatch.setitem(CATALOGUE, name, CATALOGUE[name]._replace(shape=shape, nominal=()))
            openml_datasets[CATALOGUE[name].openml] = (
                pd.DataFrame(X),
                pd.Series(y.astype(str), dtype="category"),
            )

    return register_datasets


@pytest.fixture
def toy_table(monkeypatch):
    """A cataloged toy dataset. As on OpenML, categories are strings, even if they are numeric."""
    monkeypatch.setitem(CATALOGUE, "toy", Entry("a test", Shape(5, 3, 2, 3), (0, 2), 0))
    columns = {
        "word": ["z", None, "NA", "z", "z"],
        "grade": ["10", "2", None, "4", "4"],
        "code": [7, 8, 7, 8, 7],
        "class": list("yxyxy"),
    }
    return pd.DataFrame(columns).astype(dict.fromkeys(["word", "grade", "class"], "category"))


def parse_arguments(*argv):
    return bnbdt_sets.make_bnbdt_parser(None).parse_args(map(str, argv))


@pytest.mark.parametrize(
    ("value", "options", "verdict"),
    [
        (1.29, {}, "holds"),
        (0.69, {}, "FAILED"),
        (0.69, {"at_most": True}, "holds"),
        (1.31, {"at_most": True}, "FAILED"),
        (1.31, {"n_comparisons": 10}, "holds"),
        (1.03, {"tolerance": 0.02}, "FAILED"),
        (1.31, {"expect": Expectation.FALSE}, "refuted"),
        (1.29, {"expect": Expectation.FALSE}, "FAILED to refute"),
        (np.nan, {"expect": Expectation.FALSE}, "FAILED to measure"),
        (1.31, {"expect": Expectation.CONTROL}, "differs, as it must"),
        (1.29, {"expect": Expectation.CONTROL}, "FAILED to differ"),
        (1.31, {"expect": Expectation.UNKNOWN}, "differs (not a test)"),
    ],
)
def test_verdict_and_exit_status(value, options, verdict):
    claim = Claim("It is 1", 1, Estimate(value, 0.1), **options)
    assert claim.verdict == verdict
    assert report_verdicts([claim, Claim("It is 0", 0, Estimate(0, 0.1))]) == ("FAILED" in verdict)


@pytest.mark.parametrize(
    ("expectations", "status", "outcome"),
    [
        ([Expectation.CONTROL], 0, "PASSED. Conclusion. Controls that work: 1."),
        ([Expectation.FALSE] * 2, 0, "PASSED. Conclusion. Known to be false, and refuted: 2."),
        ([Expectation.TRUE, Expectation.FALSE], 1, "FAILED: 1 of 2 claims"),
        ([Expectation.UNKNOWN], 1, "NOT TESTED: none of these figures could have failed"),
    ],
)
def test_last_output_line_reports_outcome(expectations, status, outcome, capsys):
    claims = [Claim("It is 1", 1, Estimate(2, 0.1), expect) for expect in expectations]
    assert report_verdicts(claims, "Conclusion.") == status
    assert capsys.readouterr().out.splitlines()[-1] == outcome


def test_jackknife_error_of_mean_equals_standard_error(rng):
    sample = rng.normal(size=20)
    np.testing.assert_allclose(estimate_with_jackknife(float, sample), estimate_mean(sample))


@pytest.mark.parametrize("source", ["directory", "OpenML", "OpenML without a target"])
def test_dataset_loads_identically_from_each_source(source, toy_table, openml_datasets, tmp_path):
    if source == "directory":
        toy_table.to_csv(tmp_path / "toy.csv.gz", index=False)
    else:
        openml_datasets[0] = (
            (toy_table.drop(columns="class"), toy_table["class"])
            if source == "OpenML"
            else (toy_table, None)
        )
    arguments = parse_arguments("--data", tmp_path) if source == "directory" else parse_arguments()
    table, y = load_datasets(arguments, ["toy"])[0]["toy"]
    expected = [[1, 10, 7], [np.nan, 2, 8], [0, np.nan, 7], [1, 4, 8], [1, 4, 7]]
    np.testing.assert_array_equal(encode_ordinal(table), expected)
    assert y.tolist() == [1, 0, 1, 0, 1]
    X, y = bnbdt_sets.load_complete_datasets(arguments, ("toy",))[0]["toy"]
    assert list(X.select_dtypes("category")) == ["word", "code"]
    assert (X.grade.tolist(), y.tolist()) == ([10, 4, 4], [1, 0, 1])


@pytest.mark.parametrize(
    ("modify", "reason"),
    [
        (lambda t: t[1:], "is 4 × 3 .* expected 5 × 3"),
        (lambda t: t.drop(columns="code"), "is 5 × 2"),
        (lambda t: t.assign(**{"class": list("yxyzy")}), "in 3 classes"),
        (lambda t: t.assign(**{"class": list("yxyyy")}), "the largest of 4 rows"),
        (lambda t: t[["grade", "word", "code", "class"]], "text in 'word'"),
    ],
)
def test_mismatched_openml_dataset_is_rejected(
    modify, reason, toy_table, openml_datasets, tmp_path
):
    openml_datasets[0] = modify(toy_table), None
    with pytest.raises(sources.DatasetUnavailableError, match=reason):
        sources.fetch_from_openml("toy", tmp_path)


@pytest.mark.parametrize(
    ("dropped_column", "reason"), [("class", "named 'class'"), ("code", "2 columns")]
)
def test_file_with_missing_column_is_rejected(dropped_column, reason, toy_table, tmp_path):
    toy_table.drop(columns=dropped_column).to_csv(tmp_path / "toy.csv.gz", index=False)
    with pytest.raises(sources.DatasetUnavailableError, match=reason):
        sources.read_from_directory("toy", tmp_path)


def test_skipped_datasets_are_reported_with_reasons(mock_openml_blobs, openml_datasets, capsys):
    mock_openml_blobs("zoo", "seeds")
    openml_datasets[CATALOGUE["iris"].openml] = openml_datasets[CATALOGUE["zoo"].openml]
    datasets, skipped = load_datasets(parse_arguments(), ["zoo", "rice", "iris", "car", "seeds"])
    assert (list(datasets), skipped) == (["zoo", "seeds"], ["rice", "iris", "car"])
    output = capsys.readouterr().out
    assert "rice: no OpenML identifier" in output
    assert "iris: OpenML dataset 61 is 120 × 8" in output
    assert "car: OpenML dataset 40975 could not be fetched" in output


def test_catalog_lists_each_dataset_once():
    assert (len(rfb_nb.DATASETS), len(BNBDT_TABLE)) == (20, 52)
    assert set(CATALOGUE) == {*rfb_nb.DATASETS, *BNBDT_TABLE.index}
    identifiers = [entry.openml for entry in CATALOGUE.values() if entry.openml]
    assert len(set(identifiers)) == len(identifiers)


@slow
@needs_data
def test_catalog_matches_real_datasets(openml_datasets, tmp_path):
    for name, entry in CATALOGUE.items():
        if entry.openml and name != "cleveland":  # KEEL's copy lacks its incomplete rows.
            openml_datasets[entry.openml] = sources.read_from_directory(name, DATA)
            sources.fetch_from_openml(name, tmp_path)


@pytest.mark.parametrize("model", [jaxnb.naive_bayes(), GaussianNB()], ids=["jaxnb", "peer"])
def test_fold_scores_match_scikit_learn(model, tmp_path):
    X, y = make_blobs(120, 8)
    folds, names = StratifiedKFold(2), ["accuracy", "f1_weighted"]
    expected = cross_validate(GaussianNB(), X, y, cv=folds, scoring=names)
    scores = score_splits(model, X, y, make_test_masks(folds, y), tmp_path)
    np.testing.assert_allclose(scores, [expected[f"test_{name}"] for name in names])


@pytest.mark.parametrize("check", [pima, rfb_nb, bnbdt_table, bnbdt_noise])
@pytest.mark.parametrize("has_directory", [False, True])
def test_check_without_data_exits_and_lists_sources(check, has_directory, tmp_path, capsys):
    with pytest.raises(SystemExit, match="NOT RUN: 0 of"):
        check.main(["--data", str(tmp_path)] if has_directory else [])
    output = capsys.readouterr().out
    assert (".csv.gz. Source: " if has_directory else "no route>. Source: ") in output
    assert "--data" in output


@slow
def test_variance_law_passes_and_a_wrong_law_fails(run_check, monkeypatch):
    small = {"MEMBER_COUNTS": np.array([1, 3, 10, 30]), "N_GROUPS": 15, "N_FITS": 5}
    status, output = run_check(variance_law, SCENARIOS=variance_law.SCENARIOS[:2], **small)
    assert (status, output.count("differs, as it must"), output.count("refuted")) == (0, 1, 0)
    assert output.splitlines()[-1].startswith("PASSED. The variance law holds.")
    monkeypatch.setattr(jaxnb.theory, "ensemble_variance", lambda variance, _, T: variance / T)
    assert run_check(variance_law, SCENARIOS=variance_law.SCENARIOS[1:])[0] == 1


def test_counterexample_refutes_only_published_bound():
    case = margin_bound.make_counterexample()
    verdicts = [
        margin_bound.evaluate_bound(case, bound_name)[0].verdict
        for bound_name in ("paper", "corrected")
    ]
    assert verdicts == ["refuted", "holds"]


@slow
def test_equal_weights_check_passes(run_check):
    assert run_check(equal_weights, N_MEMBERS=30, N_GROUPS=10, N_FITS=5)[0] == 0


@pytest.mark.parametrize(("limit", "failures"), [(0, [False, True]), (0.1, [True, False])])
def test_consistency_check_detects_nonzero_error_limit(rng, limit, failures):
    errors = limit + rng.normal(1, 0.1, (12, 4)) / consistency.ROW_COUNTS**0.5
    verdicts = [
        consistency.make_claims(consistency.Case(f), errors)[0].has_failed for f in (1, 0.5)
    ]
    assert verdicts == failures


@slow
def test_simulations_fail_on_a_wrong_accuracy(run_check):
    def run_overlap_experiment(published):
        small = simulations.Setting(120, 8, fraction=0.5, n_members=30)
        levels = [
            simulations.Level(name, small._replace(overlap=name), (accuracy,))
            for name, accuracy in published.items()
        ]
        return run_check(
            simulations, N_TEST=120, define_experiments=lambda full: {"overlap": levels}
        )

    assert run_overlap_experiment({"none": 1, "low": 1})[0] == 0
    status, output = run_overlap_experiment({"none": 1, "high": 0.9})
    assert status == 1
    assert "separates 1 of 1 pairs" in output


def test_largest_case_fails_above_memory_limit(run_check, monkeypatch):
    monkeypatch.setattr(largest_case.jax, "clear_caches", lambda: None)
    monkeypatch.setattr(jaxnb, "pav_gnb", lambda **_: SMALL_CONFIG)
    status, output = run_check(
        largest_case, N_ROWS=120, N_COLUMNS=8, N_CLASSES=3, MAX_GIGABYTES=0.01
    )
    assert status == 1
    assert any("gigabytes" in line and "FAILED" in line for line in output.splitlines())


def test_pima_fails_on_synthetic_data(run_check, mock_openml_blobs):
    mock_openml_blobs("pima")
    models = {"PAV-GNB": (0.1, SMALL_CONFIG), "Gaussian NB": (0.1, GaussianNB())}
    status, output = run_check(pima, MODELS=models)
    assert status == 1
    assert "FAILED: 2 of 2" in output


@slow
def test_rfb_nb_fails_on_synthetic_data(run_check, mock_openml_blobs):
    mock_openml_blobs("zoo", "seeds", "telecom-churn")
    methods = dict.fromkeys(rfb_nb.METHODS, GaussianNB()) | {"RFB-NB": SMALL_CONFIG}
    status, output = run_check(rfb_nb, METHODS=methods, FRACTION_VARIANTS={"m = p/2": SMALL_CONFIG})
    assert status == 1
    assert "zoo: accuracy of RFB-NB" in output
    assert "telecom-churn:" not in output
    assert "Skipped sets (17): wdbc, pima" in output


@pytest.mark.parametrize(("n_datasets", "failures"), [(38, 0), (39, 3)])
def test_bnbdt_means_are_tested_only_with_min_datasets(n_datasets, failures):
    published = pd.DataFrame(80, range(n_datasets), bnbdt_table.TESTED_METHODS)
    accuracies = dict.fromkeys(
        [*published, bnbdt_table.PEER], np.tile([77.0, 79.0], (n_datasets, 1))
    )
    assert (
        sum(claim.has_failed for claim in bnbdt_table.make_claims(accuracies, published))
        == failures
    )


@slow
def test_bnbdt_table_fails_on_synthetic_data(run_check, mock_openml_blobs):
    mock_openml_blobs("iris", "wine")
    methods = {name: (SMALL_CONFIG, column) for name, (_, column) in bnbdt_table.METHODS.items()}
    status, output = run_check(bnbdt_table, "--full", METHODS=methods, N_FOLDS=2, MIN_DATASETS=2)
    assert status == 1
    assert any("Mean of Forest" in line and "96.4" in line for line in output.splitlines())
    assert "Skipped sets (50): abalone" in output


@slow
def test_bnbdt_noise_runs_on_available_datasets(run_check, mock_openml_blobs):
    mock_openml_blobs("haberman", "newthyroid")
    methods = {bnbdt_noise.BAGGED_DT: SMALL_CONFIG, "Other": jaxnb.naive_bayes()}
    _, output = run_check(bnbdt_noise, METHODS=methods, N_FOLDS=2)
    assert "over 2 sets" in output
    assert "Skipped sets (8): appendicitis" in output
