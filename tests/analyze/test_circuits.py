"""`attribute` and `attention` against plain transformers, and heads in the other analyses."""

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.numpy import load_file
from scipy import stats

from midstream.analyze import apply_probe, attention, attribute, lens, probe, umap
from midstream.analyze.common.intervals import Jackknife
from midstream.extract import extract
from midstream.schemas import InputError
from support import models
from support.planted import planted

WORDS = ["two", "six", "ten"]
ROWS = [
    {"a": a, "b": b, "right": WORDS[a % 3], "wrong": WORDS[(a + 1 + b % 2) % 3]}
    for a in range(6)
    for b in range(4)
]
SITES = "resid_pre,resid_post,z,pattern,neurons"


def extracted(model, out, **options):
    options = dict(prompts=ROWS, template="{a} + {b} is", mark=["a=a", "b=b"], sites=SITES) | options
    return extract(model, tokenizer=models.tokenizer(), out=out, predict=False, **options).run()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return extracted(models.build(), tmp_path_factory.mktemp("circuits") / "s")


def answers(row):
    return [models.tokenizer().encode(f" {row[name]}")[0] for name in ("right", "wrong")]


@torch.no_grad()
def plain_parts(model, ids, row):
    """The lead, and by the final norm's own scale what each head, MLP and neuron of layer 1 adds to it."""
    (sites, logits), inside = models.plain_sites(model, ids), models.plain_inside(model, ids)
    norm = model.base_model.ln_f if hasattr(model.base_model, "ln_f") else model.base_model.norm
    final, (right, wrong) = torch.tensor(sites["resid_post", 2][-1]), answers(row)
    centre = (lambda x: x - x.mean()) if isinstance(norm, torch.nn.LayerNorm) else (lambda x: x)
    reading = (model.lm_head.weight[right] - model.lm_head.weight[wrong]) * norm.weight

    def logit(vector):
        return float(reading @ centre(torch.as_tensor(vector)) / centre(final).square().mean().sqrt())

    def alone(name, kept):
        module = models.projections(models.blocks(model)[1])[name == "neurons"]
        values = torch.zeros(1, inside[name, 1].shape[1])
        values[0, kept] = torch.tensor(inside[name, 1][-1, kept])
        return logit((module(values) - module(0 * values))[0])

    return {
        "whole": logits[-1, right] - logits[-1, wrong],
        "embedding": logit(sites["resid_pre", 0][-1]),
        "head": alone("z", slice(16, 24)),
        "mlp": logit(sites["mlp_out", 1][-1]),
        "neuron": alone("neurons", slice(5, 6)),
    }


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_attribution_equals_plain_transformers_and_adds_up(family, tmp_path):
    model = models.build(family)
    run = extracted(model, tmp_path / "s")
    result = attribute(run, target="right", against="wrong", top=1000, group="example_id")
    plain = pl.DataFrame(map(plain_parts, [model] * len(ROWS), models.token_ids(run).values(), ROWS))
    samples = result["attribute_samples"]
    found = {
        "whole": samples.group_by("example_id", maintain_order=True).agg(pl.sum("logit")),
        "embedding": samples.filter(part="embedding"),
        "head": samples.filter(layer=1, head=2),
        "mlp": samples.filter(part="mlp", layer=1),
    }
    for name, own in found.items():
        np.testing.assert_allclose(own["logit"], plain[name], atol=1e-3, err_msg=name)
    neuron = result["attribute_neurons"].filter(layer=1, neuron=5)
    assert neuron["logit"].item() == pytest.approx(plain["neuron"].mean(), abs=1e-4)
    assert result.table.filter(layer=1, head=2)["ci_low", "ci_high"].row(0) == pytest.approx(
        stats.ttest_1samp(plain["head"], 0).confidence_interval(), abs=1e-3
    )
    remainder = samples.filter(part="remainder")["logit"].abs().max()
    assert (remainder < 1e-3) == (family == "llama")  # GPT-2 has biases


def test_without_heads_attribution_is_by_halves_and_says_so(run, tmp_path):
    coarse = extracted(models.build(), tmp_path / "s", sites=None)
    halves, heads = (attribute(each, target="right", against="wrong") for each in (coarse, run))
    assert halves.table.filter(part="attention", layer=2)["logit"].item() == pytest.approx(
        heads.table.filter(part="head", layer=2)["logit"].sum(), abs=1e-4
    )
    assert "not split into heads" in " ".join(halves.notes)
    assert attribute(run, target="right").table["share"].null_count() == heads.table.height


