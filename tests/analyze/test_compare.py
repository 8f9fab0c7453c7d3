import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from midstream.analyze import compare, probe
from midstream.analyze.comparisons.cka import Kernels
from midstream.extract import extract
from midstream.schemas import InputError
from midstream.store import open_store
from support import models

PROMPTS = [f"{a} + {b} is {'two' if (a, b) == (3, 4) else 'ten'} 1" for a in range(1, 9) for b in range(1, 7)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`tuned` differs from `base` in one token's embedding, and `deep` is another model, with a BOS."""
    out, tuned, tokenizer = tmp_path_factory.mktemp("compared") / "s", models.build(), models.tokenizer()
    tuned.model.embed_tokens.weight.data[tokenizer.encode(" two")[0]] *= -1
    others = dict(deep=models.build(seed=1, num_hidden_layers=4, hidden_size=16), apart=models.build(seed=2))
    for name, model in (dict(base=models.build(), tuned=tuned) | others).items():
        extract(
            model,
            tokenizer=models.tokenizer(name == "deep"),
            prompts=PROMPTS,
            out=out,
            run=name,
            predict=False,
        )
    return {name: open_store(out).run(name) for name in open_store(out).runs}


def hsic(x, y):
    """Song et al. 2012, equation 5."""
    one, other, n = x @ x.T, y @ y.T, len(x)
    np.fill_diagonal(one, 0), np.fill_diagonal(other, 0)
    return (
        np.sum(one * other) + one.sum() * other.sum() / (n - 1) / (n - 2) - 2 * (one @ other).sum() / (n - 2)
    )


def test_other_tokenizers_and_widths_are_compared_at_a_mark_by_the_unbiased_estimator(runs):
    result = compare([runs["base"], runs["deep"]])
    assert (
        result.params["at"] == "last" and result.tables == ["compare_results"] and result.table.height == 12
    )
    for row in runs["base"].store.sql(f"from compare_results where analysis_id = '{result.id}'").to_dicts():
        x = runs["base"].activations("resid_post", row["layer"], at="last").values.astype(float)
        y = runs["deep"].activations("resid_post", row["other_layer"], at="last").values.astype(float)
        assert row["cka"] == pytest.approx(hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)), abs=1e-5)
        assert row["ci_low"] < row["cka"] < row["ci_high"]
    assert "best match" in result.finding.headline
    with pytest.raises(InputError, match="different tokens.*only at marks"):
        compare([runs["base"], runs["deep"]], at="all")


def test_pairs_within_a_text_are_left_out_of_the_kernel_and_of_its_centring():
    units, values = (
        np.repeat(np.arange(6), [1, 2, 3, 4, 2, 5]),
        np.random.default_rng(0).normal(3, 1, (17, 4)),
    )
    (kernel := Kernels(units, 1)).put(0, values)
    rows, columns = np.nonzero(units[:, None] != units)
    design, plain = np.eye(17)[rows] + np.eye(17)[columns], (values @ values.T)[rows, columns]
    expected, found = plain - LinearRegression().fit(design, plain).predict(design), kernel.values[:, 0]
    np.testing.assert_allclose(
        found[rows, columns] / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=1e-6
    )


def test_the_token_that_was_changed_differs_most(runs):
    result = compare([runs["base"], runs["tuned"]])
    example = PROMPTS.index("3 + 4 is two 1")
    top = result["compare_tokens"].row(0, named=True)
    assert (top["example_id"], top["before"]) == (example, "3 + 4 is")
    a, b = (
        runs[name].activations("resid_post", [0, 1, 2], where=f"example_id = {example}").values
        for name in ("base", "tuned")
    )
    lengths = [np.linalg.norm(each, axis=2) for each in (a - b, a, b)]
    distances = (2 * lengths[0] / (lengths[1] + lengths[2])).mean(1)
    assert top["distance"] == pytest.approx(distances.max(), rel=1e-5)
    assert result["compare_examples"]["distance"][:2].to_list() == pytest.approx(
        [distances.mean(), 0], abs=1e-5
    )
    assert f"differs most is {example}" in result.finding.caveat
    same = compare([runs["base"], runs["tuned"]], where=f"example_id <> {example}")
    assert same.matched["cka"].to_list() == pytest.approx([1] * 3) and "the same way" in same.finding.headline


def test_models_that_were_trained_apart_get_no_distances(runs):
    result = compare([runs["base"], runs["apart"]])
    assert result.tables == ["compare_results"] and "distances mean nothing" in " ".join(result.notes)


def test_a_few_outsized_samples_do_not_decide_it_at_a_mark(tmp_path):
    large, tokenizer = models.build(), models.tokenizer()
    large.model.embed_tokens.weight.data[tokenizer.encode(" two")[0]] *= 1000
    prompts = [each.removesuffix(" 1") for each in PROMPTS]
    for name, model in dict(base=models.build(), large=large).items():
        extract(model, tokenizer=tokenizer, prompts=prompts, out=tmp_path / "s", run=name, predict=False)
    result = compare([open_store(tmp_path / "s").run(name) for name in ("base", "large")], at="last")
    assert (
        result.matched["cka"].to_list() == pytest.approx([1] * 3) and result.table["n"][0] == len(PROMPTS) - 1
    )


def test_a_mark_that_is_another_token_in_each_run_is_named_in_the_finding(llama, tmp_path):
    for name in ("plain", "chat"):
        extract(llama, prompts=PROMPTS, out=tmp_path / "s", run=name, chat=name == "chat", predict=False)
    result = compare([open_store(tmp_path / "s").run(name) for name in ("plain", "chat")])
    assert "a different token in each" in result.finding.headline and result.tables == ["compare_results"]
    assert "chat template" in (notes := " ".join(result.notes)) and "trained" not in notes


def test_runs_of_other_examples_are_refused(runs, llama):
    other = extract(
        llama, prompts=PROMPTS[::-1], out=runs["base"].store.location, run="other", predict=False
    ).run()
    with pytest.raises(InputError, match="not of the same examples"):
        compare([runs["base"], other])


def test_a_probe_can_target_another_runs_site(runs):
    asked = dict(sites="resid_post", layers=1, group="example_id", where="example_id > 3")
    runs["base"].add_site("theirs", runs["deep"].activations("resid_post", 3, at="last").values, at="last")
    direct = probe(runs["base"], "resid_post_3", target_run="deep", **asked)
    assert direct.table["score"].item() == pytest.approx(
        probe(runs["base"], "theirs", **asked).table["score"].item()
    )
    assert direct.saved[0].record.read.runs.keys() == {"base", "deep"}
    asked |= dict(at="all", where="position > 2 and prompt not like '%two%'")
    assert probe(runs["base"], "resid_post_1", target_run="tuned", **asked).table["score"][0] > 0.99


def test_a_sentence_names_both_sides_where_they_differ(runs):
    both = [runs["base"], runs["tuned"]]
    assert "layer 0 is compared with layer 2 of `tuned`" in compare(both, layers=0, other_layers=2).sentence()
    assert "with mlp_out of layer 1 of `tuned`" in compare(both, layers=1, other_sites="mlp_out").sentence()
    assert compare(both, other_layers=2).matched.height == 3
