"""Every command that runs a model, on a tiny one, so that one device can be held to another's numbers."""

import numpy as np
import polars as pl
import torch
from polars.testing import assert_frame_equal

from midstream.analyze import probe
from midstream.extract import extract, load_model, rescore, train
from midstream.intervene import (
    ablate,
    align,
    apply_probe,
    circuit,
    direction,
    editing,
    erase,
    features,
    jacobian_lens,
    patch,
    run_edits,
    steer,
    swap,
)
from midstream.schemas import Edit
from midstream.store import open_store
from midstream.studies import evidence

from .autoencoders import ANY_FIT, sparsify, weights
from .toys import hand_built

SITES = "resid_pre,attn_out,resid_mid,mlp_out,resid_post,z,pattern,neurons"
VECTOR = np.random.default_rng(0).normal(size=32)


def _tables(result):
    return [result[name].drop("analysis_id", "run_id", strict=False) for name in result.tables]


def _stored(run):
    arrays = [run.values(site, run.samples()) for site in run.manifest.sites if site.name != "pattern"]
    return [run.examples, run.tokens, *arrays]


def results(model, folder, device=None, device_map=None):
    """For each command, with any variant after a colon, a list of its tables and arrays."""
    place, found = dict(device=device, device_map=device_map), {}

    def extracted(name, **options):
        run = extract(model, out=folder / "s", run=name.replace(": ", "-"), **place | options).run()
        found[name] = _stored(run)
        return run

    run = extracted("extract", sample=150, at="all,mean", sites=SITES, part_rows=512)
    found["extract"] += [run.activations("resid_post", 2, at="mean").values]
    found["extract"] += [run.activations("pattern", 2, at="last").values]
    extracted("extract: generating", sample=6, generate=4)
    extracted("extract: untrained", sample=150, random_init=True, predict=False)
    extracted("extract: choices", prompts=["two is", "ten is 1"], choices="True,False sixth")
    years = [{"prompt": "1742 to 17", "right": [50, 60], "wrong": 30}]
    years = extracted("extract: joining", prompts=years, answer_column="right")
    rescore(years, against="wrong", device=device)
    found["rescore"] = [years.examples]

    source, target = run.examples.unique("answer", maintain_order=True)["example_id"][:2]
    pair, few = dict(source=source, target=target, at="last"), dict(sample=4, controls=2)
    probed = probe(run, target="a", layers=2, sites="resid_post")
    transcoder = sparsify(folder / "layers.1.mlp", weights(), transcode=True)
    for name, (command, options) in {
        "features": (features, ANY_FIT | dict(sae=transcoder, at="op1", top=1)),
        "patch: features": (patch, pair | dict(sites="sae1", method="gradient", top=2)),
        "jacobian-lens": (jacobian_lens, dict(sample=2)),
        "swap": (swap, dict(sample=1, points=4, controls=1)),
        "patch": (patch, pair | dict(sites="resid_post,z")),
        "patch: gradient": (patch, pair | dict(sites="attn_out,z", method="gradient", top=2)),
        "patch: paths": (patch, pair | dict(into="2.1:v,2.0:q")),
        "patch: paths by gradient": (patch, pair | dict(into="2.1:k", method="gradient", top=0)),
        "ablate": (ablate, few | dict(heads="0.1,2.0", answer="a")),
        "circuit": (circuit, dict(sample=8, edges=30, steps=2, controls=1, metric="kl")),
        "direction": (direction, dict(prompts=[{"a": "two", "b": "six"}] * 2, positive="a", negative="b")),
        "steer": (steer, few | dict(layer=1, direction="a", value=3, watch=1)),
        "steer: text": (steer, dict(layer=1, direction=VECTOR, prompt="two", max_new_tokens=3, controls=1)),
        "apply-probe": (apply_probe, dict(probe=probed, prompt="1 + 2 * 3 = ")),
        "erase": (erase, dict(target="a", layers=1, sample=8, controls=2)),
    }.items():
        found[name] = _tables(command(run, device=device, **options))

    # The last bit of a store can change where training starts, so these have the CPU's.
    exact, loaded = (
        extract(model, out=folder / "cpu", sample=150, device="cpu").run(),
        load_model(model, **place),
    )
    question = dict(target="intermediate", sample=10, at="last", model=loaded)
    found["align"] = _tables(align(exact, layers=0, steps=3, **question))
    found["evidence"] = _tables(evidence(exact, layers=1, **question))

    edit = Edit(site="mlp_out", layer=2, at="op1", operation="add", values=VECTOR, dimensions=[1, 5])
    found["run_edits"] = [run_edits(run, [(source, [edit])], device=device).values]
    with editing(loaded, VECTOR, layer=2) as edited, torch.no_grad():
        found["editing"] = [edited(torch.tensor([[5, 6, 7]], device=edited.device)).logits.cpu().numpy()]
    return found


def toy_results(folder, device=None):
    """A toy is never spread. The one built by hand uses w, so `evidence` goes through all of its steps."""
    found = {"train": [train(out=folder / "toys", depths=1, widths=4, steps=5, device=device)]}
    options = dict(out=folder / "t", task="regression", sample=60, device=device)
    found["extract: toy"] = _stored(extract(folder / "toys", **options).run())
    model = hand_built("ignores").to(device or open_store(folder / "t").run().manifest.device)
    run = extract(model, run="built", **options).run()
    found["evidence: toy"] = _tables(evidence(run, target="w", where="context < 4", sample=10, model=model))
    return found


def assert_same(found, expected, within=1e-4):
    assert found.keys() == expected.keys()
    for name in expected:
        for ours, theirs in zip(found[name], expected[name], strict=True):
            try:
                if isinstance(theirs, pl.DataFrame):
                    assert_frame_equal(ours, theirs, rel_tol=10 * within, abs_tol=within)
                else:
                    np.testing.assert_allclose(ours, theirs, rtol=within, atol=within)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
