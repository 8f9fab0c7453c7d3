import numpy as np
import pytest
import torch

from midstream.extract import extract
from midstream.extract.engine import editor
from midstream.intervene import run_edits
from midstream.schemas import SITES, Edit, InputError, ModelError
from midstream.store import open_store
from support import models

VECTOR = np.random.default_rng(0).standard_normal(32).astype(np.float32)


@pytest.fixture(scope="module")
def run(pristine):
    return open_store(pristine).run()


@torch.no_grad()
def by_hand(model, ids, site, layer, change):
    """`change` alters a site's values (positions, width) in place."""
    return models.hooked_logits(model, ids, site, layer, lambda values: (change(values), values)[1])[
        -1
    ].numpy()


def test_batched_variants_equal_a_hand_written_hook_one_at_a_time(run, llama):
    model, ids, vector = models.load(llama), models.token_ids(run), torch.tensor(VECTOR)
    unit, odd = vector / vector.norm(), list(range(1, 32, 2))
    operations = [
        (dict(at=[2], operation="set", values=VECTOR), lambda x: x[2].copy_(vector)),
        (dict(at=[1, -1], operation="add", values=VECTOR), lambda x: (x[1].add_(vector), x[-1].add_(vector))),
        (dict(at="last", operation="project", values=VECTOR), lambda x: x[-1].sub_(x[-1] @ unit * unit)),
        (
            dict(at=[1, 4], operation="swap", dimensions=odd),
            lambda x: x[1:5:3, 1::2].copy_(x[1:5:3, 1::2].flip(0)),
        ),
    ]
    for layers in ([0, 1, 2], [2]):  # with the second, the layers below are skipped
        cases = [
            (e, s, layer, *op) for e in list(ids)[:2] for s in SITES for layer in layers for op in operations
        ]
        found = run_edits(run, [(e, [Edit(site=s, layer=layer, **edit)]) for e, s, layer, edit, _ in cases])
        expected = [by_hand(model, ids[e], s, layer, change) for e, s, layer, _, change in cases]
        np.testing.assert_allclose(found.values, expected, atol=1e-4)
        assert 0 < found.noise_floor < 1e-4


def test_an_empty_edit_changes_nothing_and_an_edit_never_leaks(run):
    first, second = run.examples.filter(form="(a o b) o c")["example_id"][:2]
    assert models.token_ids(run)[first][0] == models.token_ids(run)[second][0]
    edit = dict(site="resid_mid", layer=0, at=0, operation="add", values=VECTOR)
    found = run_edits(
        run, [(first, [Edit(**edit)]), (second, []), (first, []), (first, [Edit(**edit, dimensions=[])])]
    )
    stored = run.readout(
        run.activations("resid_post", 2, at="last", where=f"example_id in {first, second}").values
    )
    np.testing.assert_allclose(found.values[1:], stored[[1, 0, 0]], atol=1e-4)
    np.testing.assert_allclose(found.baseline, stored[[0, 1, 0, 0]], atol=1e-4)
    assert models.error(found.values[0], stored[0]) > 0.01


def test_swapping_all_dimensions_is_the_prompt_with_its_operators_exchanged(run, llama):
    row = run.examples.filter(form="a o b o c").row(0, named=True)
    exchanged = "{a} {operator2} {b} {operator1} {c} = ".format(**row)
    found = run_edits(
        run, [(row["example_id"], [Edit(site="resid_pre", layer=0, at="op1,op2", operation="swap")])]
    )
    expected = models.plain_sites(models.load(llama), models.tokenizer()(exchanged)["input_ids"], [])[1][-1]
    np.testing.assert_allclose(found.values[0], expected, atol=1e-4)


