"""`evidence` on a label that alone decides the answer, in a model that is built by hand."""

import itertools

import numpy as np
import polars as pl
import pytest
from simulations.agreement import BIAS, agreeing

from midstream.extract import extract
from midstream.schemas import InputError
from midstream.studies import evidence
from midstream.studies.evidence_test import criteria, inquiry, verdicts


def prompts():
    rng, rows = np.random.default_rng(0), []
    for subject, other in itertools.product(range(16), repeat=2):
        verbs = [("is", "are"), ("was", "were")][rng.integers(2)]
        row = {
            "prompt": f"the n{subject} near the n{other} now",
            "verb": verbs[subject % 2],
            "wrong": verbs[1 - subject % 2],
        }
        labels = {
            "plural": subject % 2 == 1,
            "other": other % 2 == 1,
            "mostly": (subject % 2 == 1) == (rng.random() < 0.85),
        }
        rows.append(row | labels | {"few": other % 8})
    return pl.DataFrame(rows)


@pytest.fixture(autouse=True)
def no_probes(monkeypatch):
    monkeypatch.setattr(verdicts, "describe", lambda *_: [])


def studied(folder, at_once=False, **options):
    model = agreeing(16, at_once=at_once)
    return extract(model, prompts=prompts(), answer_column="verb", out=folder / "s", **options).run(), model


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return studied(tmp_path_factory.mktemp("agreement"))


def test_the_subject_is_found_with_no_marks_though_the_model_never_says_a_verb(tmp_path):
    run, model = studied(tmp_path, at_once=True)
    assert not run.examples["correct"].any()
    result = evidence(run, target="plural", model=model)
    edit = result.table.row(0, named=True)
    assert (result.summary["conclusion"], result.summary["scope"]) == ("used", "from an earlier token")
    assert (edit["layer"], edit["score"], edit["unedited"]) == (0, 1, 0)
    assert f"`{edit['at']}` is the" in " ".join(result.notes) and "such as 'n0'" in " ".join(
        result.notes
    ).replace("' n", "'n")
    assert result.table.filter(test="value edit, apart from mostly")["score"].item() == 1


def test_at_the_answering_token_the_verdict_says_that_label_and_answer_are_one(built):
    run, model = built
    result = evidence(run, target="plural", model=model)
    edit = result.table.row(0, named=True)
    assert (result.summary["conclusion"], result.summary["scope"]) == ("used", "at the answering position")
    assert (edit["at"], edit["layer"], edit["direct"]) == ("last", 0, 0)
    assert "plural cannot be told from the answer" in result.sentence()


def test_the_probes_of_a_large_run_read_a_seeded_sample(built, monkeypatch):
    run, model = built
    monkeypatch.setattr(verdicts, "describe", criteria.describe)
    monkeypatch.setattr(inquiry, "PROBED", 160)
    monkeypatch.setattr(inquiry, "SWEPT", 0.625)
    monkeypatch.setattr(inquiry, "MIN_ERRORS", 1)
    result = evidence(run, target="not plural", where="example_id >= 16", layers=0, model=model)
    query = "select list(distinct example_id) from probe_predictions where analysis_id = '{}'"
    swept, scored = (set(run.store.sql(query.format(each)).item()) for each in result.summary["parts"][:2])
    assert 35 < len(swept) < 65 and 60 < len(scored) < 100 and not swept & scored
    assert min(swept | scored) >= 16 and "of the 240 examples" in " ".join(result.notes)
    assert result.verdict == "used" and result.table.filter(test="beats the inputs")["score"].item() == 1


@pytest.mark.parametrize(("rare", "share"), [(50_000, 0.1), (4_000, 0.25), (200, 1)])
def test_a_sample_keeps_enough_of_a_rare_class(rare, share):
    samples = pl.select(example_id=pl.int_range(100_000)).with_columns(y=pl.col("example_id") < rare)
    assert inquiry.probed_share(samples, "y") == inquiry.probed_share(samples.cast(pl.Int64), "y") == share


@pytest.mark.parametrize(("errors", "share"), [(0, 0.1), (19, 0.1), (20, 1), (400, 0.5), (50_000, 0.1)])
def test_a_sample_keeps_enough_errors_where_the_run_has_enough(errors, share):
    ids = pl.col("example_id")
    samples = pl.select(example_id=pl.int_range(100_000)).with_columns(y=ids % 2, correct=ids >= errors)
    assert inquiry.probed_share(samples, "y") == share


