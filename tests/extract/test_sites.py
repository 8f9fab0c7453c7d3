"""`extract --sites`, and what is said of sites that are derived."""

import pytest
import torch

from midstream.analyze import lens, probe
from midstream.extract import extract
from midstream.intervene import steer, swap
from midstream.schemas import InputError
from midstream.store import ActivationDataset, export, info, open_store
from midstream.studies import evidence
from support import models


@pytest.mark.parametrize(
    ("site", "array"),
    [("resid_post", "resid_post_1"), ("resid_pre", "resid_post_0"), ("mlp_out", "mlp_out_1")],
)
def test_wanting_one_site_stores_one(site, array, llama, store):
    both = extract(llama, out=store, run="one", sample=300, sites=site, layers=1, at="all,mean")
    one, whole = both.run("one"), both.run("llama-arithmetic")
    assert {path.parent.name for path in one.folder.path().glob("*/*/c.*")} == {array}
    assert set(both.sql("select site || '_' || layer as name from sites where run = 'one'")["name"]) == {
        array
    }
    assert models.error(one.activations(site, 1).values, whole.activations(site, 1).values) < 1e-5
    assert info(store).filter(run="one")["sites"].item() == site
    for ask in (lambda: one.activations("resid_mid", 1), lambda: ActivationDataset(one, "attn_out", 1)):
        with pytest.raises(InputError, match=f'sites="{site}", and so lacks'):
            ask()


def test_analyses_take_the_sites_that_a_run_has(llama, tmp_path):
    run = extract(llama, out=tmp_path / "s", sample=200, sites="resid_mid").run()
    assert set(probe(run, target="a").table["site"]) == {"resid_mid"}
    # With the other half of each layer missing, nothing may be credited to attention or the MLP.
    summary = lens(run, target="a")["lens_summary"]
    assert "mlp" not in summary.columns or summary["mlp"].null_count() == summary.height
    assert evidence(run, target="intermediate", layers=1, sample=10).params["sites"] == "resid_mid"
    assert swap(run, sample=1, points=2, controls=0).table.height == 1
    assert export(run, out=tmp_path / "x.parquet").exists()
    with pytest.raises(InputError, match="lacks resid_post of layer 0"):
        probe(run, target="a", sites="resid_post")


@pytest.fixture(scope="module")
def huge_stream(tmp_path_factory):
    """A bfloat16 model whose stream dwarfs what its layers add, with a run of the stream and one of attn_out."""
    model = models.build().bfloat16()
    model.model.embed_tokens.weight.data *= 1000
    options = dict(tokenizer=models.tokenizer(), out=tmp_path_factory.mktemp("huge") / "s", predict=False)
    for sites in (None, "attn_out"):
        store = extract(model, run=sites or "stream", sample=60, sites=sites, **options)
    return model, store


def test_a_named_half_is_exact_and_so_is_a_derived_one_that_would_be_far_off(huge_stream, capsys):
    (model, store), seen = huge_stream, []
    exact, derived = store.run("attn_out"), store.run("stream")
    example, ids = next(iter(models.token_ids(exact).items()))
    with (
        torch.no_grad(),
        model.model.layers[0].self_attn.register_forward_hook(lambda _, a, out: seen.append(out[0])),
    ):
        model(torch.tensor([ids]))
    expected, where = seen[0][0].float().numpy(), f"example_id = {example}"
    assert models.error(exact.activations("attn_out", 0, where=where).values, expected) < 0.01
    assert "--sites" not in capsys.readouterr().err
    assert models.error(derived.activations("attn_out", 0, where=where).values, expected) < 0.01
    assert 'extract with sites="attn_out"' in capsys.readouterr().err


def test_each_result_that_rests_on_a_derived_16_bit_site_says_so(huge_stream, pristine):
    (model, store), run = huge_stream, huge_stream[1].run("stream")

    def warns(result):
        return any("difference of bfloat16 streams" in note for note in result.saved[0].record.notes)

    assert warns(probe(run, target="a", sites="mlp_out", layers=0)) and warns(lens(run, target="a"))
    assert warns(steer(run, layer=0, site="attn_out", ablate="mean", sample=2, model=model))
    assert not warns(probe(run, target="a", layers=0)) and not warns(
        probe(store.run("attn_out"), target="a", layers=0)
    )
    assert not open_store(pristine).run().cautions(run.sweep("attn_out", [0]))
