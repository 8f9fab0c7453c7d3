"""Metrics, corrupted prompts and kept sets, against plain hooks."""

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax
from scipy.stats import entropy

from midstream.extract import extract, load_model
from midstream.extract.engine.editor import Editor
from midstream.intervene import ablate, choose_metric, choose_pairs, erase, gaps, patch, steer
from midstream.schemas import InputError
from support import models

MODEL, TOKENIZER = models.build(), models.tokenizer()
RIGHT, WRONG = ["two", "six"], ["ten", "the"]
GOOD, BAD = ([TOKENIZER.encode(f" {word}")[0] for word in words] for words in (RIGHT, WRONG))
PROMPTS = [f"{a} + {b} is" for a in (1, 3, 5) for b in (2, 4)]
CLEAN = [TOKENIZER.encode(text) for text in PROMPTS]
CORRUPTED = [TOKENIZER.encode(text.replace("+", "*")) for text in PROMPTS]
EVERY = slice(None)

PLAIN = {
    "logit-diff": lambda logits, _: logsumexp(logits[GOOD]) - logsumexp(logits[BAD]),
    "prob-diff": lambda logits, _: softmax(logits)[GOOD].sum() - softmax(logits)[BAD].sum(),
    "logprob": lambda logits, _: np.log(softmax(logits)[GOOD].sum()),
    "kl": lambda logits, unedited: entropy(softmax(unedited), softmax(logits)),
    "function": lambda logits, _: logits[GOOD[0]] ** 2,
}


def asking(name):
    if name == "function":
        return dict(metric=lambda logits, example: logits[TOKENIZER.encode(f" {example['right']}")[0]] ** 2)
    return dict(metric=name) | (dict(against="wrong") if "diff" in name else {})


@pytest.fixture(scope="module")
def model():
    return load_model(MODEL, tokenizer=TOKENIZER)


def extracted(model, out, prompts, **labels):
    rows = [{"prompt": text, "right": RIGHT, "wrong": WRONG} for text in prompts]
    rows = [row | {name: each[place] for name, each in labels.items()} for place, row in enumerate(rows)]
    return extract(model, prompts=rows, answer_column="right", join="space", out=out, predict=False).run()


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    corrupt = [text.replace("+", "*") for text in PROMPTS]
    return extracted(model, tmp_path_factory.mktemp("metrics") / "s", PROMPTS, corrupt=corrupt)


def logits(ids, changes=None):
    return models.logits_with(MODEL, ids, changes or {}).astype(float)


def taking(ids, parts):
    """Changes that put in the values of these tokens. `parts` has the dimensions for each site."""
    given = models.plain_inside(MODEL, ids)

    def change(site):
        return lambda own: own.__setitem__((EVERY, parts[site]), given[site][:, parts[site]])

    return {site: change(site) for site in parts}


@pytest.mark.parametrize("name", PLAIN)
def test_patch_gives_the_share_of_the_gap_in_each_metric(name, run, model):
    changes, gaps = [], []
    for clean, corrupted in zip(CLEAN, CORRUPTED, strict=True):
        start, patched = logits(corrupted), logits(corrupted, taking(clean, {("z", 1): slice(8, 16)}))
        changes.append(PLAIN[name](patched, start) - PLAIN[name](start, start))
        gaps.append(PLAIN[name](logits(clean), start) - PLAIN[name](start, start))
    result = patch(run, corrupted="corrupt", heads="1.1", at="all", model=model, **asking(name))
    np.testing.assert_allclose(result["patch_pairs"]["change"], changes, rtol=2e-3, atol=1e-6)
    assert result.table["effect"].item() == pytest.approx(np.mean(changes) / np.mean(gaps), rel=2e-3)


@pytest.mark.parametrize("name", PLAIN)
def test_ablating_mlps_gives_the_change_in_each_metric(name, run, model):
    mlps = {("neurons", 1): EVERY, ("neurons", 2): EVERY}
    expected = [
        PLAIN[name](logits(clean, taking(corrupted, mlps)), logits(clean))
        for clean, corrupted in zip(CLEAN, CORRUPTED, strict=True)
    ]
    result = ablate(run, corrupted="corrupt", mlps="1-2", controls=0, model=model, **asking(name))
    np.testing.assert_allclose(result["ablate_examples"]["after"], expected, rtol=1e-3, atol=1e-6)


