import numpy as np
import polars as pl
import pytest
from simulations import circuits, interchange
from simulations.mechanisms import MECHANISMS, Sums

from midstream.analyze import probe
from midstream.analyze.common.drawing import axis_to_one
from midstream.extract import extract
from midstream.intervene import align, steer
from midstream.intervene.counterfactuals.pairing import Pairing
from midstream.intervene.counterfactuals.rules import find_rule
from midstream.intervene.counterfactuals.value_edits import ValueEdits
from midstream.schemas import InputError
from midstream.schemas.sites import Site
from midstream.store import open_store
from midstream.studies import evidence
from midstream.studies.evidence_test import verdicts
from support.toys import hand_built


def toy_run(kind, folder):
    model, options = hand_built(kind), dict(out=folder / "s", task="regression", sample=120)
    extract(model, random_init=True, **options)
    return extract(model, **options).run(), model


@pytest.mark.parametrize(
    ("kind", "encoded", "conclusion"),
    [
        ("uses", True, "used"),
        ("ignores", True, "not shown"),
        ("inputs", False, "not testable"),
        ("answer", False, "not shown"),
        ("nothing", False, "not testable"),
    ],
)
@pytest.mark.slow
def test_only_the_model_that_uses_the_quantity_is_said_to(kind, encoded, conclusion, tmp_path):
    run, model = toy_run(kind, tmp_path)
    result = evidence(run, target="w", where="context < 12", sample=30, model=model)
    first, second = (set(result.table.filter(criterion=number)["verdict"]) for number in (1, 2))
    assert ("fails" not in first) == encoded
    assert result.summary["conclusion"] == conclusion
    assert result.sentence().startswith(f"Is w used? {conclusion.capitalize()}")
    assert result.finding.limited_by in result.sentence()
    assert result.chart().to_dict()["title"]["text"] == f"Is w used? {conclusion.capitalize()}"
    assert conclusion != "used" or second == {"passes"}


def test_without_the_model_the_fourth_criterion_waits_for_it(tmp_path):
    run, model = toy_run("uses", tmp_path)
    options = dict(target="w", where="context < 12")
    assert evidence(run, **options).summary["conclusion"] == "not testable"
    assert evidence(run, model=model, **options).summary["conclusion"] == "used"


@pytest.mark.parametrize("mode", ["overwrite", "difference"])
def test_setting_w_in_a_hand_built_model_gives_that_slope(mode, tmp_path):
    run, model = toy_run("uses", tmp_path)
    where = dict(at="x", where="context between 30 and 40")
    reverse = probe(run, target="w", kind="reverse", by="context", sites="attn_out", layers=0, **where)
    options = dict(site="attn_out", layer=0, value=0.5, mode=mode, controls=3, model=model)
    result = steer(run, probe=reverse, **options, **where)
    outputs = result["steer_outputs"].filter(pl.col("position") <= 80, edit="steered")
    before, after = (
        (outputs[name] / outputs["input"] - 0.5).abs().median() for name in ("output_before", "output_after")
    )
    assert after < 0.01 < 0.1 < before
    assert "much like it" in " ".join(result.notes)  # this site holds w and nothing else
    with pytest.raises(InputError, match="No prediction follows"):
        steer(run, ablate="zero", layer=0, model=model)


def test_arithmetic_cases_have_the_right_counterfactuals_and_distinct_outcomes(store, cli):
    run = open_store(store).run()
    pairing = Pairing(run, run.samples(at="last"), "intermediate", "subexpression", 0)
    pairs, others = (pairing.find(half, 40) for half in (True, False))
    one, other = (
        {each.labels["subexpression"] for pair in half for each in (pair.base, pair.source)}
        for half in (pairs, others)
    )
    assert not one & other
    for pair, expected in zip(pairs, pairs.expected.to_dicts(), strict=True):
        own, donor = pair.base.labels, pair.source.labels
        at = (
            own["expression"].find
            if own["form"][0] == "(" or own["operator1"] in "*/" and own["form"] == "a o b o c"
            else own["expression"].rfind
        )
        start = at(own["subexpression"])
        rewritten = own["expression"][:start] + str(donor["intermediate"]) + own["expression"][start + 5 :]
        assert eval(rewritten) == int(expected["counterfactual"]) != own["answer"]
    printed = cli("evidence", store, "--target", "intermediate", "--sample", 20, "--full").out
    assert "counterfactual" in printed and "--random-init" in printed
    assert evidence(run, target="intermediate", sample=20).summary["reason"].startswith("the model cannot do")