def test_attention_equals_plain_transformers_and_is_in_the_catalog(run):
    model, ids = models.build(), models.token_ids(run)
    plain = np.array([models.plain_inside(model, each)["pattern", 1][:, 3] for each in ids.values()])
    (b,) = run.marks.filter(mark="b")["position"].unique()
    result = attention(run, to="b,previous,first")
    query = f"from attention_results where analysis_id = '{result.id}' and layer = 1 and head = 3"
    found = dict(run.store.sql(query)["to_mark", "attention"].rows())
    expected = dict(zip(("b", "previous", "first"), plain[:, -1, [b, -2, 0]].mean(0), strict=True))
    assert found == pytest.approx(expected, abs=1e-5)
    assert result.table.select((pl.col("ci_low") < pl.col("attention")).all()).item()
    assert result.table["even"].unique().to_list() == pytest.approx([1 / plain.shape[1]])

    picture = attention(run, example=7, heads="1.3").table
    np.testing.assert_allclose(picture["attention"], plain[7][np.tril_indices(plain.shape[1])], atol=1e-5)


def test_a_probe_finds_the_head_that_holds_a_label(tmp_path):
    """A lone token attends to itself, so a head's z is its value: here, 8 dimensions of the embedding."""
    values = np.random.default_rng(0).standard_normal((80, 32)).astype(np.float32)

    def one_to_one(model):
        block = model.model.layers[0]
        block.self_attn.v_proj.weight.data = torch.eye(32)[:16]
        block.input_layernorm.weight.data[:] = 1

    run = planted(tmp_path / "s", values, alter=one_to_one, sites="z", y=values[:, 11])
    result = probe(run, target="y", heads="0.1,0.2")  # heads 2 and 3 share the second group's values
    assert result.table["head"].to_list() == [1, 2] and "z of head 0.2" in result.sentence()
    assert result.table["score"][0] < 0.1 < 0.9 < result.table["score"][1]


def test_a_probe_of_a_pattern_applies_to_longer_prompts(run, tmp_path):
    source = probe(run, target="a", sites="pattern", heads="1.0", kind="linear")
    longer = extracted(models.build(), tmp_path / "s", prompts=[*ROWS, ROWS[0] | {"a": 100}])
    own, other = (apply_probe(each, probe=source)["probe_predictions"]["predicted"] for each in (run, longer))
    np.testing.assert_allclose(other[:-1], own, atol=1e-3)


def test_the_lens_and_the_export_take_a_head(run, cli, tmp_path):
    written = run.activations("head_out", 2, head=1, at="last").values
    grid = lens(run, example=0, sites="head_out", heads="2.1", top_k=1).table
    assert grid["token_id"].to_list() == [run.readout(written[:1]).argmax()]
    flags = ["--sites", "head_out", "--heads", "2.1", "--at", "last", "--out", tmp_path / "h.safetensors"]
    cli("export", run.store.location, *flags)
    np.testing.assert_allclose(load_file(tmp_path / "h.safetensors")["head_out_2_1"], written)


def test_commands_draw_their_charts(run, cli, tmp_path):
    for words, drawn in (
        ("attribute --target right --against wrong", "Head"),
        ("attention --to a,b", "last"),
        ("attention --example 3 --layers 1", "1.3"),
        ("probe --target a --sites z --layers 0", "Head"),
    ):
        name, *flags = words.split()
        cli(name, run.store.location, *flags, "--chart", tmp_path / "chart.svg")
        assert drawn in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (attention, dict(heads="1.4"), "no head 1.4"),
        (probe, dict(target="a", heads="3.0"), "no head 3.0"),
        (umap, dict(color="a", heads="one"), "Cannot read"),
        (probe, dict(target="a", heads="1.0", sites="resid_post"), "needs a site that has heads"),
        (attention, dict(at="a", to="b"), "cannot attend to a later one"),
        (attention, dict(to="c"), "Unknown mark"),
        (attribute, dict(target="right", against="right"), "begin with the same token"),
        (attribute, dict(target="a"), "bare space"),
    ],
)
def test_bad_input_is_explained(function, options, words, run):
    with pytest.raises(InputError, match=words):
        function(run, **options)


def test_what_a_run_lacks_is_named(llama, tmp_path):
    run = extract(llama, out=tmp_path / "s", sample=5, layers=0, predict=False).run()
    with pytest.raises(InputError, match="pattern in sites="):
        attention(run)
    with pytest.raises(InputError, match="resid_post of the last layer"):
        attribute(run, target="a")


@pytest.mark.parametrize("scale", [0, 1e-15, 1])
def test_an_interval_of_attention_holds_its_mean_however_small(scale):
    jack, values = Jackknife(np.arange(20)), scale * np.random.default_rng(0).random((20, 1))
    (mean,), (variance,) = jack.means(values)
    low, high = jack.mean_bounds(mean, variance)
    assert mean / 2 <= low <= mean <= high <= 2 * mean
