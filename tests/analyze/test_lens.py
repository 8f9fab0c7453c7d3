import numpy as np
import polars as pl
import pytest
import torch
from simulations.worlds import World
from transformers import AutoTokenizer

from midstream.analyze import lens
from midstream.analyze.lenses import ranks
from midstream.analyze.lenses.spellings import Spellings
from midstream.extract import extract
from midstream.schemas import InputError
from midstream.schemas.manifest import ReadoutInfo
from midstream.store import open_store
from midstream.store.readout import Readout
from support import models
from support.charts import drawn

WORDS = {2: ["two"], 6: ["six", "sixth"]}


@pytest.fixture(scope="module")
def live(pristine, llama):
    """For each example with a one-digit intermediate, the live model's logits for every site at its last token."""
    run, model, found = open_store(pristine).run(), models.load(llama), {}
    ids = models.token_ids(run)
    for example, value in (
        run.examples.filter(pl.col("intermediate") < 10).select("example_id", "intermediate").rows()
    ):
        spelled = [str(value), *WORDS.get(value, [])]
        tokens = [
            t
            for t in range(len(models.tokenizer()))
            if models.tokenizer().decode([t]).removeprefix(" ") in spelled
        ]
        with torch.no_grad():
            sites = models.plain_sites(model, ids[example])[0]
            found[example] = (
                tokens,
                {k: model.lm_head(model.model.norm(torch.tensor(v[-1]))) for k, v in sites.items()},
            )
    return found


def live_rank(live, example, site, layer):
    tokens, logits = live[example]
    return 1 + int((logits[site, layer] > logits[site, layer][tokens].max()).sum())


def test_ranks_and_log_probabilities_equal_the_live_models(store, live):
    run = open_store(store).run()
    exact = lens(run, target="intermediate", exact=True)
    assert (
        exact["lens_results"].height == 7 * len(live)
        and f"Left out {300 - len(live)} of 300" in exact.notes[0]
    )
    for example, site, layer, rank, logprob in (
        exact["lens_results"].select("example_id", "site", "layer", "rank", "logprob").rows()
    ):
        tokens, logits = live[example]
        assert rank == live_rank(live, example, site, layer)
        assert logprob == pytest.approx(
            logits[site, layer].log_softmax(0)[tokens].logsumexp(0).item(), abs=1e-3
        )
    quick = lens(run, target="intermediate")["lens_results"]["rank"]
    assert quick.to_list() == [rank if rank <= 10 else None for rank in exact["lens_results"]["rank"]]


def test_counts_and_attribution_follow_from_the_live_ranks(store, live):
    run = open_store(store).run()
    result = lens(run, target="intermediate", top_k=40, by="form", against="swapped_intermediate")
    begun = run.examples.filter(pl.col("prediction").str.head(1) == pl.col("intermediate").cast(pl.String))
    live = {
        e: live[e] for e in live if live_rank(live, e, "resid_post", 2) > 1 and e not in begun["example_id"]
    }
    order = [("resid_pre", 0), *((site, layer) for layer in range(3) for site in ("resid_mid", "resid_post"))]
    firsts = {e: s for e in live if (s := next((s for s in order if live_rank(live, e, *s) <= 40), None))}
    own = result["lens_summary"].filter(targets="target", within=40)
    pooled = own.filter("pooled").row(0, named=True)
    assert (pooled["n"], pooled["detected"]) == (len(live), len(firsts)) and own["detected"].sum() == 2 * len(
        firsts
    )
    assert pooled["mlp"] == sum(site == "resid_post" for site, _ in firsts.values()) > 0
    for column, half in (("mlp_alone", "mlp_out"), ("attention_alone", "attn_out")):
        assert pooled[column] == sum(
            s != "resid_pre" and live_rank(live, e, half, n) <= 40 for e, (s, n) in firsts.items()
        )
    last = result.table.filter("pooled", within=40).row(-1, named=True)
    assert last["detected"] == sum(live_rank(live, e, "resid_post", 2) <= 40 for e in live)
    assert (
        None not in (last["shuffled"], last["decoy"]) and last["ci_low"] <= last["share"] <= last["ci_high"]
    )


