"""Heads, patterns and neurons, against plain hooks."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray
from torch.overrides import TorchFunctionMode

from midstream.extract import extract, load_model
from midstream.extract.engine.editor import Editor
from midstream.extract.engine.variants import Variant
from midstream.extract.model import families
from midstream.schemas import Edit, InputError, ModelError, StoreError
from midstream.schemas.sites import Site
from midstream.store import open_store
from support import models

PROMPTS = [f"the capital is {a} + {b} = ten" for a, b in ("12", "13", "22", "45")] + ["two", "the capital"]
MIXTURES, ALIBI, HEAD = ("mixtral", "qwen3_moe"), ("bloom", "falcon-alibi"), slice(8, 16)


def extracted(model, out, **options):
    options = {"prompts": PROMPTS, "predict": False} | options
    return extract(model, tokenizer=models.tokenizer(), out=out, **options).run()


class EvenAttention(TorchFunctionMode):
    """Head 1 of layer 1 attends evenly to all that it can see."""

    seen = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        found = function(*args, **kwargs or {})
        if function.__name__ == "softmax" and found.ndim == 4:
            self.seen += 1
            if self.seen == 2:
                visible = (found[:, 1] > 0).float()
                found[:, 1] = visible / visible.sum(-1, keepdim=True)
        return found


@pytest.mark.parametrize("family", models.CONFIGS)
def test_every_familys_inner_sites_and_their_edits_equal_plain_hooks(family, tmp_path):
    model = models.build(family)
    sites = "resid_post,head_out,pattern" + ("" if family in MIXTURES else ",neurons")
    run = extracted(model, tmp_path / "s", sites=sites, part_rows=16)
    ids = list(models.token_ids(run).values())
    longest = max(map(len, ids))
    assert (
        longest > 8 and run.manifest.layout.n_rows < run.manifest.layout.n_tokens
    )  # every window is shorter

    plain = [models.plain_inside(model, each) for each in ids]
    assert len(plain[0]) == (6 if family in MIXTURES else 9)
    for site, layer in plain[0]:
        expected = [each[site, layer] for each in plain]
        if site == "pattern":
            expected = [np.pad(each, ((0, 0), (0, 0), (0, longest - len(each)))) for each in expected]
        expected = np.concatenate(expected)
        assert models.error(run.activations(site, layer).values, expected.reshape(len(expected), -1)) < 1e-4

    # A norm or a multiplier after attention scales a head's part as it does the whole.
    z, projection = torch.tensor(plain[0]["z", 1]), models.projections(models.blocks(model)[1])[0]
    alone = torch.zeros_like(z)
    alone[:, HEAD] = z[:, HEAD]
    with torch.no_grad():
        part, whole = (projection(alone) - projection(0 * z)).numpy(), projection(z).numpy()
    found = run.activations("head_out", 1, head=1, where="example_id = 0").values
    assert models.error(found * whole, part * models.plain_sites(model, ids[0], [1])[0]["attn_out", 1]) < 1e-4

    assert_edits_equal_plain_hooks(run, model, ids[0], ids[3], family)


def assert_edits_equal_plain_hooks(run, model, ids, donor, family):
    """Head 1 shares its keys and values with head 0 in most of these models."""
    inputs, every = [Site(name, 1) for name in "qkv"], list(range(len(ids)))
    with Editor(run, model=load_model(model, tokenizer=models.tokenizer())) as editor:
        editor.open_up(inputs)
        (given,) = editor.read([Variant(np.array(donor))], inputs)

        def logits(**values):
            options = dict(layer=1, at=every, operation="set", dimensions=range(8, 16))
            edits = [Edit(site=name, values=each, **options) for name, each in values.items()]
            variant = Variant(np.array(ids), edits, read=range(models.VOCABULARY))
            return np.array(editor.outcomes([variant], None)[0].values)

        zeros, ramp = np.zeros(32, np.float32), np.linspace(-2, 2, 32, dtype=np.float32)
        found = {name: logits(**{name: zeros}) for name in "qk"} | {"v": logits(v=ramp), "z": logits(z=ramp)}
        found["qkv"] = logits(**{site.name: given[site] for site in inputs})

    def with_z(values):
        return models.logits_with(model, ids, {("z", 1): lambda z: np.copyto(z[:, HEAD], values[..., HEAD])})

    with EvenAttention():
        even = models.logits_with(model, ids, {})
    expected = dict.fromkeys("qk", found["q"] if family in ALIBI else even) | dict.fromkeys(
        "vz", with_z(ramp)
    )
    expected["qkv"] = with_z(models.plain_inside(model, donor)["z", 1])
    before = models.logits_with(model, ids, {})
    for name, own in found.items():
        assert models.error(own - before, expected[name] - before) < 1e-2, name


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixtures_neurons_are_refused_by_name(family, tmp_path):
    with pytest.raises(ModelError, match=f"neurons is not supported for this {family} model.*mixture"):
        extracted(models.build(family), tmp_path / "s", sites="neurons")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("site", "table", "wrong", "words"),
    [
        ("z", "HEAD_PROJECTIONS", ("q_proj",), "do not sum to attn_out"),
        ("neurons", "NEURON_PROJECTIONS", ("mlp.up_proj",), "do not give mlp_out"),
        ("pattern", "ATTENTIONS", ("mlp",), "does not give z"),
    ],
)
def test_a_site_at_the_wrong_module_fails_its_check(site, table, wrong, words, tmp_path, monkeypatch):
    monkeypatch.setattr(families, table, wrong)
    with pytest.raises(ModelError, match=f"{site} is not supported for this llama model: .*{words}"):
        extracted(models.build(intermediate_size=32), tmp_path / "s", sites=site)


def test_patterns_at_a_mark_leave_the_model_as_it_was_and_open_in_xarray(tmp_path):
    model = models.build()
    model.set_attn_implementation("sdpa")
    run = extracted(model, tmp_path / "s", sites="z,pattern,neurons", at="last,mean", part_rows=4)
    assert model.config._attn_implementation == "sdpa"
    plain = [models.plain_inside(models.build(), ids) for ids in models.token_ids(run).values()]
    found = run.activations("pattern", 2, at="last", head=3).values
    for line, each in zip(found, plain, strict=True):
        expected = each["pattern", 2][-1, 3]
        np.testing.assert_allclose(line, np.pad(expected, (0, len(line) - len(expected))), atol=1e-5)
    means = np.array([each["neurons", 0].mean(0) for each in plain])
    assert models.error(run.activations("neurons", 0, at="mean").values, means) < 1e-4
    sizes = xarray.open_zarr(run.folder.path() / "activations", consolidated=False).sizes
    assert sizes == {"row": 6, "head_dimension": 32, "neuron": 48}


def test_a_run_of_only_patterns_is_complete_and_verifies(cli, llama, tmp_path):
    words = ("extract", "--model", llama, "--out", tmp_path / "s", "--sample", 9, "--sites", "pattern")
    assert "Patterns take" in cli(*words).err and "already complete" in cli(*words).err
    cli("verify", tmp_path / "s")
    totals = open_store(tmp_path / "s").run().activations("pattern", 1).values.sum(1)
    np.testing.assert_allclose(totals, 4, atol=1e-5)


def test_patterns_too_large_for_the_disk_are_refused_before_any_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    options = dict(prompts=["1 + 2 " * 45], predict=False, out=tmp_path / "s")
    with pytest.raises(StoreError, match="is free. Patterns take .* square of a prompt's length"):
        extract(llama, sites="resid_post,pattern", **options)
    assert not list(tmp_path.rglob("*.0"))
    assert extract(llama, sites="resid_post", **options).run().manifest.layout.n_rows > 200


@pytest.mark.parametrize(
    ("options", "words"),
    [(dict(sites="q"), "for edits, and is never stored"), (dict(sites="pattern", at="mean"), "no mean")],
)
def test_what_cannot_be_stored_is_explained(options, words, llama, tmp_path):
    with pytest.raises(InputError, match=words):
        extract(llama, out=tmp_path / "s", sample=3, **options)
