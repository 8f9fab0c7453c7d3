"""`circuit`, on a tiny model in which one has been planted."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from midstream.extract import extract, load_model
from midstream.extract.engine.edges import Circuits
from midstream.intervene import ablate, circuit
from midstream.intervene.circuits import refining, search
from midstream.intervene.circuits.trials import faithfulness
from midstream.schemas import InputError
from midstream.schemas.graphs import Graph
from midstream.store import open_store
from midstream.studies import report
from support import models
from support.charts import drawn

PLANTED = {("embed", "1.2:v"), ("1.2", "mlp2"), ("1.2", "logits"), ("mlp2", "logits")}
ASKED = dict(corrupted="other", against="wrong", group="example_id")


def planted():
    """Head 1.2 averages the prompt, and MLP 2 reads it. All other parts are faint."""
    model = models.build().requires_grad_(False)
    for layer, block in enumerate(model.model.layers):
        block.self_attn.o_proj.weight *= torch.where((torch.arange(32) // 8 == 2) & (layer == 1), 4, 0.003)
        block.mlp.down_proj.weight *= 1 if layer == 2 else 0.003
    model.model.layers[1].self_attn.q_proj.weight.zero_()
    return model


MODEL = planted()


def logits_of(text):
    return MODEL(torch.tensor([models.tokenizer().encode(text)])).logits[0, -1]


def rows(count, seed):
    """The right answer is the digit that gains most from the clean prompt, and the wrong one that which loses most."""
    digits, found = models.tokenizer().convert_tokens_to_ids(list("0123456789")), []
    for number in np.random.default_rng(seed).permutation(1000)[:count].tolist():
        clean, other = f"1 + {number:03} =", f"1 + {999 - number:03} ="
        gains = (logits_of(clean) - logits_of(other))[digits]
        found.append(
            {"prompt": clean, "other": other, "answer": int(gains.argmax()), "wrong": int(gains.argmin())}
        )
    return found


@pytest.fixture(scope="module")
def model():
    return load_model(MODEL, tokenizer=models.tokenizer())


def run_of(model, out, prompts, name="one"):
    options = dict(answer_column="answer", join="none", sites="resid_post", layers=0, at="last")
    return extract(model, prompts=prompts, out=out, run=name, **options).run(name)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return run_of(model, tmp_path_factory.mktemp("circuits") / "s", rows(50, 0))


@pytest.fixture(scope="module")
def found(run, model):
    return circuit(run, steps=0, model=model, **ASKED)


def edges_of(result):
    return set(result.kept["source", "destination"].rows())


def chosen(result):
    return result.table.filter("chosen").row(0, named=True)


def test_a_planted_circuit_is_recovered_and_beats_random_ones(found):
    assert edges_of(found) == PLANTED
    assert found.kept["stability"].min() > 0.9
    assert chosen(found)["faithfulness"] == pytest.approx(1, abs=0.03)
    assert found.table.filter(circuit="taken out")["faithfulness"].item() == pytest.approx(0, abs=0.03)
    assert (found.finding.passed, found.finding.p_value) == (True, 0.025)
    assert found.finding.headline.startswith(
        "A circuit of 4 of the model's 262 edges gives about all of the gap"
    )


def test_it_is_tested_on_other_pairs_whose_metric_is_that_of_plain_transformers(found, run):
    pairs = found["circuit_pairs"].join(run.examples, on="example_id")
    counts = dict(pairs["part"].value_counts().rows())
    assert counts == pytest.approx({"scoring": 35, "testing": 15}, abs=1)
    tested = pairs.drop_nulls("circuit")
    assert tested["part"].to_list() == ["testing"] * counts["testing"]
    for row in tested.to_dicts():
        right, wrong = models.tokenizer().convert_tokens_to_ids([str(row["answer"]), str(row["wrong"])])
        leads = [
            float(logits_of(row[side])[right] - logits_of(row[side])[wrong]) for side in ("prompt", "other")
        ]
        assert [row["clean"], row["corrupted"]] == pytest.approx(leads, abs=1e-4)
    clean, corrupted, kept = tested["clean", "corrupted", "circuit"].mean().row(0)
    assert chosen(found)["faithfulness"] == pytest.approx((kept - corrupted) / (clean - corrupted))


def test_the_held_out_pairs_have_no_say_in_the_circuit(run, model, tmp_path):
    options = dict(edges=9, steps=6, controls=0, model=model, **ASKED)
    first = circuit(run, **options)
    tested = set(first["circuit_pairs"].filter(part="testing")["example_id"])
    changed = [
        row | {"other": "2" + row["prompt"][1:]} if i in tested else row for i, row in enumerate(rows(50, 0))
    ]
    second = circuit(run_of(model, tmp_path / "s", changed), **options)
    assert_frame_equal(first.kept, second.kept)
    assert chosen(first)["kl"] != chosen(second)["kl"]


def test_nodes_alone_and_any_metric_find_the_same_parts(run, model):
    options = dict(corrupted="other", group="example_id", steps=3, controls=0, model=model)
    nodes = circuit(run, nodes=True, edges=2, metric="kl", **options)
    assert set(nodes.kept["node"]) == {"1.2", "mlp2"} and nodes.kept["score"].min() > 0
    assert chosen(nodes)["nodes"] == 2 and chosen(nodes)["faithfulness"] > 0.99
    digits = models.tokenizer().convert_tokens_to_ids(list("0123456789"))

    def lead(logits, example):
        return logits[digits[example["answer"]]] - logits[digits[example["wrong"]]]

    assert edges_of(circuit(run, metric=lead, method="eap", edges=4, **options)) == PLANTED


def test_refining_finds_what_the_first_estimate_ranks_too_low():
    wanted = np.arange(60) % 6 == 0
    state = refining.first_state(np.linspace(2, 1, 60), 10)
    for step in range(60):
        state = refining.next_state(
            state, lambda weights: (weights - 1) * np.where(wanted, 1, 0.01), step, 60, 10
        )
    assert set(np.argsort(-state[0])[:10]) == set(np.flatnonzero(wanted))


@pytest.mark.parametrize("better", [True, False])
def test_a_refined_circuit_is_kept_only_if_it_wins(better, found, run, model, monkeypatch):
    """With the first estimate's last edge left out, or with the refined circuit's."""
    weak = found.mask & (np.abs(found["circuit_edges"]["score"].to_numpy()) < found.kept["score"].abs().max())
    weak[-2] = True
    monkeypatch.setattr(search.Scores, "circuit", lambda *_: weak if better else found.mask)
    monkeypatch.setattr(
        "midstream.intervene.circuits.circuit.refine", lambda *_: found.mask if better else weak
    )
    result = circuit(run, edges=4, steps=1, controls=0, recompute=True, model=model, **ASKED)
    assert chosen(result)["circuit"] == ("refined" if better else "first estimate")
    assert edges_of(result) == PLANTED


def test_the_interval_holds_for_a_circuit_that_fails_on_one_pair_in_forty():
    rng, groups = np.random.default_rng(0), np.arange(36)
    own = (rng.random((36, 300)) > 1 / 40) + rng.normal(0, 0.01, (36, 300))
    _, low, high = faithfulness(np.column_stack([groups * 0 + 1, groups * 0, own]), groups)
    assert np.mean((low <= 0.975) & (high >= 0.975)) > 0.9


def test_stability_is_the_share_of_resamples_that_keep_an_edge():
    """The second edge leads in just those resamples that draw the first pool: 1 − (9/10)¹⁰ of them."""
    totals = np.zeros((10, (graph := Graph(1, 1)).size), np.float32)
    totals[:, 0], totals[0, 1] = 1, -11
    stability = search.Scores(graph, totals, 10).stability(1, seed=0)
    assert stability[:3] == pytest.approx([0.35, 0.65, 0], abs=0.08)


def test_more_pairs_than_pools_give_the_same_scores(found, run, model, monkeypatch):
    monkeypatch.setattr(search, "POOLS", 3)
    monkeypatch.setattr("midstream.extract.engine.edges.free_bytes", lambda device: 2**21)
    pooled = circuit(run, edges=262, steps=0, controls=0, model=model, **ASKED)["circuit_edges"]["score"]
    np.testing.assert_allclose(pooled, found["circuit_edges"]["score"], atol=1e-5)


def test_a_saved_circuit_is_tested_on_another_run_without_the_prompts_that_chose_it(
    found, run, model, tmp_path
):
    out = shutil.copytree(run.store.root.root, tmp_path / "s")
    other = run_of(model, out, [*rows(12, 5), *rows(50, 0)], "two")
    tested = circuit(other, circuit=found.id, model=model, **ASKED)
    assert chosen(tested)["faithfulness"] == pytest.approx(1, abs=0.03) and edges_of(tested) == PLANTED
    used = found["circuit_pairs"].filter(pl.col("part") != "testing").join(run.examples, on="example_id")
    prompts = set(tested["circuit_pairs"].join(other.examples, on="example_id")["prompt"])
    assert len(prompts) > 20 and not prompts & set(used["prompt"])
    with pytest.raises(InputError, match="takes no edges="):
        circuit(other, circuit=found.id, edges=3, model=model, **ASKED)
    stranger = load_model(models.build(seed=1), tokenizer=models.tokenizer())
    with pytest.raises(InputError, match="other_model"):
        circuit(run_of(stranger, out, rows(9, 0), "three"), circuit=found.id, model=stranger, **ASKED)


def test_a_path_that_gives_next_to_nothing_does_not_pass_for_outranking_random_edges(found, run, model):
    given, edges = type(found)(found.saved), found["circuit_edges"]["source", "destination"].rows()
    faint = found["circuit_edges"].filter(pl.col("source").str.starts_with("0."), destination="logits")
    head = faint.sort("score")["source"][-1]
    given.mask = np.array([edge in {("embed", f"{head}:v"), (head, "logits")} for edge in edges])
    tested = circuit(run, circuit=given, model=model, **ASKED)
    assert tested.finding.p_value <= 0.05 and tested.finding.passed is False
    assert "gives almost none of the gap" in tested.finding.headline


@pytest.mark.parametrize(
    ("options", "limit"),
    [(dict(sample=6, edges=4), "no clear gap"), (dict(edges=262), "too few other circuits")],
)
def test_a_circuit_that_cannot_be_tested_says_why(options, limit, run, model):
    result = circuit(run, steps=0, model=model, **ASKED | options)
    assert (result.finding.passed, result.finding.limited_by) == (None, limit)
    assert result.finding.headline in " ".join(repr(result).split())


def test_no_prompt_of_a_group_that_tests_helps_to_choose(model, tmp_path):
    lines = [row | {"next": (i + 7) % 60, "family": i // 3} for i, row in enumerate(rows(60, 0))]
    options = dict(corrupted="next", metric="kl", group="family", controls=0, model=model)
    run = run_of(model, tmp_path / "s", lines)
    result = circuit(run, edges=4, steps=0, **options)
    tested, others = (
        result["circuit_pairs"].filter((pl.col("part") == "testing") == side) for side in (True, False)
    )
    used = {each // 3 for each in [*others["example_id"], *others["source_id"]]}
    assert not used & set(tested["example_id"] // 3)
    again = circuit(run, circuit=result, sample=10, seed=1, **options)["circuit_pairs"]["example_id"]
    assert len(again) == 10 and not used & set(again // 3)


def test_ablate_takes_a_circuits_heads_and_mlps_and_examples_that_did_not_choose_it(found, run, model):
    options = dict(keep=True, controls=2, model=model, **ASKED)
    tested = ", ".join(map(str, found["circuit_pairs"].filter(part="testing")["example_id"]))
    by_id = ablate(run, circuit=found.id, **options)
    by_name = ablate(run, heads="1.2", mlps=2, where=f"example_id in ({tested})", **options)
    assert_frame_equal(by_id.table.drop("analysis_id"), by_name.table.drop("analysis_id"))


def test_the_export_has_mibs_names_and_the_catalog_every_edge(found, run, model, tmp_path):
    circuit(run, steps=0, out=tmp_path / "c.json", model=model, **ASKED)
    written = json.loads((tmp_path / "c.json").read_text())
    assert written["cfg"] == {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32}
    kept = {name for name, edge in written["edges"].items() if edge["in_graph"]}
    assert kept == {"input->a1.h2<v>", "a1.h2->m2", "a1.h2->logits", "m2->logits"}
    assert {name for name, node in written["nodes"].items() if node["in_graph"]} == {
        "input",
        "a1.h2",
        "m2",
        "logits",
    }
    scores = open_store(run.store.root.root).sql(
        f"select score from circuit_edges where analysis_id = '{found.id}'"
    )
    assert sorted(scores["score"]) == sorted(edge["score"] for edge in written["edges"].values())
    assert scores.height == 262


def test_the_export_and_the_nodes_leave_out_edges_that_lead_nowhere(run, model, tmp_path):
    result = circuit(run, edges=9, steps=0, controls=0, model=model, **ASKED)
    written, live = (
        json.loads(result.export(tmp_path / "c.json").read_text()),
        result.kept.filter("connected"),
    )
    edges = [
        name.partition("<")[0].split("->") for name, edge in written["edges"].items() if edge["in_graph"]
    ]
    nodes = {name for name, node in written["nodes"].items() if node["in_graph"]}
    assert len(edges) == live.height < 9 and nodes == {name for ends in edges for name in ends}
    assert result["circuit_nodes"]["kept"].sum() == len(nodes) - 1


def test_pairs_that_do_not_line_up_are_left_out_or_refused_with_their_ids(model, tmp_path):
    lines = [row | {"other": row["other"] + "1" * (i in (3, 7))} for i, row in enumerate(rows(14, 0))]
    run = run_of(model, tmp_path / "s", lines)
    result = circuit(run, edges=4, steps=0, controls=0, model=model, **ASKED)
    assert any("do not line up: examples 3, 7." in note for note in result.notes)
    assert not {3, 7} & set(result["circuit_pairs"]["example_id"])
    with pytest.raises(InputError, match=r"In every pair.*do not line up: examples 3, 7"):
        circuit(run, where="example_id in (3, 7)", model=model, **ASKED)


def test_with_no_corrupted_label_no_prompt_is_in_two_pairs(run, model):
    pairs = circuit(run, edges=4, steps=0, controls=0, group="example_id", model=model)["circuit_pairs"]
    ids = [*pairs["example_id"], *pairs["source_id"]]
    assert len(set(ids)) == len(ids) > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(edges=263), "has 262 edges"),
        (dict(sample=5), "takes 6 groups"),
        (dict(metric="kl", method="eap"), "gradient there is 0"),
        (dict(out="circuit.csv"), r"ends in \.json"),
        (dict(corrupted="prompt"), "are the same"),
        (dict(metric=lambda logits, example: 0 * logits[0]), "nothing for a circuit to explain"),
        (
            dict(metric=lambda logits, example: logits[0] * (-1) ** example["example_id"]),
            "cannot choose a size",
        ),
    ],
)
def test_a_question_with_no_answer_is_refused(options, message, run, model):
    with pytest.raises(InputError, match=message):
        circuit(run, model=model, **ASKED | options)


def test_a_killed_search_resumes(run, model, monkeypatch):
    options = dict(edges=6, steps=3, controls=1, seed=3, model=model, **ASKED)
    monkeypatch.setattr(search, "STEPS_AT_ONCE", 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("midstream.intervene.circuits.circuit.unit_tables", lambda *_: 1 / 0)
        circuit(run, **options)
    with monkeypatch.context() as patch:
        patch.setattr("midstream.extract.engine.edges._Passes.measured", None)
        patch.setattr(Circuits, "slopes", None)
        resumed = circuit(run, **options).table
    assert_frame_equal(resumed, circuit(run, recompute=True, **options).table)


def test_the_chart_draws_each_size_and_in_the_report_a_node_shows_its_edges(
    found, run, model, visit, tmp_path
):
    assert set(found.table["faithfulness"][:-1]) <= drawn(found.chart(), "value")
    alone = run_of(model, tmp_path / "s", rows(50, 0))
    circuit(alone, edges=4, steps=0, controls=0, model=model, **ASKED)
    graph = visit(report(alone.store, out=tmp_path / "r.html")).locator("[data-chart]").first

    def visible():
        lines = graph.locator(".mark-rule.role-mark line").all()
        return sum(float(each.get_attribute("opacity")) > 0.1 for each in lines)

    assert visible() == 4
    graph.locator(".role-mark text", has_text="mlp2").click()
    graph.page.wait_for_timeout(200)
    assert visible() == 2