def test_the_short_list_gives_the_same_ranks_with_few_full_products(monkeypatch):
    rng = np.random.default_rng(0)
    readout = Readout(ReadoutInfo(norm="none"), {"unembedding": rng.standard_normal((5000, 8), np.float32)})
    values, tokens = rng.standard_normal((1000, 8), np.float32) + 2, rng.integers(5000, size=(1000, 2, 1))
    logits = readout(values)
    tokens[::10, 0, 0] = np.argsort(-logits[::10], axis=1)[np.arange(100), np.arange(100) % 20]
    expected = 1 + (logits[:, None] > np.take_along_axis(logits, tokens[..., 0], 1)[..., None]).sum(2)
    full, real = [], Readout.logits
    monkeypatch.setattr(
        Readout, "logits", lambda s, x, *some: (full.append(len(x) * (not some)), real(s, x, *some))[1]
    )
    assert np.array_equal(ranks.target_ranks(readout, values, tokens, 10)[0], expected * (expected <= 10))
    assert sum(full) < 150


def test_spellings():
    gpt2 = AutoTokenizer.from_pretrained(models.GPT2)
    spellings = Spellings(gpt2.backend_tokenizer, len(gpt2))
    assert {"11", " 11", " eleven", " Eleven"} <= {gpt2.decode(token) for token in spellings.single("11")}
    assert " tenth" in {gpt2.decode(token) for token in spellings.single("10")}
    assert [bool(spellings.single(each)) for each in ("Paris", "Ouagadougou")] == [True, False]
    assert {gpt2.decode(token) for token in spellings.first("Antofagasta")} == {"Ant", " Ant"}


def test_one_examples_grid(store, live):
    run, example = open_store(store).run(), next(iter(live))
    prompt = run.examples.filter(example_id=example)["prompt"][0]
    grid = lens(run, prompt=prompt.strip(), top_k=3)
    assert grid.id == lens(run, example=example, top_k=3).id
    assert (
        grid.table.filter(site="resid_mid", layer=1)["token_id"].to_list()
        == live[example][1]["resid_mid", 1].topk(3).indices.tolist()
    )


def test_a_whole_prompt_is_drawn_by_layer_and_position(llama, tmp_path, cli):
    run = extract(llama, out=tmp_path / "s", prompts=["1 + 2 " * 12], predict=False).run()
    (ids,), model = models.token_ids(run).values(), models.load(llama)
    grid = lens(run, example=0, at="all", sites="resid_post")
    assert len(ids) > 32 and grid.table.filter(layer=2, rank=1)["token_id"].to_list() == (
        model(torch.tensor([ids])).logits[0].argmax(1).tolist()
    )
    assert grid.displays()[0].shape == (3, 3 + len(ids))
    cli("lens", run.store, "--example", 0, "--at", "all", "--chart", tmp_path / "a.svg")
    assert all(f">{position} " in (tmp_path / "a.svg").read_text() for position in range(len(ids)))


def test_the_decoys_log_probability_is_what_it_has_as_a_target(store):
    run = open_store(store).run()
    result = lens(run, target="a", against="b", exact=True, layers=1)
    both = result["lens_results"].drop_nulls("decoy_logprob")
    both = both.join(
        lens(run, target="b", exact=True, layers=1)["lens_results"], on=both.columns[2:6], suffix="_b"
    )
    assert both.height > 300 and np.allclose(both["decoy_logprob"], both["logprob_b"], atol=1e-5)
    assert (
        result["lens_logprobs"]["decoy"]
        .is_between(both["decoy_logprob"].min(), both["decoy_logprob"].max())
        .all()
    )
    assert "Mean log-probability" in str(result.chart().to_dict())


