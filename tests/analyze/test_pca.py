import numpy as np
import pytest
from sklearn.decomposition import PCA

from midstream.analyze import pca
from midstream.analyze.probes import features
from midstream.extract import extract
from midstream.schemas import InputError
from midstream.store import open_store
from support.planted import SITE, planted


@pytest.mark.parametrize(("where", "streamed"), [(None, False), (None, True), ("a = 1 and b < 6", False)])
def test_it_equals_scikit_learn(where, streamed, store, monkeypatch):
    """The last has fewer samples than dimensions."""
    if streamed:
        monkeypatch.setattr(features, "MEMORY_BYTES", 1000)
    run = open_store(store).run()
    result = pca(run, color="form", where=where, sites="resid_post", layers=1, components=4)
    values = run.activations("resid_post", 1, at="last", where=where).values.astype(float)
    theirs = PCA(4, svd_solver="full").fit(values)
    assert (len(values) < 32) == bool(where)
    np.testing.assert_allclose(result.table["explained"], theirs.explained_variance_ratio_, rtol=1e-6)
    np.testing.assert_allclose(result.table["variance"], theirs.explained_variance_, rtol=1e-6)
    np.testing.assert_allclose(result.fitted("resid_post", 1).axes, theirs.components_, atol=1e-6)
    np.testing.assert_allclose(
        result["pca_points"].select("^pc.$").to_numpy(), theirs.transform(values), atol=1e-5
    )
    assert f"{theirs.explained_variance_ratio_[:2].sum():.0%}" in result.sentence()


def test_one_set_is_shown_on_the_axes_of_another(store, llama, cli, tmp_path):
    other = extract(llama, out=store, run="other", sample=50, seed=3, predict=False).run()
    first = open_store(store).run("llama-arithmetic")
    result = pca(other, fit_run=first.name, fit_where="a > 4", where="a < 5", sites="resid_mid", layers=2)
    theirs = PCA(10, svd_solver="full").fit(
        first.activations("resid_mid", 2, at="last", where="a > 4").values
    )
    shown = other.activations("resid_mid", 2, at="last", where="a < 5").values
    np.testing.assert_allclose(result["pca_points"]["pc2"], theirs.transform(shown)[:, 1], atol=1e-3)
    shares = theirs.transform(shown).var(0) / shown.var(0).sum()
    np.testing.assert_allclose(result.table["explained"], shares, rtol=1e-2)
    np.testing.assert_allclose(result.table["fitted_explained"], theirs.explained_variance_ratio_, rtol=1e-3)
    cli("pca", store, "--run", "other", "--color", "answer", "--chart", tmp_path / "a.svg")
    assert "of the variance" in (tmp_path / "a.svg").read_text()


def test_one_vector_has_no_variance_to_share(store):
    result = pca(open_store(store).run(), **SITE)
    assert result.table["explained"].null_count() == 10 and "all one vector" in str(result.chart().to_dict())
    with pytest.raises(InputError, match="3 samples"):
        pca(open_store(store).run(), where="example_id = (select min(example_id) from examples)")


@pytest.mark.parametrize("size", [1, 50])
def test_a_huge_first_token_is_named(size, tmp_path):
    values = np.random.default_rng(0).standard_normal((30, 8), np.float32)
    values[0] *= size
    prompts = [" t".join(["0", *map(str, range(n, n + 9))]) for n in range(1, 20)]
    run = planted(tmp_path / "s", values, rows=prompts)
    assert any("position > 0" in note for note in pca(run, at="all", **SITE).notes) == (size > 1)
