import numpy as np
import polars as pl
import pytest
from scipy.special import logsumexp, softmax
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from midstream.analyze import apply_probe, probe
from midstream.analyze.probes import features, fitting
from midstream.analyze.probes.controls import baselines
from midstream.analyze.probes.metrics import log_odds
from midstream.analyze.probes.solvers import classifiers, logistic, ridge
from midstream.schemas import InputError
from midstream.store import open_store
from support.planted import SITE, planted

rng = np.random.default_rng(0)
N = 400
X = (rng.standard_normal((N, 16)) * rng.uniform(0.1, 30, 16) + 100).astype(np.float32)
Z = (X - X.mean(0)) / X.std(0)
LABELS = dict(
    y=50 + 3 * Z[:, 0] - Z[:, 1] + rng.standard_normal(N),
    noise=rng.standard_normal(N),
    sign=Z[:, 2] + rng.standard_normal(N) > 0.5,
    three=np.array(list("abc"))[(Z[:, 3:6] + rng.standard_normal((N, 3))).argmax(1)],
    w=np.sqrt(Z[:, 6] - Z[:, 6].min()) * rng.choice([-1, 1], N),
    topic=np.arange(N) % 20,
    z0=Z[:, 0],
    clean=3 * Z[:, 0] - Z[:, 1] + rng.standard_normal(N) / 3,
    constant=np.ones(N),
    sparse=[None if i % 4 == 0 else float(Z[i, 0]) for i in range(N)],
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("planted") / "s.zarr", X, **LABELS)


def line(result, **only):
    return (result.table.filter(**only) if only else result.table).row(0, named=True)


def nested(values, target, fold, make, penalties, loss, predict):
    """Out-of-fold predictions from scikit-learn, with each penalty chosen on all the training folds."""
    out = [None] * len(target)

    def fit(penalty, train):
        return make_pipeline(StandardScaler(), make(penalty, train.sum())).fit(
            values[train].astype(float), target[train]
        )

    def validated(penalty, test):
        others = [held for held in range(5) if held != test]
        models = [fit(penalty, ~np.isin(fold, [test, held])) for held in others]
        return sum(
            (fold == held).sum()
            * loss(target[fold == held], predict(model, values[fold == held].astype(float)))
            for held, model in zip(others, models, strict=True)
        )

    for test in range(5):
        best = min(penalties, key=lambda penalty: validated(penalty, test))
        for i, value in zip(
            np.flatnonzero(fold == test),
            predict(fit(best, fold != test), values[fold == test].astype(float)),
            strict=True,
        ):
            out[i] = value
    return np.array(out)