def test_a_number_of_several_tokens_is_scored_by_its_first_against_numbers_as_long(store, llama):
    run, tokenizer = open_store(store).run(), models.tokenizer()
    result = lens(run, target="answer", match="first-token", against="answer + 1", exact=True, layers=2)
    final = result["lens_results"].filter(site="resid_post").join(run.examples, on="example_id")
    assert final.height == 300 and "the first token of answer" in result.sentence()
    logits, long = run.readout(run.activations("resid_post", 2, at="last").values), 0
    for own, row in zip(logits, final.to_dicts(), strict=True):
        if len(tokenizer.tokenize(text := str(row["answer"]))) > 1:
            firsts = [t for t in range(len(own)) if tokenizer.decode([t]).removeprefix(" ") == text[0]]
            assert row["rank"] == 1 + (own > own[firsts].max()).sum()
            assert (row["decoy_rank"] is None) == (str(row["answer"] + 1)[0] == text[0])
            long += 1
    assert long > 50


def test_a_first_token_that_goes_with_the_length_is_no_sighting(digits):
    """All long values begin with one digit, and are given to the samples that have it on top early."""
    label = "case when early = (select mode(early) from examples) then early || ' 5' else '?' end"
    found = lens(digits, target=label, match="first-token")["lens_summary"].filter(within=1)
    assert found["share"][0] == found["share"][1] > 0.1 and found["p_value"][0] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "target="),
        (dict(target="expression"), "several tokens"),
        (dict(prompt="hi"), "no prompt 'hi'"),
        (dict(example=99_999), "no example"),
    ],
)
def test_bad_input_is_explained(options, words, store):
    with pytest.raises(InputError, match=words):
        lens(open_store(store).run(), **options)


def test_a_single_group_has_no_interval(store):
    result = lens(open_store(store).run(), target="a", by="subexpression", layers=2)
    pooled, alone = (result.table.filter(pooled=each) for each in (True, False))
    assert pooled["ci_low"].null_count() == 0 and alone["ci_low"].null_count() == alone.height > 0
    assert drawn(result.chart(), "ci_low") == set(pooled["ci_low"])


@pytest.mark.parametrize("noise", [0.02, 0.3, 3])
@pytest.mark.parametrize("info", [dict(), dict(scale=0.25, soft_cap=6.0)])
def test_ceilings_rule_out_tokens_and_change_no_rank(noise, info, monkeypatch):
    rng, width, n_tokens, n = np.random.default_rng(0), 256, 6000, 700
    unembedding = rng.standard_normal((n_tokens, width)) * rng.uniform(0.02, 0.1, (n_tokens, 1)) + 0.05
    tensors = dict(unembedding=np.float32(unembedding), bias=rng.standard_normal(n_tokens, np.float32))
    readout = Readout(ReadoutInfo(norm="none", **info), tensors)
    rows = np.float32(
        rng.standard_normal((n, 12)) @ rng.standard_normal((12, width))
        + noise * rng.standard_normal((n, width))
    )
    order = np.argsort(-(rows.astype(float) @ tensors["unembedding"].T + tensors["bias"]), axis=1)
    places = rng.integers(14, size=(n, 2))
    tokens = np.stack([np.take_along_axis(order, places, 1), np.full((n, 2), -1)], axis=2)
    in_full, real = [], Readout.logits
    monkeypatch.setattr(
        Readout, "logits", lambda s, x, *t: in_full.append(len(x) * (not t)) or real(s, x, *t)
    )
    found = ranks.target_ranks(readout, rows, tokens, 10)[0]
    assert np.array_equal(found, np.where(places < 10, places + 1, 0))
    # The nearer the rows lie to a few directions, the fewer need the whole vocabulary.
    low, high = {
        0.02: (ranks.SEED_ROWS, ranks.SEED_ROWS),
        0.3: (ranks.SEED_ROWS + 1, n / 3),
        3: (0.9 * n, n),
    }[noise]
    assert low <= sum(in_full) <= high


