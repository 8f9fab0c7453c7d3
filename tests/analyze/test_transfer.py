import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, roc_auc_score, roc_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from midstream.analyze import probe, transfer
from midstream.analyze.probes.thresholds import best_threshold
from midstream.extract import extract
from midstream.schemas import InputError
from midstream.store import open_store
from support.planted import SITE, planted

COLUMNS = ["site", "layer", "metric", "score", "ci_low", "ci_high", "chance", "n"]


@pytest.fixture(autouse=True)
def no_baselines(request, monkeypatch):
    """They are most of the time, and one test has them."""
    if "inputs" not in request.node.name:
        for module in ("probes.fitting", "transfers.matrix"):
            monkeypatch.setattr(f"midstream.analyze.{module}.baselines", lambda *_: [])


def same(ours, theirs):
    assert ours["site", "layer", "metric", "n"].equals(theirs["site", "layer", "metric", "n"])
    np.testing.assert_allclose(ours[COLUMNS[3:]].to_numpy(), theirs[COLUMNS[3:]].to_numpy(), atol=1e-6)


@pytest.mark.parametrize(("target", "kind"), [("c", "linear"), ("c > 4", "logistic"), ("c % 3", "means")])
def test_each_cell_equals_the_matching_probe(target, kind, store):
    run = open_store(store).run()
    run.add_labels(sql="a % 3 as topic")
    options = dict(target=target, kind=kind, group="example_id", sites="resid_post", layers="0-1")
    result = transfer(run, across="topic", **options)
    assert result.best.height == 9
    for train, test in result.best["train", "test"].rows():
        held_out = None if train == test else f"topic = {test}"
        theirs = probe(run, where=f"topic in ({train}, {test})", test_where=held_out, **options)
        same(result.table.filter(train=train, test=test), theirs.table)
        same(result["transfer_best"].filter(train=train, test=test), theirs["probe_best"])


@pytest.fixture
def topics(tmp_path):
    """`truth` lies along one axis in a and b, of which b is far off; and along that axis reversed in c."""
    rng, topic = np.random.default_rng(0), np.repeat(list("abc"), 80)
    values, truth = rng.standard_normal((240, 8), np.float32), np.arange(240) % 2 == 0
    values[:, 0] += np.where(topic == "c", -4, 4) * (truth - 0.5) + 20 * (topic == "b")
    return planted(
        tmp_path / "s", values, topic=topic, truth=truth, size=values[:, 1] + 9 * (topic == "b")
    ), values


def test_centring_shows_a_shared_direction_behind_an_offset(topics):
    def cells(**options):
        result = transfer(topics[0], target="truth", across="topic", **SITE, **options)
        return result, {
            train + test: score for train, test, score in result.best["train", "test", "score"].rows()
        }

    (_, plain), (result, centred) = cells(), cells(center=True)
    assert (
        plain["ab"] == plain["ba"] == 0.5 and min(centred["ab"], centred["ba"]) > 0.9 and centred["ac"] < 0.1
    )
    assert all(plain[each] == centred[each] > 0.9 for each in ("aa", "bb", "cc"))
    assert "above chance in 2 of the 6 cells across sets, and below it in 4" in result.sentence()
    assert "in 2 of 6 cases; in 4 it is inverted" in result.finding.headline
    assert "each centred" in result.finding.headline


def test_a_centred_number_equals_scikit_learn(topics):
    run, values = topics
    table = transfer(run, target="size", across="topic", center=True, **SITE).table
    row, size = table.filter(train="a", test="b").row(0, named=True), run.examples["size"].to_numpy()
    (xa, xb, _), (ya, yb, _) = (
        [part - part.mean(0) for part in np.split(each, 3)] for each in (values, size)
    )
    model = make_pipeline(StandardScaler(), Ridge(row["penalty"] * 80)).fit(xa, ya)
    assert row["score"] == pytest.approx(r2_score(yb, model.predict(xb)), abs=1e-5)