def test_users_columns_name_the_donor_and_the_counterfactual(llama, tmp_path):
    rows = [
        dict(
            prompt=f"the {i} is", kind=f"k{i % 3 if i % 9 else i}", answer=i, donor=(i + 1) % 90, then=500 + i
        )
        for i in range(90)
    ]
    run = extract(llama, out=tmp_path / "s", prompts=rows, answer_column="answer").run()
    extract(
        llama, out=tmp_path / "s", prompts=rows, answer_column="answer", random_init=True, layers=0
    )  # too narrow
    assert "--donor" in evidence(run, target="kind", layers=1).table["detail"][-1]
    counts = evidence(run, target="kind", layers=1, donor="donor", counterfactual="then", sample=12)[
        "evidence_outcomes"
    ]
    assert set(counts.group_by("method", "edit").agg(pl.sum("count"))["count"]) == {12}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "conclusion"),
    [
        ("uses it, and slips after", "used"),
        ("uses it for a yes or no", "used"),
        ("uses a sum", "used"),
        ("holds it, and looks the answer up", "carried"),
        ("holds it, and looks up a yes or no", "carried"),
        ("holds it, and uses a proxy", "not shown"),
        ("holds only the answer", "not shown"),
        ("holds nothing", "not testable"),
    ],
)
def test_the_conclusion_is_right_on_a_model_built_by_hand(name, conclusion, tmp_path):
    sums = Sums(MECHANISMS[name], 0)
    run, model = sums.run(circuits.build(sums), tmp_path / "s")
    result = evidence(run, target="intermediate", group="operands", sample=40, model=model)
    assert result.summary["conclusion"] == conclusion
    assert ("so few answers" in result.sentence()) == (name == "uses it for a yes or no")
    assert ("may read proxy instead" in result.sentence()) == (name == "holds it, and uses a proxy")
    if conclusion == "used":
        assert "at last, in resid_post of layer 0" in result.sentence()
        assert result["evidence_sites"].filter("formed")["at", "layer"].unique().rows() == [("last", 1)]


@pytest.mark.slow
@pytest.mark.thorough
def test_on_a_trained_model_the_conclusion_is_right_and_align_finds_the_planted_subspace(tmp_path):
    sums = Sums(MECHANISMS["uses it"], 0)
    run, model = sums.run(interchange.train(sums), tmp_path / "s")
    options = dict(target="intermediate", group="operands", sample=60, model=model)
    assert evidence(run, **options).summary["conclusion"] == "used"

    result = align(run, rank="1,8", layers=0, decoy="a", steps=100, **options)
    row = result.table.row(by_predicate=pl.col("chosen"), named=True)
    assert (
        row["rank"] == 8 and row["score"] > 0.6 and max(row["control"], row["complement"], row["decoy"]) < 0.3
    )
    planted = interchange.hidden_axes(0)[:, 16:24].numpy()
    assert np.sum((planted.T @ result.basis("resid_post", 0, rank=8)) ** 2) > 4  # of 8; at random, 1.3
    with pytest.raises(InputError, match=f"{result.id}:1"):
        probe(run, target="a", subspace=result)


def test_a_value_edit_moves_the_value_and_not_what_comes_with_it(tmp_path):
    """Here c is made to follow the value, so a plain difference of means would move c too."""
    sums = Sums(MECHANISMS["uses it"], 0)
    run, _ = sums.run(circuits.build(sums), tmp_path / "s")
    index = run.samples(at="last", where="(intermediate > 20) = (c > 3) or example_id % 5 = 0")
    held = np.column_stack([index["intermediate"], index["c"]]).astype(float)
    run.values = lambda site, lines: np.pad(
        held[np.searchsorted(index["example_id"], lines["example_id"])], [(0, 0), (0, 254)]
    )
    edits = ValueEdits(run, index, "intermediate", "operands", [], None, 0)
    pairs = Pairing(run, index, "intermediate", "operands", 0).find(True, 50, allowed=edits.allows)
    own, donors = pairs.samples(index)
    moves = edits.moves(Site("resid_post", 0), own, donors)
    np.testing.assert_allclose(moves[:, 0], donors["intermediate"] - own["intermediate"], atol=1e-3)
    assert np.abs(moves[:, 1]).max() < 0.15 and np.corrcoef(held.T)[0, 1] > 0.4
    assert not {25, 49, 64, 81} & {
        *own["intermediate"],
        *donors["intermediate"],
    }  # one pair of operands gives each


def test_counterfactuals_are_found_from_templates_and_their_lack_is_said_first(
    llama, tmp_path, monkeypatch, capsys
):
    rows = [
        dict(prompt=f"the {ask} of {i} is", thing=i, answer=i + shift, ask=ask, noise=(7 * i + shift) % 11)
        for i in range(10, 40)
        for ask, shift in (("a", 100), ("b", 200))
    ]
    run = extract(llama, out=tmp_path / "s", prompts=rows, answer_column="answer").run()
    lines = run.samples(at="last")
    rule = find_rule(run, lines, "thing", [])
    assert [rule.answer(lines.row(line, named=True), 25) for line in (0, 1)] == [125, 225]
    assert "same template" in rule.notes[0] and rule.answer(lines.row(0, named=True), 99) is None
    one_question = find_rule(run, lines.filter(ask="a"), "thing", [])
    assert (one_question.alone, rule.alone) == (True, False)
    assert one_question.answer(lines.row(0, named=True), 25) == "125"

    monkeypatch.setattr(verdicts, "describe", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        evidence(run, target="noise")
    assert "No counterfactual is known for noise" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lowest", "start", "said"), [(0.3, 0, False), (-0.6, -0.6, False), (-40.0, -1, True)]
)
def test_a_chart_shows_a_low_score_or_says_that_it_is_cut_off(lowest, start, said):
    axis = axis_to_one("Score", pl.DataFrame({"score": [0.9, None], "control": [0.5, lowest]}))
    assert axis["scale"].to_dict()["domain"] == [start, 1] and ("drawn at" in axis["title"]) == said