@pytest.mark.parametrize("n", [N, 14])  # with 14, there are more features than samples
def test_ridge_equals_scikit_learn(run, n):
    result = probe(run, target="y", where=f"example_id < {n}", **SITE)
    ours, y = result["probe_predictions"], LABELS["y"][:n]
    make = lambda penalty, count: Ridge(penalty * count)  # noqa: E731
    expected = nested(
        X[:n],
        y,
        ours["fold"].to_numpy(),
        make,
        ridge.PENALTIES,
        metrics.mean_squared_error,
        lambda m, x: m.predict(x),
    )
    np.testing.assert_allclose(ours["predicted"], expected, rtol=1e-5)
    assert line(result)["score"] == pytest.approx(metrics.r2_score(y, expected), abs=1e-6)
    final = make_pipeline(StandardScaler(), make(line(result)["penalty"], n)).fit(X[:n].astype(float), y)
    np.testing.assert_allclose(result.fitted("resid_pre", 0)(X), final.predict(X.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("target", ["sign", "three"])
def test_logistic_equals_scikit_learn(run, target):
    result = probe(run, target=target, **SITE)
    y = np.unique(LABELS[target], return_inverse=True)[1]
    make = lambda penalty, count: LogisticRegression(C=1 / (penalty * count), tol=1e-8, max_iter=999)  # noqa: E731
    fold = result["probe_predictions"]["fold"].to_numpy()
    chances = nested(
        X, y, fold, make, classifiers.PENALTIES, metrics.log_loss, lambda m, x: m.predict_proba(x)
    )
    np.testing.assert_allclose(
        np.exp(-result["probe_predictions"]["error"]), chances[np.arange(N), y], atol=1e-3
    )
    even = chances / np.array([np.bincount(y[fold != test]) for test in range(5)])[fold]
    even /= even.sum(1, keepdims=True)
    expected = {
        "accuracy": metrics.accuracy_score(y, chances.argmax(1)),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, even.argmax(1)),
        "auroc": metrics.roc_auc_score(y, even[:, 1] if target == "sign" else even, multi_class="ovr"),
    }
    assert dict(result.table.select("metric", "score").rows()) == pytest.approx(expected, abs=1e-3)


def test_logistic_with_many_classes_equals_scikit_learn(tmp_path):
    y = np.arange(N) % logistic.CLASSES_AT_ONCE * 2 + (np.arange(N) % 32 == 16)  # one is split in two
    values = (np.random.default_rng(1).standard_normal((32, 16))[y] + Z).astype(np.float32)
    result = probe(
        planted(tmp_path / "s.zarr", values, kind=[f"c{each:02}" for each in y]), target="kind", **SITE
    )
    model = LogisticRegression(C=1 / (line(result, metric="accuracy")["penalty"] * N), tol=1e-8, max_iter=999)
    expected = make_pipeline(StandardScaler(), model).fit(values.astype(float), y).predict_proba(values)
    np.testing.assert_allclose(softmax(result.fitted("resid_pre", 0)(values), axis=1), expected, atol=1e-3)


def test_log_odds_are_of_each_class_against_the_rest():
    scores = np.random.default_rng(0).standard_normal((6, 2, 5)) * [[1], [500]]
    rest = [logsumexp(np.delete(scores, each, axis=-1), axis=-1) for each in range(5)]
    np.testing.assert_allclose(log_odds(scores), scores - np.stack(rest, axis=-1))


@pytest.mark.parametrize("name", ["current token", "embedding"])
def test_a_baseline_looked_up_by_token_scores_as_its_whole_matrix(name, store, monkeypatch):
    def score(change):
        def only(*given):
            lookup = dict(baselines.baselines(*given))[name]
            assert isinstance(lookup, features.Lookup)
            return [(name, change(lookup))]

        monkeypatch.setattr(fitting, "baselines", only)
        found = probe(open_store(store).run(), target="position", at="all", recompute=True, **SITE)
        return line(found, baseline_kind=name)["baseline"]

    whole = score(lambda lookup: features.Features.of(lookup.dense()))
    assert score(lambda lookup: lookup) == pytest.approx(whole, abs=1e-6)


def test_means_equals_nearest_centroid_and_reverse_equals_least_squares(run):
    ours, y = probe(run, target="three", kind="means", **SITE)["probe_predictions"], LABELS["three"]
    for test in range(5):
        held = (ours["fold"] == test).to_numpy()
        assert ours.filter(held)["predicted_class"].to_list() == list(
            NearestCentroid().fit(X[~held], y[~held]).predict(X[held])
        )
    result, w = probe(run, target="w", kind="reverse", **SITE), np.c_[LABELS["w"], LABELS["w"] ** 2]
    fold = result["probe_predictions"]["fold"].to_numpy()
    errors = sum(
        ((X[fold == f] - LinearRegression().fit(w[fold != f], X[fold != f]).predict(w[fold == f])) ** 2).sum()
        for f in range(5)
    )
    total = sum(((X[fold == f] - X[fold != f].mean(0)) ** 2).sum() for f in range(5))
    assert line(result)["score"] == pytest.approx(1 - errors / total, abs=1e-5)
    assert line(result, metric="standardised_variance_explained")["score"] == pytest.approx(1 / 16, abs=0.02)
    np.testing.assert_allclose(
        result.fitted("resid_pre", 0)(np.array([0.5])),
        LinearRegression().fit(w, X).predict([[0.5, 0.25]]),
        rtol=1e-5,
    )


def test_a_planted_signal_is_found_and_noise_is_not(run):
    signal, noise = line(probe(run, target="y", **SITE)), line(probe(run, target="noise", **SITE))
    assert signal["ci_low"] < 10 / 11 < signal["ci_high"] < signal["ci_low"] + 0.06
    assert max(signal["control"], noise["score"], noise["ci_low"]) < 0.02
    assert signal["p_value"] == 1 / 200 and noise["p_value"] > 0.05
    assert signal["ceiling"] is None and signal["n"] == N


def test_taylor_recovers_a_planted_square_that_the_linear_probe_misses(run):
    result = probe(run, target="w", kind="taylor", degree=3, **SITE)
    assert line(result, degree=1)["score"] < 0.02 and line(result, degree=2)["score"] > 0.999
    assert line(result, degree=3)["control"] < 0.05
    _, linear, square = line(result, degree=2)["polynomial"]
    assert abs(linear) < 0.01 and square == pytest.approx(1 / np.std(LABELS["w"] ** 2), rel=0.01)


def test_given_scores_only_what_the_columns_leave(run, tmp_path):
    result, y = probe(run, target="clean", given="z0", **SITE), LABELS["clean"]
    folds = PredefinedSplit(result["probe_predictions"]["fold"])
    both, alone = (
        metrics.mean_squared_error(y, cross_val_predict(LinearRegression(), x, y, cv=folds))
        for x in (Z, Z[:, :1])
    )
    assert line(result)["score"] == pytest.approx(1 - both / alone, abs=0.02)
    cause = Z[:, 0]
    only = planted(
        tmp_path / "s", X, y=cause + LABELS["noise"] / 3, up=cause + LABELS["noise"] / 3 > 0, cause=cause
    )
    assert (
        line(probe(only, target="y", **SITE))["score"]
        > 0.8
        > 0.03
        > line(probe(only, target="y", given="cause", **SITE))["score"]
    )
    assert (
        line(probe(only, target="up", **SITE))["score"]
        > 0.8
        > 0.58
        > line(probe(only, target="up", given="cause", **SITE))["score"]
    )


def test_duplicated_rows_with_random_labels_score_chance_unless_the_split_is_random(tmp_path):
    own = np.random.default_rng(1)
    rows, labels = np.repeat(np.arange(120), 6), own.random(120) < 0.5
    twins = planted(tmp_path / "s", own.standard_normal((120, 128)).astype(np.float32), rows, y=labels[rows])
    grouped, random = (probe(twins, target="y", cv=cv, **SITE) for cv in ("grouped", "random"))
    assert line(grouped)["ci_low"] < 0.55 and line(grouped)["score"] < 0.62 and line(grouped)["ceiling"] == 1
    assert line(random)["score"] > 0.95 and line(random)["control"] > 0.95 and line(random)["n"] == 144
    assert random.summary["twin_share"] > 0.95 and "a duplicate in training" in " ".join(random.notes)
    assert "No group is known" in " ".join(grouped.notes)


@pytest.mark.slow
def test_the_precedence_ceiling_is_found_unasked(llama, tmp_path):
    from midstream.extract import extract

    run = extract(llama, out=tmp_path / "s", layers=0, at="op1,op2", predict=False).run()
    result = probe(run, target="evaluated", at="op1,op2", kind="means", **SITE)
    assert round(line(result)["ceiling"], 3) == 0.923 and line(result)["n"] == 2 * 8547


def test_groups_stay_within_a_fold_and_the_task_names_one(store):
    run = open_store(store).run()
    result = probe(run, target="intermediate", layers=0)
    query = (
        "select max(n) from (select count(distinct fold) n from probe_predictions join examples "
        "using (example_id) group by subexpression)"
    )
    assert run.store.sql(query).item() == 1 and result.summary["group"] == "subexpression"
    assert [str(site) for site in result.sites] == ["resid_pre_0", "resid_mid_0", "resid_post_0"]
    assert line(result)["score"] < 0.01 < 0.1 < line(result)["baseline"]


def test_nothing_is_learned_from_the_held_out_slice(run, tmp_path):
    held = LABELS["topic"] < 4
    other = planted(
        tmp_path / "s",
        np.where(held[:, None], -X, X),
        y=np.where(held, 0, LABELS["y"]) + held * LABELS["noise"],
        topic=LABELS["topic"],
    )
    one, two = (probe(each, target="y", test_where="topic < 4", **SITE) for each in (run, other))
    np.testing.assert_allclose(
        one.fitted("resid_pre", 0).weights, two.fitted("resid_pre", 0).weights, rtol=1e-6
    )
    assert line(one)["n"] == held.sum()
    shared = probe(run, target="y", test_where="example_id < 3", group="topic", **SITE)
    assert "Left 57 samples out of training" in " ".join(shared.notes)


@pytest.mark.parametrize("kind", ["linear", "reverse", "means", "logistic"])
def test_a_site_larger_than_memory_is_streamed_to_the_same_scores(kind, store, monkeypatch):
    options = dict(
        target="form" if kind in ("means", "logistic") else "answer",
        kind=kind,
        sites="mlp_out",
        layers=1,
        recompute=True,
    )
    whole = probe(open_store(store).run(), **options).table
    monkeypatch.setattr(features, "MEMORY_BYTES", 5_000 if kind == "logistic" else 30_000)
    monkeypatch.setattr(baselines, "MAX_INPUT_FEATURES", 24)
    monkeypatch.setattr(baselines, "HELD_ENTRIES", 0)
    np.testing.assert_allclose(
        probe(open_store(store).run(), **options).table["score"],
        whole["score"],
        atol=2e-3 if kind == "logistic" else 1e-8,
    )


def test_by_fits_each_slice_alone(run):
    split = probe(run, target="y", by="sign", **SITE)
    alone = probe(run, target="y", where="sign", **SITE)
    assert line(split, sign=True)["score"] == pytest.approx(line(alone)["score"])
    np.testing.assert_allclose(
        split.fitted("resid_pre", 0, by=True).weights, alone.fitted("resid_pre", 0).weights
    )


def test_runs_are_compared_on_common_examples_with_the_same_folds(tmp_path):
    one = planted(tmp_path / "s", X, y=LABELS["y"], run="one")
    two = planted(tmp_path / "s", X[::-1].copy(), np.arange(300) // 2, y=LABELS["y"][:300], run="two")
    result = probe([one, two], target="y", **SITE)
    first, second = result["probe_predictions"].partition_by("run")
    assert first["fold"].equals(second["fold"]) and result.table["n"].to_list() == [300, 300]
    assert line(result, run="one")["score"] > 0.8 > 0.05 > line(result, run="two")["score"]
    with pytest.raises(InputError, match="runs differ in token_id"):
        probe([one, two], target="y", by="token_id", **SITE)
    with pytest.raises(InputError, match="not of the same examples"):
        probe([one, planted(tmp_path / "s", X, y=LABELS["noise"], run="three")], target="y", **SITE)


def test_a_saved_probe_applies_to_other_examples_and_runs(run, tmp_path):
    fitted = probe(run, target="y", where="topic < 10", **SITE)
    applied, held = apply_probe(run, probe=fitted.id, where="topic >= 10"), LABELS["topic"] >= 10
    assert line(applied)["score"] == pytest.approx(
        metrics.r2_score(LABELS["y"][held], fitted.fitted("resid_pre", 0)(X[held]))
    )
    again = apply_probe(run, probe=fitted)
    assert f"of {(~held).sum()} of these {len(X)} samples" in " ".join(again.notes)
    assert applied.finding.passed and again.finding.passed is None and "not tested" in again.finding.headline
    assert "Held-out" in applied.chart().to_json() and "Held-out" not in again.chart().to_json()
    with pytest.raises(InputError, match=f"Give that one: {fitted.id}"):
        apply_probe(run, probe=applied.id)
    unlabelled = apply_probe(
        planted(tmp_path / "s", X[:9]), probe=probe(run, target="three", **SITE), other_model=True
    )
    assert (
        line(unlabelled)["score"] is None
        and unlabelled["probe_predictions"]["predicted_class"].is_in(list("abc")).all()
    )


def test_a_rare_class_or_an_unseen_covariate_is_not_silently_mishandled(tmp_path):
    rare = np.where(np.arange(N) == 7, "z", LABELS["three"])
    run = planted(
        tmp_path / "s", X, rare=rare, three=LABELS["three"], y=LABELS["y"], topic=LABELS["topic"].astype(str)
    )
    with_rare, without = (
        line(probe(run, target=name, kind="reverse", **SITE))["score"] for name in ("rare", "three")
    )
    assert with_rare == pytest.approx(without, abs=0.01)
    with pytest.raises(InputError, match="given= topic cannot be allowed for: 100%"):
        probe(run, target="y", given="topic", group="topic", **SITE)


def test_the_baseline_sees_a_word_far_before_the_mark(llama, tmp_path):
    from midstream.extract import extract

    rows = [
        {"prompt": f"{i:02}{' two' if i % 2 else ' six'}{'1' * 90}", "odd": i % 2 + 0.0}
        for i in range(0, 120, 3)
    ]
    run = extract(llama, out=tmp_path / "s", prompts=rows, at="last", predict=False).run()
    assert line(probe(run, target="odd", **SITE))["baseline"] > 0.9


def test_missing_labels_and_absent_classes_are_reported(run):
    result = probe(run, target="sparse", **SITE)
    assert line(result)["n"] == 300 and "Left out 100 of 400" in " ".join(result.notes)
    absent = probe(run, target="three", test_where="three = 'c'", **SITE)
    assert line(absent)["score"] == 0 and "absent from a fold's training" in " ".join(absent.notes)
    assert absent.table.select(pl.col("score").is_nan().any()).item() is False


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(target="nope"), "Unknown label 'nope'.*noise"),
        (dict(at="op1"), "Unknown mark.*last"),
        (dict(sites="resid"), "resid_mid"),
        (dict(where="y < 0"), "No example"),
        (dict(target="constant"), "constant"),
        (dict(target="three", where="three = 'a'"), "only one class"),
        (dict(group="sign"), "only 2 independent groups"),
        (dict(target="three", kind="linear"), "needs numbers"),
        (dict(kind="logistic"), "400 different values"),
        (dict(given="y"), "explains all"),
        (dict(test_where="true"), "holds out all"),
        (dict(degree=2), "degree="),
    ],
)
def test_bad_input_is_explained(options, words, run):
    with pytest.raises(InputError, match=words):
        probe(run, **dict(target="y") | SITE | options)
