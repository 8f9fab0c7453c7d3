"""Patching and ablating heads and neurons, against plain hooks."""

import numpy as np
import polars as pl
import pytest

from midstream.extract import extract, load_model
from midstream.intervene import ablate, patch
from midstream.intervene.patching.shares import Shares
from midstream.schemas import InputError
from support import models

MODEL = models.build()
TWO, SIX = (models.tokenizer().encode(word)[0] for word in (" two", " six"))
PROMPTS = ["1 + 2 is", "1 + 7 is", "3 + 4 is", "5 + 9 is"]
CLEAN, CORRUPTED = (models.tokenizer().encode(each) for each in PROMPTS[:2])
ONE = dict(source=0, target=1, against="wrong")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It stores no heads, and all of its prompts have the same answer."""
    rows = [
        {"prompt": text, "answer": "two", "wrong": "six", "partner": place ^ 1}
        for place, text in enumerate(PROMPTS)
    ]
    options = dict(
        prompts=rows, answer_column="answer", mark="b=/\\+ (.)/", sites="resid_post", predict=False
    )
    out = tmp_path_factory.mktemp("heads") / "s"
    return extract(MODEL, tokenizer=models.tokenizer(), out=out, **options).run()


@pytest.fixture(scope="module")
def model():
    return load_model(MODEL, tokenizer=models.tokenizer())


def lead(ids, changes=None):
    logits = models.logits_with(MODEL, ids, changes or {})
    return float(logits[TWO] - logits[SIX])


def setting(values, positions, dimensions):
    def change(own):
        own[positions, dimensions] = np.broadcast_to(values, own.shape)[positions, dimensions]

    return change


def dimensions_of(head):
    return slice(8 * head, 8 * head + 8)


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_a_patch_of_a_head_or_a_neuron_equals_a_plain_hook(direction, run, model):
    giver, taker = (CLEAN, CORRUPTED) if direction == "restore" else (CORRUPTED, CLEAN)
    given = models.plain_inside(MODEL, giver)
    options = dict(heads="0.0-3,2.1", neurons="1.7", direction=direction, model=model)
    lines = patch(run, **ONE, **options)["patch_pairs"].to_dicts()
    assert len(lines) == 6 * len(CLEAN)
    for line in lines:
        site = line["site"], line["layer"]
        unit = line["neuron"] if line["head"] is None else dimensions_of(line["head"])
        patched = lead(taker, {site: setting(given[site], line["position"], unit)})
        assert line["effect"] == pytest.approx(
            (patched - lead(taker)) / (lead(giver) - lead(taker)), abs=1e-3
        )


def test_a_path_into_a_value_equals_plain_hooks(run, model):
    """Head 0.1 reaches 2.3's value through the stream and the MLPs alone. 2.2 shares that value, and gets nothing."""
    given, own, everywhere = *(models.plain_inside(MODEL, each) for each in (CLEAN, CORRUPTED)), slice(None)
    sent = {
        ("z", 0): setting(given["z", 0], everywhere, dimensions_of(1)),
        ("z", 1): setting(own["z", 1], everywhere, everywhere),
    }
    seen = []
    with MODEL.model.layers[2].self_attn.v_proj.register_forward_hook(lambda _, a, out: seen.append(out[0])):
        lead(CORRUPTED, sent)
    z = np.tile(own["pattern", 2][:, 3] @ seen[0][:, 8:].numpy(), 4)
    expected = lead(CORRUPTED, {("z", 2): setting(z, everywhere, dimensions_of(3))}) - lead(CORRUPTED)
    result = patch(run, **ONE, heads="0.1", into="2.3:v", at="all", model=model)
    assert abs(expected) > 0.01 and result["patch_pairs"]["change"].item() == pytest.approx(
        expected, abs=1e-4
    )


def test_the_gradient_estimate_is_the_slope_of_a_small_patch(run, model):
    options = ONE | dict(sites="z", at="all", model=model)
    result, exact = patch(run, method="gradient", top=3, **options), patch(run, **options).table["effect"]
    given, own = (models.plain_inside(MODEL, each) for each in (CLEAN, CORRUPTED))
    for line in result.table.to_dicts():
        site, unit = ("z", line["layer"]), dimensions_of(line["head"])
        up, down = (
            lead(CORRUPTED, {site: setting(own[site] + step * (given[site] - own[site]), slice(None), unit)})
            for step in (0.01, -0.01)
        )
        slope = (up - down) / 0.02 / (lead(CLEAN) - lead(CORRUPTED))
        assert line["estimate"] == pytest.approx(slope, abs=2e-3)
    checked = result.table["exact"]
    np.testing.assert_allclose(result.table["effect"].filter(checked), exact.filter(checked), atol=1e-4)
    errors = (result.table["estimate"] - exact).filter(checked).abs()
    assert result.summary["agreement"]["largest_error"] == pytest.approx(errors.max(), abs=1e-4)
    assert checked.sum() in (3, 4) and "estimates from the gradient" in result.sentence()


def test_noise_is_undone_where_it_was_added_and_nowhere_before(run, model):
    result = patch(run, source=0, noise="b", sites="resid_pre", layers=0, model=model)
    (noisy,) = run.marks.filter(example_id=0, mark="b")["position"]
    np.testing.assert_allclose(result.table["effect"], np.eye(len(CLEAN))[noisy], atol=1e-3)


