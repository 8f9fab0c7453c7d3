"""What an experiment counts as one observation, and which of many cells it names."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from midstream.extract import extract
from midstream.extract.engine.editor import Editor
from midstream.extract.engine.variants import Variant
from midstream.intervene import ablate, patch, steer
from midstream.intervene.common.cases import load_cases
from midstream.schemas import Edit, InputError
from midstream.store.disk.journal import Journal


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    rows = [
        {"prompt": f"{n % 6} + {n // 6} = ", "answer": n % 10, "kin": n % 6, "other": (n + 7) % 24}
        for n in range(24)
    ]
    return extract(
        llama, prompts=rows, answer_column="answer", out=tmp_path_factory.mktemp("sums") / "s"
    ).run()


def test_intervals_take_each_group_as_one(run):
    steered = steer(run, layer=1, direction=np.ones(32), strengths="1", controls=1, group="kin")
    ablated = ablate(run, heads="1.0", mode="zero", controls=0, sample=24, group="kin")
    lines = steered["steer_outputs"].filter(edit="steered")
    for result, changes in (
        (steered, lines["logprob_after"] - lines["logprob_before"]),
        (ablated, ablated["ablate_examples"]["after"] - ablated["ablate_examples"]["before"]),
    ):
        expected = stats.ttest_1samp(changes.to_numpy().reshape(4, 6).mean(0), 0).confidence_interval()
        assert result.table["ci_low", "ci_high"].row(0) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("option", [dict(batch_size=4), dict(dtype="float32")])
def test_an_option_that_is_not_about_text_does_not_make_steer_generate(option, run):
    with pytest.raises(InputError, match="is for generating text"):
        steer(run, layer=1, ablate="zero", **option)


def test_the_seed_halves_the_pairs(run):
    results = [patch(run, pairs="other", sample=24, sites="mlp_out", at="last", seed=seed) for seed in (0, 1)]
    assert results[0].table["effect"].equals(results[1].table["effect"])
    assert results[0].summary["best"]["effect"] != results[1].summary["best"]["effect"]


def test_patch_does_not_lead_with_what_holds_by_construction(run):
    result = patch(run, source=0, target=1)
    ones = result.table.filter((pl.col("effect") - 1).abs() < 1e-4)["site", "layer", "place"].rows()
    assert [(site, layer, place[0]) for site, layer, place in ones] == [
        ("resid_pre", 0, "0"),
        ("resid_mid", 2, "5"),
        ("resid_post", 2, "5"),
    ]
    others = result.table.filter((pl.col("effect") - 1).abs() >= 1e-4)["effect"]
    assert abs(result.summary["best"]["effect"]) == pytest.approx(others.abs().max())


def test_a_sentence_by_the_gradient_names_the_largest_exact_patch(run):
    misled = 0
    for target in range(1, 6):
        result = patch(run, source=0, target=target, sites="attn_out,mlp_out", method="gradient", top=30)
        exact = result.table.filter("exact")
        assert abs(result.summary["best"]["effect"]) == pytest.approx(exact["effect"].abs().max())
        misled += exact["estimate"].abs().arg_max() != exact["effect"].abs().arg_max()
    assert misled


def test_edits_by_different_functions_are_not_taken_for_one_when_resuming(run):
    (case,) = load_cases(run, [0])
    with Editor(run, journal=Journal(run.store.results, "trial")) as editor:
        found = []
        for scale in (1, 2, 3):
            edit = case.place(
                Edit(site="mlp_out", layer=0, at="last", function=lambda values, by=scale: values * by)
            )
            (outcome,) = editor.outcomes([Variant(case.tokens, [edit], read=[5])], None)
            found.append(outcome.values[0])
    assert len(set(found)) == 3