@pytest.mark.parametrize("top_k", [None, 1, 3])
def test_a_tie_is_not_rank_one(top_k):
    unembedding = np.float32([[1, 0], [1, 0], [0, 1], [-1, -1]])
    readout = Readout(ReadoutInfo(norm="none"), {"unembedding": unembedding})
    rows = np.float32([[2, 1], [2, 1], [0, 0], [1, 2]])
    tokens = np.array(
        [[[0, -1]], [[0, 1]], [[2, -1]], [[2, -1]]]
    )  # the second's tie is between its own spellings
    expected = [rank if rank <= (top_k or 4) else 0 for rank in (2, 1, 4, 1)]
    assert ranks.target_ranks(readout, rows, tokens, top_k)[0][:, 0].tolist() == expected


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """A run with the labels `early`, the top token after the first layer; `said`, that after the last; and `noise`."""
    world = World(tmp_path_factory.mktemp("digits"), 0, 200, n_layers=3)
    world.model.lm_head.weight[10:] = 0
    prompts = world.random_prompts(200, 3)
    found = world.model(world.tokenizer(prompts, return_tensors="pt")["input_ids"], output_hidden_states=True)
    early = world.model.lm_head(world.model.model.norm(found.hidden_states[1][:, -1])).argmax(1).numpy()
    labels = dict(
        early=early, said=found.logits[:, -1].argmax(1).numpy(), noise=world.rng.integers(10, size=200)
    )
    columns = pl.DataFrame({"prompt": prompts, **labels}).filter(pl.col("early") < 10, pl.col("said") < 10)
    return world.run(columns.with_columns(answer="noise").to_dict())


def test_hits_that_begin_the_models_own_output_are_counted_apart(digits):
    same, n = (digits.examples["early"] == digits.examples["said"]).sum(), digits.examples.height
    result = lens(digits, target="early")
    found = result["lens_summary"].row(0, named=True)
    assert (found["n"], found["detected"], found["own_output"]) == (n - same, n - same, same) and 0 < same < n
    assert f"{n - same} of {n - same}" in result.sentence() and "more than shuffled" in result.sentence()
    assert "In every sample" in lens(digits, target="said").sentence()
    assert "not distinguishable" in lens(digits, target="noise").sentence()


def test_a_decoy_that_equals_the_answer_is_left_out(digits):
    others = digits.examples.filter(*(pl.col("said") != pl.col(name) for name in ("answer", "early")))
    decoy = lens(digits, target="early", against="said")["lens_summary"].filter(targets="decoy", within=1)
    assert decoy["n"][0] + decoy["n_own_output"][0] == others.height
    assert lens(digits, target="early", against="noise")["lens_summary"].filter(targets="decoy")["n"][0] == 0


def test_noise_is_not_found_in_a_model_that_favours_a_few_tokens(tmp_path):
    world = World(tmp_path, 0, 200, n_layers=3)
    world.model.lm_head.weight[10:] = 0
    world.embeddings[0] *= 2
    labels = {f"noise{each}": world.rng.integers(10, size=1000) for each in range(6)}
    run = world.run({"prompt": [f"{each} w0" for each in world.random_prompts(1000, 3)], **labels}, at="last")
    found = [lens(run, target=name, top_k=1)["lens_summary"]["p_value"][0] for name in labels]
    assert np.median(found) > 0.1


def test_a_shared_first_token_that_links_all_samples_is_named(tmp_path):
    world = World(tmp_path, 0, 200, n_layers=1)
    run = world.run({"prompt": [f"w0 {each}" for each in world.random_prompts(9, 2)], "digit": range(9)})
    assert "a common first token" in " ".join(lens(run, target="digit", at="all").notes)


@pytest.mark.parametrize("top_k", [None, 1, 10])
def test_one_search_gives_the_ranks_and_the_leaders_of_a_full_product(top_k):
    rng = np.random.default_rng(0)
    readout = Readout(ReadoutInfo(norm="none"), {"unembedding": rng.standard_normal((4000, 256), np.float32)})
    rows = np.float32(
        rng.standard_normal((900, 4)) @ rng.standard_normal((4, 256)) + 0.02 * rng.standard_normal((900, 256))
    )
    order = np.argsort(-rows.astype(float) @ readout.tensors["unembedding"].T, axis=1)
    places, candidates = rng.integers(14, size=(900, 2)), np.unique(order[:, 0])[::2]
    tokens = np.take_along_axis(order, places, 1)[..., None]
    found, _, leaders = ranks.ranks_and_leaders(readout, rows, tokens, top_k, candidates)
    assert np.array_equal(found, np.where(places < (top_k or 14), places + 1, 0))
    assert np.array_equal(leaders, np.where(np.isin(order[:, 0], candidates), order[:, 0], -1))
    assert 200 < (leaders >= 0).sum() < 700