@pytest.mark.parametrize("as_runs", [False, True])
def test_what_two_sets_share_is_never_both_trained_on_and_tested(as_runs, tmp_path):
    """Both have the same 60 random vectors with the same random labels, which 128 dimensions could memorise."""
    rng = np.random.default_rng(0)
    values, truth = rng.standard_normal((60, 128), np.float32), rng.permutation(60) < 30
    twice = np.vstack([values, values + 0.01])
    if as_runs:
        runs = [
            planted(tmp_path / "s", twice, np.arange(60) + 60 * n, run=f"r{n}", truth=truth) for n in (0, 1)
        ]
        result = transfer(runs, target="truth", kind="means", **SITE)
    else:
        run = planted(
            tmp_path / "s",
            twice,
            truth=np.tile(truth, 2),
            fact=np.arange(120) % 60,
            topic=np.arange(120) // 60,
        )
        options = dict(target="truth", kind="means", across="topic", **SITE)
        assert transfer(run, **options).best["score"][1] > 0.85
        result = transfer(run, group="fact", **options)
    across = result.best.filter(pl.col("train") != pl.col("test"))
    assert across["n", "n_train"].rows() == [(30, 30)] * 2 and (across["ci_low"] < 0.5).all()
    assert any("only tested" in note for note in result.notes)


def test_a_label_that_the_inputs_give_is_said_to_transfer_no_better(store, cli, tmp_path):
    printed = cli(
        "transfer",
        store,
        "--target",
        "c",
        "--across",
        "a > 4",
        "--layers",
        "0-1",
        "--chart",
        tmp_path / "a.svg",
    )
    assert "the inputs alone give 1.00" in " ".join(printed.out.split())
    assert "Trained on" in (tmp_path / "a.svg").read_text()


def test_bad_input_is_explained(store, tmp_path):
    from support import models

    run = open_store(store).run()
    wide = extract(models.save(tmp_path / "wide", hidden_size=64), out=store, sample=30, predict=False).run()
    for words, runs, options in [
        ("across=", run, {}),
        ("in one way", [run, wide], dict(across="form")),
        ("different runs", [run, run], {}),
        ("differ in width", [run, wide], {}),
        ("2 to 32 values", run, dict(across="answer")),
        ("In the set '1'.*one value", run, dict(across="a")),
        ("kind 'taylor'", run, dict(across="form", kind="taylor")),
    ]:
        with pytest.raises(InputError, match=words):
            transfer(runs, target="a", layers=0, **options)


def test_a_score_at_chance_is_explained_by_the_auroc(topics):
    """Into and out of b, every sample falls on one side of the threshold."""
    result = transfer(topics[0], "truth", across="topic", **SITE)
    misread = {
        train + test: way for train, test, way in result.cells["train", "test", "misread"].rows() if way
    }
    assert misread == {"ab": "shifted", "ba": "shifted"} | dict.fromkeys(("ac", "ca", "bc", "cb"), "inverted")
    assert "in 4 it is inverted; in 2 it still ranks the samples" in result.finding.headline
    assert result.overview().rows["on b"].to_list()[::2] == ["0.50 shifted", "0.50 inverted"]
    for held_out, words in (("b", "its threshold has moved"), ("c", "is inverted")):
        options = dict(where=f"topic in ('a', '{held_out}')", test_where=f"topic = '{held_out}'", **SITE)
        found = probe(topics[0], "truth", **options).finding
        assert words in found.headline
        assert "AUROC" in found.sentence


@pytest.mark.parametrize("seed", range(20))
def test_some_threshold_does_as_well_as_the_auroc_guarantees(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(60) % 3 == 0
    scores = rng.standard_t(2, 60) * rng.uniform(0.1, 3, 2)[labels.astype(int)] + rng.uniform(0, 6) * labels
    false, true, _ = roc_curve(labels, scores)
    assert (1 + (true - false).max()) / 2 >= best_threshold(roc_auc_score(labels, scores)) - 1e-9
