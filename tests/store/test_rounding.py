"""`attn_out` and `mlp_out` of a 16-bit run, where the stream is far larger than what is added to it."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from midstream.analyze import pca, probe
from midstream.extract import extract
from midstream.extract.pipeline import parts
from midstream.schemas import DamageError
from midstream.store import ActivationDataset, export, open_store, verify
from midstream.store.disk import exact
from support import models
from support.files import contents, damage

SITES = [(name, layer) for name in ("attn_out", "mlp_out") for layer in range(3)]


@pytest.fixture(scope="module")
def extracted(tmp_path_factory):
    """The digit 7 has a huge embedding, as a first token has a huge stream."""
    model, tokenizer = models.build(), models.tokenizer()
    for token in ("7", " 7"):
        model.model.embed_tokens.weight.data[tokenizer.encode(token)[-1], :2] = 3000
    folder = tmp_path_factory.mktemp("rounding")
    model.save_pretrained(folder / "model"), tokenizer.save_pretrained(folder / "model")

    def run(out, dtype="bfloat16", **options):
        options = dict(sample=150, at="all,mean", predict=False, part_rows=256) | options
        return extract(folder / "model", out=out, dtype=dtype, **options).run()

    return run


def errors(found, true):
    return np.linalg.norm(found - true, axis=1) / np.linalg.norm(true, axis=1)


@pytest.mark.parametrize(
    "options", [{}, dict(codec="none"), dict(dtype="float16"), dict(sample=10, generate=3)]
)
def test_the_few_vectors_that_rounding_would_ruin_are_kept_exactly(options, extracted, tmp_path, monkeypatch):
    monkeypatch.setattr(exact, "GROUP_VALUES", 320)
    run, true = (
        extracted(tmp_path / "s", **options),
        extracted(tmp_path / "t", sites="attn_out,mlp_out", **options),
    )
    for at in (None, "mean"):
        for site in SITES:
            assert errors(*(each.activations(*site, at=at).values for each in (run, true))).max() < 0.15
    plain = run.activations("resid_mid", 1).values - run.activations("resid_pre", 1).values
    assert errors(plain, true.activations("attn_out", 1).values).max() > 0.15
    kept = run.store.sql(f"select count(*) from '{run.checked(exact.EXACT)}'").item()
    assert 0 < kept < 0.2 * len(SITES) * (run.manifest.layout.n_rows + run.manifest.layout.n_examples)


def test_they_are_checked_and_repaired_like_any_file(extracted, tmp_path):
    run, before = extracted(tmp_path / "s"), contents(tmp_path / "s")
    for name in (exact.EXACT, "parts/0.exact"):
        damage(run.folder.path(name), "flip")
    with pytest.raises(DamageError, match="exact.parquet"):
        verify(tmp_path / "s")
    extracted(tmp_path / "s")
    assert contents(tmp_path / "s") == before


def test_a_run_that_did_not_keep_them_leaves_them_out_and_counts_them(
    extracted, tmp_path, monkeypatch, capsys
):
    true = extracted(tmp_path / "t", sites="attn_out").activations("attn_out", 1)
    monkeypatch.setattr(parts, "coarse_sites", lambda *_: [])
    run = open_store(extracted(tmp_path / "s").store.location).run()
    found = run.activations("attn_out", 1)
    sound = true.index["row_id"].is_in(found.index["row_id"].implode()).to_numpy()
    assert 0.8 < sound.mean() < 1 and errors(found.values, true.values[sound]).max() < 0.15
    counted = f"{(~sound).sum():,} of {len(sound):,} samples are left out"
    assert counted in capsys.readouterr().err
    assert run.activations("resid_mid", 1).index.height == len(sound)
    one = dict(sites="attn_out", layers=1, at="all")
    assert np.array_equal(
        load_file(export(run, out=tmp_path / "x.safetensors", **one))["attn_out_1"], found.values
    )
    assert len(list(ActivationDataset(run, "attn_out", 1))) == sound.sum()
    for result in (pca(run, **one), probe(run, target="position", **one)):
        assert counted in " ".join(result.notes) and result.table["n"][0] <= sound.sum()