def edited_at_last(ids, change):
    def changed(values):
        return torch.cat([values[:-1], change(values[-1:])])

    with torch.no_grad():
        return models.hooked_logits(MODEL, ids, "resid_post", 1, changed)[-1].double().numpy()


@pytest.mark.parametrize("name", PLAIN)
def test_steer_gives_the_change_in_each_metric(name, run, model):
    expected = [
        PLAIN[name](edited_at_last(ids, lambda last: last + torch.arange(32) / 16), logits(ids))
        - PLAIN[name](logits(ids), logits(ids))
        for ids in CLEAN
    ]
    options = dict(layer=1, direction=np.arange(32) / 16, strengths="1", controls=1, model=model)
    assert steer(run, **options, **asking(name)).table["effect"][0] == pytest.approx(
        np.mean(expected), rel=1e-3
    )


def test_steer_sets_one_text_against_another(run, model):
    moves = [edited_at_last(ids, lambda last: last + 1) - logits(ids) for ids in CLEAN]
    options = dict(layer=1, direction=np.ones(32), strengths="1", controls=1, model=model)
    result = steer(run, watch="two", against="ten", **options)
    assert result.table["effect"][0] == pytest.approx(
        np.mean(moves, 0)[GOOD[0]] - np.mean(moves, 0)[BAD[0]], rel=1e-3
    )


@pytest.mark.parametrize(("name", "sign"), [("prob-diff", -1), ("kl", 1)])
def test_erases_harm_is_a_fall_in_the_answers_lead_and_a_rise_in_kl(name, sign, model, tmp_path):
    prompts = [f"{a} + {b} is" for a in range(6) for b in range(4)]
    run = extracted(model, tmp_path / "s", prompts, low=[text < "3" for text in prompts])
    result = erase(run, target="low", group="prompt", layers=1, controls=1, model=model, **asking(name))
    eraser, harms = result.eraser("resid_post", 1), []
    for text in run.samples(at="last", where="md5(prompt || '0') >= '8'")["prompt"]:
        before = logits(ids := TOKENIZER.encode(text))
        after = edited_at_last(ids, lambda last: torch.from_numpy(eraser(last.numpy())).float())
        harms.append(sign * (PLAIN[name](after, before) - PLAIN[name](before, before)))
    assert result.table["harm"][0] == pytest.approx(np.mean(harms), rel=2e-3)


def test_a_kept_set_is_all_that_stays_and_faithfulness_lies_between_none_and_all(run, model):
    everything = {(name, layer): EVERY for name in ("z", "neurons") for layer in range(3)}
    others = {site: some for site, some in everything.items() if site != ("neurons", 0)} | {
        ("z", 2): slice(8, 32)
    }
    whole, kept, none = (
        PLAIN["logit-diff"](logits(CLEAN[0], taking(CORRUPTED[0], parts)), None)
        for parts in ({}, others, everything)
    )
    options = dict(heads="2.0", mlps=0, keep=True, corrupted="corrupt", against="wrong", controls=3)
    result = ablate(run, where="example_id = 0", model=model, **options)
    assert result.table.filter(set="chosen")["after"].item() == pytest.approx(kept, abs=1e-4)
    assert result.table.filter(set="none")["after"].item() == pytest.approx(none, abs=1e-4)
    assert result.table["faithfulness"][0] == pytest.approx((kept - none) / (whole - none), rel=1e-2)
    assert result.finding.estimate == result.table["faithfulness"][0]
    assert "the other 11 heads and 2 MLPs" in result.sentence()


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_path_into_an_mlp_equals_plain_hooks(method, run, model):
    """Head 0.1 reaches MLP 1 through the stream and MLP 0, with the heads of layer 1 held."""
    clean, corrupted, seen = CLEAN[0], CORRUPTED[0], []
    given, own = (models.plain_inside(MODEL, each) for each in (clean, corrupted))

    def change(step):
        def send(z):
            z[:, 8:16] += step * (given["z", 0] - own["z", 0])[:, 8:16]

        with MODEL.model.layers[1].mlp.down_proj.register_forward_pre_hook(
            lambda _, args: seen.append(args[0])
        ):
            logits(corrupted, {("z", 0): send} | taking(corrupted, {("z", 1): EVERY}))
        after = logits(corrupted, {("neurons", 1): lambda neurons: np.copyto(neurons, seen[-1][0].numpy())})
        return PLAIN["logit-diff"](after, None) - PLAIN["logit-diff"](logits(corrupted), None)

    expected = change(1) if method == "exact" else (change(0.02) - change(-0.02)) / 0.04
    options = dict(corrupted="corrupt", where="example_id = 0", against="wrong", method=method, top=0)
    result = patch(run, heads="0.1", into="mlp1", at="all", model=model, **options)
    assert abs(expected) > 1e-3
    assert result["patch_pairs"]["change"].item() == pytest.approx(expected, rel=2e-2)