def test_the_best_of_many_idle_cells_is_rarely_called_an_effect():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(60):
        shares = Shares(rng.standard_normal((20, 144, 1)), np.full(20, 3.0), np.arange(20))
        best = shares.score(shares.ranked(held_out := shares.held_out(0))[0], held_out)
        alarms += not best["ci_low"] <= 0 <= best["ci_high"]
    assert alarms <= 7 and (best["chosen_on"], best["n"]) == (10, 10)


@pytest.mark.parametrize("mode", ["zero", "mean", "resample"])
def test_ablation_equals_a_plain_hook(mode, run, model):
    ids = list(models.token_ids(run).values())
    inside = [models.plain_inside(MODEL, each) for each in ids]
    donor = {"donor": "partner"} if mode == "resample" else {}
    result = ablate(run, heads="0.1,1.3", mode=mode, at="last", against="wrong", model=model, **donor)

    def change(example, layer, head):
        last = np.array([each["z", layer][-1] for each in inside])
        values = {"zero": 0, "mean": last.mean(0), "resample": last[example ^ 1]}[mode]
        return setting(values, -1, dimensions_of(head))

    def effects(heads):
        return np.array(
            [
                lead(each, {("z", layer): change(example, layer, head) for layer, head in heads}) - lead(each)
                for example, each in enumerate(ids)
            ]
        )

    examples, null = result["ablate_examples"], result["ablate_null"]
    np.testing.assert_allclose(examples["after"] - examples["before"], effects([(0, 1), (1, 3)]), atol=1e-4)
    drawn = null.filter(pl.col("units").str.contains(r"^0\.\d,2\.\d$")).row(0, named=True)
    heads = [tuple(map(int, each.split("."))) for each in drawn["units"].split(",")]
    assert drawn["effect"] == pytest.approx(effects(heads).mean(), abs=1e-4)
    as_large = (null["effect"].abs() > abs(result.table["effect"][0]) - 1e-5).sum()
    assert result.table["p_value"][0] == (1 + as_large) / 40


def test_a_neuron_is_ablated_at_every_position(run, model):
    result = ablate(run, neurons="0.5", mode="zero", against="wrong", controls=3, model=model)
    expected = lead(CLEAN, {("neurons", 0): setting(0, slice(None), 5)})
    assert result["ablate_examples"]["after"][0] == pytest.approx(expected, abs=1e-4)
    assert "too few to test" in result.sentence()


def test_a_set_with_few_rivals_is_not_called_ordinary(run, model):
    result = ablate(run, heads="1.0", layers=1, mode="zero", against="wrong", model=model)
    assert "too few other sets to test" in result.sentence()


def test_paths_start_at_every_earlier_head_whichever_layers_are_stored(model, tmp_path):
    rows = [{"prompt": text, "answer": "two", "wrong": "six"} for text in PROMPTS]
    thin = extract(model, prompts=rows, answer_column="answer", layers=2, out=tmp_path / "s").run()
    assert (
        patch(thin, **ONE, into="2.0:v", at="last", model=model).table["layer"].to_list() == [0] * 4 + [1] * 4
    )


def test_the_best_cell_can_work_against_the_answer():
    shares = Shares(np.tile([[0.01], [-0.5]], (8, 1, 1)), np.ones(8), np.arange(8))
    assert shares.ranked(shares.held_out(0))[0] == (1, 0)


def test_commands_draw_their_charts(llama, cli, tmp_path):
    (tmp_path / "abc.csv").write_text("prompt,io,s\n1 + 2 is,two,six\n1 + 7 is,two,six\n")
    cli(
        "extract",
        "--model",
        llama,
        "--prompts",
        tmp_path / "abc.csv",
        "--answer-column",
        "io",
        "--out",
        tmp_path / "s",
    )
    assert "--against" in cli("patch", tmp_path / "s", "--source", 0, "--target", 1, status=1).err
    for words, drawn in (
        ("patch --source 0 --target 1 --sites resid_post,z,neurons --layers 1", "the 24 largest of 48"),
        ("ablate --heads 1.0 --mode zero --controls 2", "Zeroing head 1.0"),
    ):
        name, *flags = words.split()
        cli(name, tmp_path / "s", *flags, "--against", "s", "--chart", tmp_path / "chart.svg")
        assert drawn in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (patch, ONE | dict(heads="1.4"), "no head 1.4"),
        (patch, ONE | dict(into="3.0:v"), "no head 3.0"),
        (patch, ONE | dict(into="2.0"), "such as 8.6:v"),
        (patch, ONE | dict(into="1.0:q", heads="0.1,2.1"), "no path leads there"),
        (patch, ONE | dict(noise="b"), "no target="),
        (ablate, dict(neurons="0.48"), "no neuron 0.48"),
        (ablate, dict(), "heads=, mlps= or both"),
        (ablate, dict(heads="0.0", donor="partner"), 'mode="resample"'),
    ],
)
def test_bad_input_is_explained_before_the_model_loads(function, options, words, run):
    """This run's model was in memory, so loading it would fail otherwise."""
    with pytest.raises(InputError, match=words):
        function(run, **options)