@pytest.mark.parametrize("family", models.CONFIGS)
@pytest.mark.slow
def test_in_every_family_an_edit_changes_the_stream_itself(family, tmp_path):
    folder = models.save(tmp_path / "model", family)
    run = extract(folder, out=tmp_path / "s.zarr", sample=12, shots=1, predict=False).run()
    ids = models.token_ids(run)
    source, target = next((a, b) for a in ids for b in ids if a != b and len(ids[a]) == len(ids[b]))
    logits = run.readout(run.activations("resid_post", 2, at="last", where=f"example_id = {source}").values)[
        0
    ]

    def patch(site, layer):
        values = run.activations(site, layer, where=f"example_id = {source}").values
        return Edit(site=site, layer=layer, at=range(len(values)), operation="set", values=values)

    # A parallel MLP never sees resid_mid, so there its own output has to be patched too.
    middle = [patch("resid_mid", 1), *[patch("mlp_out", 1)] * run.manifest.model.parallel]
    halves = [patch(site, layer) for layer in (1, 2) for site in ("attn_out", "mlp_out")]
    edits = [[patch("resid_pre", 2)], [patch("resid_post", 1)], middle]
    for variants in (edits, [[patch("resid_post", 0), *halves]]):
        found = run_edits(run, [(target, each) for each in variants * 3])
        assert (
            max(models.error(each, logits) for each in found.values)
            < 1e-4
            < models.error(found.baseline[0], logits)
        )


def test_bfloat16_weights_are_computed_in_float32(tmp_path):
    model = models.build().to(torch.bfloat16)
    run = extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=2).run()
    example, ids = next(iter(models.token_ids(run).items()))
    edit = Edit(site="resid_post", layer=1, at=-1, operation="add", values=VECTOR / 1000)
    found = run_edits(run, [(example, [edit])], model=model)
    assert next(model.parameters()).dtype == torch.bfloat16
    expected = by_hand(model.float(), ids, "resid_post", 1, lambda x: x[-1].add_(torch.tensor(VECTOR) / 1000))
    np.testing.assert_allclose(found.values[0], expected, atol=2e-5)


def test_other_weights_and_a_lost_model_are_refused(tmp_path):
    folder = models.save(tmp_path / "model")
    run = extract(folder, out=tmp_path / "s.zarr", sample=2).run()
    variants = [(run.examples["example_id"][0], [])]
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(ModelError, match="no longer in its folder.*model="):
        run_edits(run, variants)
    assert run_edits(run, variants, model=moved, read=[5]).values.shape == (1, 1)
    with pytest.raises(ModelError, match="other weights"):
        run_edits(run, variants, model=models.save(folder, seed=1))


def test_after_an_error_the_model_is_unedited(tmp_path, monkeypatch):
    model = models.build()
    run = extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=2).run()
    example, ids = next(iter(models.token_ids(run).items()))
    before = models.plain_sites(model, ids, [])[1]
    monkeypatch.setattr("midstream.extract.engine.edits.edited", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_edits(
            run,
            [(example, [Edit(site="attn_out", layer=2, at=0, operation="add", values=VECTOR)])] * 5,
            model=model,
        )
    assert not any(
        m._forward_hooks or m._forward_pre_hooks or "forward" in m.__dict__ for m in model.modules()
    )
    assert np.array_equal(models.plain_sites(model, ids, [])[1], before)


def test_running_out_of_memory_splits_a_batch(run, monkeypatch):
    variants = [
        (e, [Edit(site="mlp_out", layer=0, at=1, operation="add", values=VECTOR)])
        for e in run.examples["example_id"][:9]
    ]
    whole, real = run_edits(run, variants), editor.run_variants

    def small(subject, batch, shared):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return real(subject, batch, shared)

    monkeypatch.setattr(editor, "run_variants", small)
    np.testing.assert_allclose(run_edits(run, variants).values, whole.values, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(values=VECTOR[:5]), "width 32"),
        (dict(at="op3"), "op3.*op1"),
        (dict(at=99), "no position 99"),
        (dict(layer=3), "layers 0-2"),
        (dict(dimensions=[32]), "0 to 31"),
        (dict(operation="swap"), "two of them"),
        (dict(operation="project", values=0 * VECTOR), "cannot be zero"),
    ],
)
def test_a_bad_edit_is_named(change, words, run):
    edit = Edit(**dict(site="resid_pre", layer=0, at=0, operation="add", values=VECTOR) | change)
    with pytest.raises(InputError, match=words):
        run_edits(run, [(run.examples["example_id"][0], [edit])])
