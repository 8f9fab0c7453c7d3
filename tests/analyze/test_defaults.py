"""What the analyses do when they are told nothing."""

import numpy as np
import polars as pl
import pytest

from midstream.analyze import probe, umap
from midstream.analyze.common.near_duplicates import near_duplicate_sets
from midstream.analyze.projections import umap as projecting
from midstream.extract import extract
from midstream.schemas import InputError
from support.planted import planted

RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("abcdefghij"), 4)) for _ in range(2000)]
SENTENCES = [" ".join(RNG.choice(WORDS, 8)) for _ in range(40)]


def sets(texts):
    return near_duplicate_sets(pl.Series(texts), np.zeros(len(texts), int))


def test_near_duplicates_make_sets_and_a_template_makes_none():
    copies = [
        f"{start}{each}{end}" for each in SENTENCES for start, end in (("", ""), ("So ", "."), ("", " !"))
    ]
    template = "Read the following statement with care, and then say whether it is true: {} Answer:"
    for texts in (copies, list(map(template.format, copies))):
        found = sets(texts).reshape(-1, 3)
        assert (found == found[:, :1]).all() and len(set(found[:, 0])) == 40
    assert sets(list(map(template.format, SENTENCES))) is None
    assert sets(list(map(template.format, WORDS[:200]))) is None
    assert sets([template.format(f"{a} is {b}") for a in WORDS[:6] for b in WORDS[6:12]]) is None


def test_noise_that_near_duplicates_share_is_not_found(llama, tmp_path):
    texts = [f"{start} {each}" for each in SENTENCES for start in ("a", "b", "c", "d")]
    noise = np.repeat(RNG.permutation(40) % 2, 4)
    run = extract(
        llama, prompts={"text": texts, "y": noise}, out=tmp_path / "s", at="last", predict=False
    ).run()
    assert probe(run, target="y", group="example_id").table["p_value"].min() < 0.01
    result = probe(run, target="y")
    assert result.table["p_value"].min() > 0.05 and "near-duplicates" in " ".join(result.notes)
    assert probe(run, target="y", test_where="example_id % 8 = 0").table["p_value"].min() > 0.05
    last = "example_id % 4 = 3"
    with pytest.raises(InputError, match="shares a row or a group"):
        probe(run, target="y", test_where=last)
    assert "Those stay" in " ".join(probe(run, target=f"(y = 1) != ({last})", test_where=last).notes)


def test_a_documents_windows_stay_together_under_test_where(llama, tmp_path):
    documents = {"text": [" ".join([word] * 12) for word in WORDS[:60]], "y": RNG.permutation(60) % 2}
    run = extract(llama, prompts=documents, window=10, out=tmp_path / "s", at="mean", predict=False).run()
    options = dict(target="y", at="mean", test_where="window = 1 and document_id < 30")
    assert probe(run, **options, group="example_id").table["p_value"].min() < 0.05
    assert probe(run, **options).table["p_value"].min() > 0.05


def test_umap_does_not_score_a_site_on_the_samples_that_chose_it(tmp_path, monkeypatch):
    monkeypatch.setattr(projecting, "embed", lambda distinct, *_: (distinct[:, :2], "umap"))
    labels = {f"y{n}": RNG.permutation(32) % 2 == 0 for n in range(30)}
    run = planted(tmp_path / "s", RNG.normal(size=(32, 32)), **labels)
    noise = {
        site: RNG.normal(size=(32, 2))
        for site in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
    }
    monkeypatch.setattr(type(run), "values", lambda _, site, index: noise[site.name])
    results = [umap(run, color=name, sites=list(noise)) for name in labels]
    assert np.mean([each.table["silhouette"].max() for each in results]) > 0.02
    assert np.mean([each.summary["best"]["silhouette"] for each in results]) < 0.015
    assert f"silhouette {results[0].summary['best']['silhouette']:z.2f}" in results[0].sentence()


@pytest.mark.parametrize(
    "command",
    [
        "extract --model {llama} --out {store} --generate 2 --temperature 1 --samples",
        "steer {store} --layer 1 --direction a --controls",
        "align {store} --target a --steps",
        "train --out {store}-toys --steps",
        "study regression --out {store}-study --steps",
        "extract --model {llama} --out {store} --task ioi --sample",
        "extract --model {llama} --out {store} --shots",
    ],
)
def test_a_number_that_would_never_end_is_refused_at_once(command, store, llama, cli):
    told = cli(*command.format(store=store, llama=llama).split(), 10**9, status=1).err
    assert "1,000,000,000" in told
