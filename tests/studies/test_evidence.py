import polars as pl
import pytest

from midstream.analyze import probe
from midstream.extract import extract
from midstream.intervene import steer
from midstream.schemas import InputError
from midstream.store import open_store
from midstream.studies import evidence
from midstream.studies.evidence_test.causal import find_cases
from midstream.studies.evidence_test.inquiry import Inquiry
from midstream.studies.evidence_test.outcomes import OUTCOMES
from support.toys import hand_built


def toy_run(kind, folder):
    model, options = hand_built(kind), dict(out=folder / "s", task="regression", sample=120)
    extract(model, random_init=True, **options)
    return extract(model, **options).run(), model


@pytest.mark.parametrize(
    ("kind", "encoded", "causal"),
    [
        ("uses", True, True),
        ("ignores", True, False),
        ("inputs", False, False),
        ("answer", False, False),
        ("nothing", False, False),
    ],
)
@pytest.mark.slow
def test_only_the_model_that_uses_the_quantity_passes_in_full(kind, encoded, causal, tmp_path):
    run, model = toy_run(kind, tmp_path)
    result = evidence(run, target="w", where="context < 12", model=model)
    verdicts = result["evidence_verdicts"]["verdict"].to_list()
    assert verdicts[0] == ("passes" if encoded else "fails")
    assert verdicts[3] == ("passes" if causal else "not shown at these sites")
    assert verdicts[4] == ("passes in full" if kind == "uses" else "use is not shown")
    assert result.chart().to_dict() and (not causal or verdicts[1] == "passes")


def test_without_the_model_the_fourth_criterion_waits_for_it(tmp_path):
    run, model = toy_run("uses", tmp_path)
    options = dict(target="w", where="context < 12")
    assert evidence(run, **options)["evidence_verdicts"]["verdict"][3:].to_list() == [
        "not tested",
        "not fully tested",
    ]
    assert evidence(run, model=model, **options).summary["verdict"] == "passes in full"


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
    inquiry = Inquiry(run, "intermediate", "last", None, "resid_post", "0", "subexpression", 0)
    cases, others = (find_cases(inquiry, half, 40, None, None) for half in (True, False))
    assert not set(cases.index["subexpression"]) & set(others.index["subexpression"])
    for own, donor, expected in zip(
        cases.index.to_dicts(),
        cases.donors.to_dicts(),
        cases.expected.sort("example_id").to_dicts(),
        strict=True,
    ):
        at = (
            own["expression"].find
            if own["form"][0] == "(" or own["operator1"] in "*/" and own["form"] == "a o b o c"
            else own["expression"].rfind
        )
        start = at(own["subexpression"])
        rewritten = own["expression"][:start] + str(donor["intermediate"]) + own["expression"][start + 5 :]
        assert (
            eval(rewritten) == int(expected["counterfactual"])
            and len({expected[name] for name in OUTCOMES[:4]}) == 4
        )
    printed = cli("evidence", store, "--target", "intermediate", "--sample", 20).out
    assert "donor's answer" in printed and "--random-init" in printed and "use is not shown" in printed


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
    assert counts.group_by("method", "edit").agg(pl.sum("count"))["count"].to_list() == [12] * 4