def test_a_pair_is_the_same_however_it_is_given(run, model, tmp_path):
    corrupt = run.examples["corrupt"].to_list()
    turned = extracted(model, tmp_path / "turned", corrupt, clean=PROMPTS)
    both = extracted(model, tmp_path / "both", PROMPTS + corrupt, partner=[*range(6, 12), *[None] * 6])
    options = dict(against="wrong", sites="mlp_out", model=model)
    expected = patch(run, corrupted="corrupt", **options).table["effect"]
    for result in (
        patch(turned, pairs="clean", **options),
        patch(both, corrupted="partner", **options),
        patch(run, corrupted="replace(prompt, '+', '*')", **options | {"against": "['ten', 'the']"}),
    ):
        np.testing.assert_allclose(result.table["effect"], expected, atol=1e-3)


def test_a_gap_is_in_the_bases_answer_though_the_source_has_its_own(model, tmp_path):
    rows = [
        {"prompt": PROMPTS[0], "right": "two", "other": 1},
        {"prompt": PROMPTS[1], "right": "six", "other": 0},
    ]
    run = extract(model, prompts=rows, answer_column="right", out=tmp_path / "s").run()
    with Editor(run, model=model) as editor:
        found = gaps(editor, choose_pairs(run, "other"), choose_metric(run)).change[:, 0]
    first, second = (np.log(softmax(logits(ids))) for ids in CLEAN[:2])
    np.testing.assert_allclose(found, [(second - first)[GOOD[0]], (first - second)[GOOD[1]]], atol=1e-4)


@pytest.mark.parametrize(
    ("corrupted", "expected"),
    [
        ("'1 * 2 is'", "the capital of Paris is the sixth: 1 * 2 is"),
        ("replace(prompt, '+', '*')", "the capital of Paris is the sixth: 1 * 2 is"),
        ("replace(prompt, 'Paris', 'ten')", "the capital of ten is the sixth: 1 + 2 is"),
    ],
)
def test_a_corrupted_prompt_has_the_runs_prefix_once(corrupted, expected, model, tmp_path):
    options = dict(prompts=PROMPTS[:1], prefix="the capital of Paris is the sixth: ", predict=False)
    run = extract(model, out=tmp_path / "s", **options).run()
    result = patch(run, corrupted=corrupted, metric="kl", at="last", layers=0, model=model)
    assert result.summary["prompts"][1] == expected
    assert repr(expected) in " ".join(result.notes)


def test_a_mark_in_what_differs_between_prompts_of_two_lengths_is_lost(model, tmp_path):
    run = extract(
        model, prompts=PROMPTS[:1], mark=["a=/^./", "b=/2/"], predict=False, out=tmp_path / "s"
    ).run()
    options = dict(corrupted="'1 + 3 * 4 is'", metric="kl", sites="mlp_out", layers=0, model=model)
    assert patch(run, **options).table["place"].to_list() == ["a", "last"]


def test_a_divergence_is_not_said_to_pass_a_test(run, model):
    result = patch(run, corrupted="corrupt", metric="kl", heads="1.1", at="all", group="prompt", model=model)
    assert result.finding.ci_low > 0
    assert result.finding.passed is None