def test_an_edit_that_only_writes_the_answer_is_no_use_and_the_verdict_says_what_was_left_out(tmp_path):
    run, model = studied(tmp_path, at_once=True, at="last")
    result = evidence(run, target="plural", model=model)
    assert result.summary["conclusion"] == "not shown"
    assert "best at last in layers 1, but left those sites out" in result.summary["limit"]


def test_a_label_that_is_never_read_is_not_used(built):
    run, model = built
    idle, proxy = (evidence(run, target=label, against="wrong", model=model) for label in ("other", "mostly"))
    assert (idle.summary["conclusion"], proxy.summary["conclusion"]) == ("not shown", "carried")
    assert "What it carries may be plural" in proxy.sentence()


def test_a_perfect_edit_on_too_few_groups_says_that_they_are_too_few(built):
    run, model = built
    result = evidence(run, target="plural", group="few", model=model)
    assert result.table["score"][0] == 1
    assert result.summary["conclusion"] != "used"
    assert "scored groups (values of few) are too few" in result.sentence()


@pytest.mark.parametrize("label", ["hash(prompt)::varchar", "regexp_extract(prompt, '[0-9]+')::int % 8"])
def test_a_label_that_is_finer_than_the_answer_does_not_pass_for_it(label, tmp_path):
    frame = prompts().with_columns(pl.col("verb").replace({"was": "is", "were": "are"}))
    run = extract(agreeing(16), prompts=frame, answer_column="verb", out=tmp_path / "s").run()
    summary = evidence(run, target=label).summary
    assert summary["conclusion"] == "not testable"
    assert "several of its values give each answer" in summary["reason"]


def test_every_close_label_is_tried_as_a_rival_though_it_has_a_gap(tmp_path):
    rng, model = np.random.default_rng(1), agreeing(16)
    raters = {f"rater{each}": pl.col("plural") ^ (rng.random(256) < 0.08) for each in (1, 2)}
    frame = (
        prompts().drop("wrong").with_columns(**raters, mostly=pl.when(pl.int_range(256) > 0).then("mostly"))
    )
    run = extract(model, prompts=frame, answer_column="verb", out=tmp_path / "s").run()
    tests = evidence(run, target="plural", model=model).table.filter(verdict="passes")["test"]
    assert {each.split()[-1] for each in tests if "apart from" in each} == {"rater1", "rater2", "mostly"}


def test_a_mislabelled_answer_and_a_second_name_for_the_label_are_told(tmp_path):
    model, odd = (
        agreeing(16, at_once=True),
        pl.when(pl.int_range(256) == 0).then(pl.lit("are")).otherwise("verb"),
    )
    frame = prompts().drop("wrong", "mostly").with_columns(verb=odd, singular=~pl.col("plural"))
    result = evidence(
        extract(model, prompts=frame, answer_column="verb", out=tmp_path / "s").run(),
        target="plural",
        model=model,
    )
    assert result.summary["conclusion"] == "used"
    assert "`singular` always goes with it" in result.finding.limited_by
    assert "1 of 256 examples have another value's answer" in " ".join(result.notes)


def test_against_needs_a_label_with_two_values(built):
    with pytest.raises(InputError, match="does not have just two"):
        evidence(built[0], target="few", against="wrong")


def test_a_question_that_the_model_mistakes_for_another_does_not_hide_the_subject(tmp_path):
    """It leans to the past in any prompt, so a plural subject brings `were`, also where `are` is wanted."""
    model = agreeing(16)
    model.model.lm_head.weight[4:6, BIAS] = 0.02
    rows = [
        {"prompt": f"the n{subject} near n{other} {end}", "verb": verbs[subject % 2], "end": end}
        | {"plural": subject % 2 == 1, "other": other}
        for subject, other in itertools.product(range(16), repeat=2)
        for end, verbs in (("now", ("is", "are")), ("the", ("was", "were")))
    ]
    marks = r"subject=/n\d+(?= near)/"
    run = extract(model, prompts=rows, answer_column="verb", mark=marks, out=tmp_path / "s").run()
    result = evidence(
        run, "plural", at="subject", sites="resid_pre", layers=0, given="end", group="other", model=model
    )
    assert result["evidence_sites"]["donors_answer"][0] > 0.25
    assert result.verdict == "used"
