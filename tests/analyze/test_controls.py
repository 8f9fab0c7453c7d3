"""What stands beside a probe's score, where the truth is known. tests/test_calibration.py has the rates."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from midstream.analyze import apply_probe, probe
from midstream.analyze.common.intervals import Jackknife
from midstream.analyze.common.shuffling import donors
from midstream.analyze.probes.controls.baselines import _numbers_so_far
from midstream.analyze.probes.metrics import auroc, r2
from midstream.analyze.probes.solvers import logistic
from midstream.extract import extract
from support import models
from support.charts import drawn
from support.planted import SITE, planted

rng = np.random.default_rng(0)
N = 600
TOPIC = np.arange(N) % 30
X = rng.standard_normal((N, 16)).astype(np.float32)
X[:, 1] = rng.standard_normal(30)[TOPIC]
Y = X[:, 0] + rng.standard_normal(N)
LABELS = dict(
    y=Y,
    huge=Y * 1e20,
    tiny=Y * 1e-170,
    noise=rng.standard_normal(N),
    rare=np.quantile(Y, 0.93) < Y,
    bit=(Y > 0).astype(int),
    topic=TOPIC,
    between=X[:, 1] + rng.standard_normal(N) / 5,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("planted") / "s.zarr", X, **LABELS)


def line(result, **only):
    return (result.table.filter(**only) if only else result.table).row(-1, named=True)


@pytest.mark.parametrize("kind", ["linear", "taylor", "reverse"])
def test_no_figure_depends_on_the_labels_scale(kind, run):
    columns = ["score", "ci_low", "ci_high", "p_value", "control", "baseline", "margin_low"]
    plain, *scaled = (probe(run, target=name, kind=kind, **SITE) for name in ("y", "huge", "tiny"))
    for result, scale in zip(scaled, (1e20, 1e-170), strict=True):
        np.testing.assert_allclose(result.table[columns], plain.table[columns], atol=1e-6)
        if kind == "linear":
            ours, theirs = (each.fitted("resid_pre", 0)(X) for each in (result, plain))
            np.testing.assert_allclose(ours / scale, theirs, atol=1e-6)
            assert line(apply_probe(run, probe=result))["score"] == pytest.approx(
                metrics.r2_score(Y, theirs), abs=1e-6
            )


def test_a_rare_class_scores_as_well_as_with_class_weights(run):
    result, rare = probe(run, target="rare", **SITE), LABELS["rare"]
    folds = PredefinedSplit(result["probe_predictions"]["fold"])
    plain, weighted = (
        metrics.balanced_accuracy_score(
            rare,
            cross_val_predict(
                make_pipeline(StandardScaler(), LogisticRegression(class_weight=each)), X, rare, cv=folds
            ),
        )
        for each in (None, "balanced")
    )
    assert line(result, metric="balanced_accuracy")["score"] > weighted - 0.03 > plain + 0.05
    assert result.table["chance"].to_list() == pytest.approx([0.93, 0.5, 0.5])
    assert "The classes are unequal" in " ".join(result.notes)


def test_a_solver_that_stops_early_says_so(run, monkeypatch):
    assert "converge" not in " ".join(probe(run, target="bit", kind="logistic", **SITE).notes)
    monkeypatch.setattr(logistic, "MAX_ITERATIONS", 1)
    assert "converge" in " ".join(probe(run, target="bit", kind="logistic", recompute=True, **SITE).notes)


def test_two_numbers_are_classes(run):
    classed = probe(run, target="bit", recompute=True, **SITE)
    assert classed.table["score"].equals(probe(run, target="bit = 1", **SITE).table["score"])
    assert classed.params["kind"] == "logistic" and probe(run, target="y", **SITE).params["kind"] == "linear"
    assert probe(run, target="bit", kind="linear", **SITE).table["metric"][0] == "r2"


def test_signal_between_groups_is_not_in_the_control(run):
    found = line(probe(run, target="between", group="topic", **SITE))
    assert found["score"] > 0.9 and found["control"] < 0.1 and found["p_value"] <= 0.01


def test_a_permutation_gives_each_group_the_labels_of_one_other():
    group = np.repeat(np.arange(20), 3)
    drawn = donors(group, np.arange(60), 200, np.random.default_rng(0))
    assert (np.sort(drawn, axis=1) == np.arange(60)).all()
    assert (np.ptp(group[drawn].reshape(200, 20, 3), axis=2) == 0).all()
    assert np.mean(group[drawn] == group) == pytest.approx(1 / 20, abs=0.015)
    assert np.mean(drawn % 3 == np.arange(60) % 3) == pytest.approx(1 / 3, abs=0.02)


def test_the_jackknife_equals_scikit_learn_without_each_group():
    jack, guess, positive = Jackknife(TOPIC), X[:, 0].round(1).astype(float), Y > 0
    kept = [np.ones(N, bool), *(topic != TOPIC for topic in range(30))]
    np.testing.assert_allclose(
        r2(jack, Y[:, None], guess[:, None])[:, 0], [metrics.r2_score(Y[k], guess[k]) for k in kept]
    )
    np.testing.assert_allclose(
        auroc(jack, positive, guess), [metrics.roc_auc_score(positive[k], guess[k]) for k in kept]
    )


def test_a_share_next_to_its_end_keeps_an_interval_of_about_its_standard_error():
    low, high = Jackknife(np.arange(200)).share_bounds(0.999, 0.02**2)
    assert 0.999 - 4 * 0.02 < low < 0.999 - 2 * 0.02 and high > 0.999


def test_the_best_site_is_chosen_without_the_samples_that_score_it(tmp_path):
    """On noise, it is below the peak. It is still made of one site's predictions for each fold."""
    noise = LABELS["noise"][:100]
    result = probe(planted(tmp_path / "a", X[:100], y=noise), target="y")
    assert result.best["score"][0] < result.table["score"].max()

    by_fold = result["probe_predictions"].group_by("fold", "site").agg(pl.col("error").sum())
    choices = [part["error"].to_numpy() for part in by_fold.partition_by("fold")]
    totals = np.sum(np.meshgrid(*choices), axis=0)
    assert np.isclose(totals, 100 * noise.var() * (1 - result.best["score"][0])).any()