def test_patch_takes_the_runs_wrong_answer_where_the_two_prompts_share_theirs(run, model, tmp_path):
    rows = [row | {"right": RIGHT, "wrong": WRONG} for row in run.examples["prompt", "corrupt"].to_dicts()]
    scored = extract(model, prompts=rows, answer_column="right", against="wrong", out=tmp_path / "s").run()
    options = dict(corrupted="corrupt", heads="1.1", at="all", model=model)
    assert (
        patch(scored, **options)
        .table["effect"]
        .equals(patch(run, against="wrong", **options).table["effect"])
    )


def test_there_is_no_faithfulness_where_keeping_nothing_changes_nothing(model, tmp_path):
    """What the last layer writes at the first token reaches no output."""
    rows = [{"prompt": text, "right": "two"} for text in PROMPTS]
    run = extract(model, prompts=rows, answer_column="right", mark="a=/^./", out=tmp_path / "s").run()
    result = ablate(run, heads="2.0", layers=2, keep=True, at="a", controls=1, model=model)
    assert result.table["faithfulness"].is_null().all()
    assert "3 heads of layers 2 at a" in result.sentence() and "there is no faithfulness" in result.sentence()


def test_two_functions_of_one_name_are_two_metrics(run, model):
    options = dict(mlps=1, mode="zero", controls=0, model=model)
    one, other = (ablate(run, metric=lambda logits, _, by=by: by * logits[5], **options) for by in (1, 2))
    assert other.table["effect"][0] == pytest.approx(2 * one.table["effect"][0])


def test_a_functions_gradient_is_that_of_the_metric_that_it_spells_out(run, model):
    options = dict(corrupted="corrupt", sites="z", at="all", method="gradient", top=0, model=model)
    spelled = patch(
        run, metric=lambda logits, _: logits[GOOD].logsumexp(0) - logits[BAD].logsumexp(0), **options
    )
    np.testing.assert_allclose(
        spelled.table["effect"], patch(run, against="wrong", **options).table["effect"], atol=1e-3
    )


def test_an_answer_that_begins_the_other_keeps_only_its_own_probability(model, tmp_path):
    run = extract(
        model, prompts=[{"prompt": "1 + 2 = ", "a": "1", "b": "12"}], answer_column="a", out=tmp_path / "s"
    )
    prompt = TOKENIZER.encode("1 + 2 = ")
    short, long = (np.exp(models.logprob(MODEL, prompt, TOKENIZER.encode(text))) for text in ("1", "12"))
    result = ablate(run.run(), mlps=0, mode="zero", controls=0, against="b", metric="prob-diff", model=model)
    assert result.table["before"][0] == pytest.approx(short - long - long, rel=1e-4)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (ablate, dict(mlps=1, metric="logit_difference"), "logit-diff"),
        (ablate, dict(mlps=1, metric="prob-diff"), "against="),
        (ablate, dict(mlps=3), "layer 3"),
        (ablate, dict(mlps="0-2", keep=True), "nothing to ablate"),
        (ablate, dict(mlps=1, corrupted="corrupt", mode="zero"), 'mode="zero"'),
        (ablate, dict(mlps=1, metric=lambda logits, _: logits), "one number"),
        (ablate, dict(mlps=1, metric=lambda logits, _: np.nan), "finite"),
        (patch, dict(corrupted="corrupt", pairs="corrupt"), "corrupted= or for pairs="),
        (patch, dict(corrupted="corrupt"), "against="),
        (patch, dict(corrupted="'ten'", against="wrong"), "far shorter than the prompts"),
        (patch, dict(corrupted="corrupt", metric="kl", method="gradient"), 'method="exact"'),
        (
            patch,
            dict(corrupted="corrupt", metric=lambda logits, _: logits[5].item(), method="gradient"),
            "a tensor",
        ),
        (steer, dict(layer=1, ablate="zero", watch="two", answer="right"), "not both"),
    ],
)
def test_bad_input_is_explained(function, options, words, run, model):
    with pytest.raises(InputError, match=words):
        function(run, model=model, **options)
