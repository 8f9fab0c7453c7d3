import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from midstream.analyze import apply_probe, probe
from midstream.schemas import InputError
from midstream.store import open_store
from support.planted import SITE, planted


@pytest.mark.parametrize("where", ["true", "a < 3 and b < 6"])
def test_a_probe_for_another_site_equals_scikit_learn(where, store):
    """The second has fewer samples than dimensions."""
    run = open_store(store).run()
    options = dict(where=where, test_where="c > 6", group="example_id", sites="resid_post", layers="1-2")
    result = probe(run, target="resid_post_2", **options)
    (row,) = result.table.to_dicts()  # the target itself is left out
    source, target = (run.activations("resid_post", layer, at="last", where=where) for layer in (1, 2))
    test = (source.index["c"] > 6).to_numpy()
    model = make_pipeline(StandardScaler(), Ridge(row["penalty"] * (~test).sum()))
    predicted = model.fit(source.values[~test].astype(float), target.values[~test]).predict(
        source.values[test]
    )
    assert row["score"] == pytest.approx(
        r2_score(target.values[test], predicted, multioutput="variance_weighted"), abs=1e-4
    )
    np.testing.assert_allclose(result.fitted("resid_post", 1)(source.values[test]), predicted, atol=1e-3)
    np.testing.assert_allclose(
        result["probe_predictions"]["error"], ((predicted - target.values[test]) ** 2).sum(1), rtol=1e-2
    )
    with pytest.raises(InputError, match="predicts a vector"):
        apply_probe(run, probe=result.id)


def test_a_list_of_numbers_is_found_if_planted_and_not_if_noise(tmp_path):
    rng = np.random.default_rng(0)
    values, noise = rng.standard_normal((200, 8), np.float32), rng.standard_normal((200, 3))
    place = [None, [0, 1, None], *(values[:, :3] + noise).tolist()[2:]]
    run = planted(
        tmp_path / "s", values, place=pl.Series(place, strict=False), noise=noise.tolist(), x=noise[:, 0]
    )
    found, nothing = (probe(run, target=name, kind="linear", **SITE) for name in ("place", "noise"))
    row = found.best.row(0, named=True)
    assert row["ci_low"] < 0.5 < row["ci_high"] and row["p_value"] == 0.005 and abs(row["control"]) < 0.1
    assert row["n"] == 198 and "not distinguishable from noise" in nothing.sentence()
    alone, listed = (probe(run, target=name, kind="linear", **SITE).table for name in ("x", "[x, 2 * x]"))
    np.testing.assert_allclose(
        listed["score", "ci_low", "ci_high"], alone["score", "ci_low", "ci_high"], atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(target="resid_post_9"), "no layer 9"),
        (dict(target="z_1"), "lacks z"),
        (dict(target="resid_pre_0"), "same vector"),
        (dict(target="resid_pre_1", layers=0, sites="resid_post"), "only site"),
        (dict(target="mlp_out_1", kind="logistic"), "is a vector"),
        (dict(target="range(a)", kind="linear"), "lists of one length"),
        (dict(target="if(a < 9, '[1]', '[x]')", kind="linear"), "lists of numbers"),
    ],
)
def test_bad_input_is_explained(options, words, store):
    with pytest.raises(InputError, match=words):
        probe(open_store(store).run(), **options)


def test_the_control_chooses_its_own_penalty(tmp_path):
    """The target's own is tiny here, and would take shuffled vectors far below chance."""
    values = np.random.default_rng(0).standard_normal((100, 40), np.float32)
    run = planted(tmp_path / "s", values, place=values[:, :3].tolist())
    row = probe(run, target="place", kind="linear", **SITE).table.row(0, named=True)
    assert row["score"] > 0.99 and abs(row["control"]) < 0.1
