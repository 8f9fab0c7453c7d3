"""What steering, patching and the swap are held against. tests/test_calibration.py has the rates."""

import itertools

import numpy as np
import polars as pl
import pytest
from simulations.worlds import World

from midstream.analyze import probe
from midstream.analyze.common.statistics import ratio_intervals
from midstream.extract import extract
from midstream.intervene import patch, steer, swap
from midstream.intervene.common.sample_edits import random_directions
from midstream.intervene.swaps.ranking import rank_test
from midstream.schemas import InputError
from midstream.schemas.sites import Site
from support.planted import planted


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, 0, 200, n_layers=2, width=32)


def test_the_direction_of_a_logit_beats_every_random_one(world):
    run = world.run({"prompt": world.random_prompts(60, 2)}, choices="3,7")
    options = dict(layer=1, strengths="1", watch="7", sample=10, model=world.loaded)
    result = steer(run, direction=world.model.lm_head.weight[7].numpy(), **options)
    real, random = result.table.to_dicts()
    null = result["steer_null"]["effect"]
    assert real["p_value"] == 1 / 40 and len(null) == 39 and real["effect"] > null.abs().max()
    assert random["ci_low"] < 0 < random["ci_high"] and "more than a random direction" in result.sentence()
    assert "much like it" not in " ".join(result.notes)
    few = steer(run, direction=world.model.lm_head.weight[7].numpy(), controls=5, **options)
    assert "too few directions" in few.sentence()


def test_random_directions_are_shaped_like_the_stream(tmp_path):
    scales = np.float32([10, 3, *[0.1] * 14])
    run = planted(
        tmp_path / "s", np.random.default_rng(0).standard_normal((300, 16), np.float32) * scales + 50
    )
    found = random_directions(run.values, Site("resid_pre", 0), run.samples(at="last"), 2000, 0)
    plain = np.random.default_rng(1).standard_normal((2000, 16)) * scales
    plain /= np.linalg.norm(plain, axis=1, keepdims=True)
    np.testing.assert_allclose((found**2).mean(0), (plain**2).mean(0), atol=0.04)


def test_a_probe_from_another_run_is_scaled_by_its_own_class_gap(world):
    """In the steered run the label is noise, so its own class means hardly differ."""
    words = np.arange(200)[:, None]
    values = world.embeddings.numpy()
    source = world.run({"prompt": world.prompts(words), "up": values[:, 0] > 0}, run="source")
    noise = pl.DataFrame({"prompt": world.prompts(words), "up": world.rng.random(200) > 0.5})
    other = extract(world.loaded, prompts=noise, out=world.folder / "store", run="other").run()
    fitted = probe(source, target="up", kind="means", sites="resid_pre", layers=0)
    result = steer(
        other, probe=fitted, site="resid_pre", layer=0, strengths="1", sample=2, model=world.loaded
    )
    gap = values[values[:, 0] > 0].mean(0) - values[values[:, 0] <= 0].mean(0)
    assert result.table["norm"][0] == pytest.approx(np.linalg.norm(gap), rel=1e-4)
    assert "class means in 'source'" in " ".join(result.notes)


def test_patching_is_a_ratio_of_means_and_counts_wrong_signs(world):
    prompts = world.random_prompts(40, 2)
    ids = world.tokenizer(prompts, return_tensors="pt")["input_ids"]

    def leaning(ids):
        logits = world.model(ids).logits[:, -1]
        return (logits[:, 7] - logits[:, 3]).numpy()

    mixed = ids[:20].clone()
    mixed[:, 0] = ids[20:, 0]
    gaps, changes = leaning(ids[20:]) - leaning(ids[:20]), leaning(mixed) - leaning(ids[:20])
    run = world.run(
        {"prompt": prompts, "digit": ["3"] * 20 + ["7"] * 20, "partner": [*range(20, 40), *[None] * 20]}
    )
    result = patch(run, pairs="partner", answer="digit", sites="resid_pre", layers=0, model=world.loaded)
    first = result.table.row(0, named=True)
    assert first["effect"] == pytest.approx(changes.mean() / gaps.mean(), rel=1e-3)
    assert first["wrong_sign"] == (gaps < 0).sum() > 0
    assert f"In {first['wrong_sign']} of 20 pairs the gap has the wrong sign" in " ".join(result.notes)


def test_a_patchs_bounds_are_where_a_t_test_just_rejects():
    from scipy.stats import ttest_1samp

    rng = np.random.default_rng(0)
    gaps = 1 + rng.standard_normal(20)
    changes = gaps / 2 + rng.standard_normal(20) / 4
    for bound in ratio_intervals(changes[:, None], gaps, np.arange(20))[1:, 0]:
        assert ttest_1samp(changes - bound * gaps, 0).pvalue == pytest.approx(0.05)
    assert np.isnan(ratio_intervals(changes[:, None], gaps - gaps.mean() + 0.01, np.arange(20))[1:]).all()


def test_the_swaps_p_value_equals_counting_every_arrangement():
    searches = [[3, 9, None, None], [7, 2, 7, None], [None, 4, None, None]]
    lines = [
        (example, "decoy" if place else "influence", k)
        for example, ks in enumerate(searches)
        for place, k in enumerate(ks)
    ]

    def wins(firsts):
        return sum((own or 99) < (k or 99) for own, ks in zip(firsts, searches, strict=True) for k in ks)

    expected = np.mean(
        [wins(each) >= wins([ks[0] for ks in searches]) for each in itertools.product(*searches)]
    )
    found = rank_test(pl.DataFrame(lines, ["example_id", "search", "least_k"], orient="row"), "decoy")
    assert found == pytest.approx({"p_value": expected, "least_p": 1 / 64})


def test_one_prompt_with_three_controls_gets_no_verdict(world):
    prompts = world.random_prompts(30, 2)
    ids = world.tokenizer(prompts, return_tensors="pt")["input_ids"]
    said, exchanged = (world.model(each).logits[:, -1, :10].argmax(1).numpy() for each in (ids, ids.flip(1)))
    options = dict(choices=",".join("0123456789"), mark=[r"one=/^\S+/", r"two=/\S+$/"], predict=True)
    run = world.run({"prompt": prompts, "goal": exchanged.astype(str)}, **options)
    result = swap(
        run, example=int(np.argmax(said != exchanged)), at="one,two", target="goal", model=world.loaded
    )
    assert result.table["least_k"][0] and "p cannot fall below 0.25" in result.sentence()


def test_examples_with_no_answer_are_ranked_among_all_the_directions(world):
    columns = {"prompt": world.random_prompts(60, 2), "odd": [False, True] * 30, "answer": ["3", None] * 30}
    run = world.run(columns, answer_column="answer", choices="3,7")
    options = dict(layer=0, direction=3 * world.rng.standard_normal(32), strengths="1", controls=9, sample=60)
    null = steer(run, by="odd", model=world.loaded, **options)["steer_null"]
    assert null.height == 18 and null["changed"].null_count() == 0
    with pytest.raises(InputError, match="seed"):
        steer(run, example=0, seed=-1, **options)


def test_a_pair_and_its_reverse_are_one_pair(world):
    run = world.run({"prompt": world.random_prompts(2, 2), "digit": [3, 7], "partner": [1, 0]})
    result = patch(run, pairs="partner", answer="digit", layers=0, model=world.loaded)
    assert result.sentence().startswith("In these 2 pairs, of too few groups")
    assert result.table["ci_low"].is_null().all() and "from zero" not in " ".join(result.notes)