def test_sentences_say_what_the_tests_support(run):
    assert "not distinguishable from noise" in probe(run, target="noise", **SITE).sentence()
    given_away = probe(run, target="y", **SITE)  # the site is the embedding itself
    assert "above chance" in given_away.sentence() and "no better than the inputs" in given_away.sentence()
    assert line(given_away)["baseline_kind"] == "embedding" and line(given_away)["margin"] == 0


def test_a_site_that_computes_the_label_beats_the_inputs(tmp_path):
    own = planted(tmp_path / "a", X / 20, y=Y).activations("resid_post", 0).values[:, 0]
    result = probe(planted(tmp_path / "b", X / 20, y=own), target="y")
    best = result.best.row(0, named=True)
    assert best["site"] == "resid_post" and best["margin_low"] > 0 and "and better than" in result.sentence()


@pytest.mark.slow
def test_numbers_by_size_give_a_product_of_operands(llama, tmp_path):
    run = extract(llama, out=tmp_path / "s", layers=0, sites="resid_post", at="last", predict=False).run()
    found = line(probe(run, target="intermediate"))
    assert found["baseline_kind"] == "numbers by size" and found["baseline"] > 0.99


def test_digits_join_into_numbers_within_a_prompt():
    tokens = ["1", "2", " 3", "+", "40", "5", "7", "8"]
    values, _ = _numbers_so_far(pl.DataFrame({"token": tokens, "position": [0, 1, 2, 3, 4, 5, 0, 1]}))
    np.testing.assert_array_equal(values, [1, 12, 3, np.nan, 40, 405, 7, 78])


def test_a_label_of_the_current_token_is_in_the_baseline_on_running_text(tmp_path):
    own = np.random.default_rng(1)
    prompts = ["".join(own.choice(list("0123456789+-*/"), 80)) for _ in range(12)]
    options = dict(tokenizer=models.tokenizer(), prompts=prompts, sites="resid_post", layers=2, predict=False)
    run = extract(models.build(), out=tmp_path / "s", **options).run()
    found = line(probe(run, target="token", at="all", kind="means", group="example_id"), metric="accuracy")
    assert found["baseline"] == 1 and found["margin"] <= 0


def test_a_margin_is_never_taken_from_below_chance(run):
    found = line(probe(run, target="noise", **SITE))
    assert (found["baseline"], found["baseline_kind"], found["margin"]) == (
        0,
        "constant guess",
        found["score"],
    )


def test_a_probe_that_is_reversed_on_a_slice_is_not_called_noise(tmp_path, cli):
    later = np.arange(N) >= 400
    planted(tmp_path / "s", X, up=(X[:, 0] > 0) != later, later=later)
    printed = cli(
        "probe",
        tmp_path / "s",
        "--target",
        "up",
        "--test-where",
        "later",
        "--sites",
        "resid_pre",
        "--layers",
        0,
    )
    assert "is inverted where" in printed.out


def test_a_labels_name_reaches_the_terminal_as_text(tmp_path, cli):
    planted(tmp_path / "s", X, **{"bit\x1b[2J": LABELS["bit"]})
    printed = cli("probe", tmp_path / "s", "--target", "bit\x1b[2J", "--sites", "resid_pre", "--layers", 0)
    assert "\x1b" not in printed.out + printed.err and printed.out.count("bit\\x1b[2J") == 1


def test_sentences_over_slices_count_what_each_supports(tmp_path):
    half = np.arange(N) % 2
    run = planted(
        tmp_path / "s", X, y=np.where(half, Y, LABELS["noise"]), up=X[:, 0] > 0, half=half, i=np.arange(N)
    )
    sentence = probe(run, target="y", by="half", **SITE).sentence()
    assert (
        "2 values of half" in sentence
        and "above chance in 1 of 2, and better than the inputs alone in 0" in sentence
    )
    assert "all of one class" in probe(run, target="up", test_where="up and i > 400", **SITE).sentence()


def test_the_chart_of_a_probe_on_unlabelled_samples_has_its_predictions(tmp_path):
    run, other = planted(tmp_path / "s", X, up=X[:, 0] > 0, x=X[:, 0]), planted(tmp_path / "other", X[:50])
    classes, numbers = (
        apply_probe(other, probe=probe(run, target=each, **SITE), other_model=True) for each in ("up", "x")
    )
    assert "predicted up for 50 samples" in classes.sentence()
    assert drawn(classes.chart(), "samples") == set(
        classes["probe_predictions"]["predicted_class"].unique_counts()
    )
    assert list(drawn(numbers.chart(), "median")) == [pytest.approx(np.sort(X[:50, 0])[25], abs=0.01)]


def test_a_margin_over_a_baseline_with_no_embeddings_is_cautioned(tmp_path):
    """Each prompt is a new word, so only its embedding can give the label."""
    options = dict(target="bit", sites="resid_post")
    whole = probe(planted(tmp_path / "whole", X, bit=LABELS["bit"]), **options)
    lacking = probe(planted(tmp_path / "lacking", X, sites="resid_post", bit=LABELS["bit"]), **options)
    assert (whole.finding.passed, lacking.finding.passed) == (False, True)
    assert ["lacks the embeddings" in " ".join(each.notes) for each in (whole, lacking)] == [False, True]
