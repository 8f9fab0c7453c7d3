import numpy as np
import pytest
import torch

from midstream.analyze import lens
from midstream.extract import extract
from midstream.extract.engine.editor import Editor
from midstream.intervene import jacobian_lens, jacobians
from midstream.schemas import InputError
from support import models

TEXTS = ["one two six ten is 1 + 2", "3 * 4 is ten two 1", "two", "6 - 1 is six one"]


def plain_jacobian(model, ids, layer, skip):
    """The mean over source positions, of the sum over target positions. Neither has the last."""
    blocks, found = models.blocks(model), {}

    def final(change):
        hooks = (
            blocks[layer].register_forward_hook(lambda _, args, out: out + change),
            blocks[-1].register_forward_hook(lambda _, args, out: found.update(out=out)),
        )
        with hooks[0], hooks[1]:
            model(torch.tensor([ids]))
        return found["out"][0, skip:-1].sum(0)

    return torch.autograd.functional.jacobian(final, torch.zeros(len(ids), 32))[:, skip:-1].mean(1).numpy()


@pytest.fixture
def run(llama, tmp_path):
    return extract(llama, prompts=TEXTS, out=tmp_path / "s", predict=False).run()


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_it_is_the_mean_jacobian_and_the_lens_then_needs_no_model(family, tmp_path, monkeypatch):
    monkeypatch.setattr("midstream.extract.engine.batcher.default_batch_tokens", lambda adapter: 100)
    folder = models.save(tmp_path / "m", family)
    run, model = extract(folder, prompts=TEXTS, out=tmp_path / "s", predict=False).run(), models.load(folder)
    fitted, long = (
        jacobian_lens(run, skip=2),
        [ids for ids in list(models.token_ids(run).values()) if len(ids) > 3],
    )
    assert len(long) == 3 and "Left out 1 texts" in " ".join(fitted.notes)
    for layer in (0, 1):
        each = np.stack([plain_jacobian(model, ids, layer, 2) for ids in long])
        np.testing.assert_allclose(fitted.matrix("resid_post", layer), matrix := each.mean(0), atol=1e-5)
        error = np.sqrt(each.var(0, ddof=1).sum() / 3) / np.linalg.norm(matrix)
        assert fitted.table["error"][layer] == pytest.approx(error, rel=1e-2)
    folder.rename(tmp_path / "gone")
    grid = lens(run, jacobian=fitted.id, example=0, top_k=1)
    moved = torch.tensor(run.activations("resid_post", 1, at="last").values[:1] @ matrix.T)
    norm = model.model.norm if family == "llama" else model.gpt_neox.final_layer_norm
    expected = model.get_output_embeddings()(norm(moved)).softmax(1).max().item()
    assert grid.table.filter(layer=1)["probability"].item() == pytest.approx(expected, rel=1e-4)
    assert "Jacobian lens at resid_post of layer 1" in grid.sentence()


def test_it_goes_on_after_a_kill(run, monkeypatch):
    expected, real, calls = jacobian_lens(run).matrix("resid_post", 0), Editor.jacobians, []

    def dying(*args):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(jacobians, "KEPT_EVERY_SECONDS", 0)
    monkeypatch.setattr(Editor, "jacobians", dying)
    with pytest.raises(KeyboardInterrupt):
        jacobian_lens(run, recompute=True)
    np.testing.assert_array_equal(jacobian_lens(run, recompute=True).matrix("resid_post", 0), expected)
    assert len(calls) == 4


def test_another_models_lens_and_texts_that_are_too_short_are_refused(run, tmp_path):
    other = extract(
        models.save(tmp_path / "m", seed=1), prompts=TEXTS, out=run.store.location, predict=False
    ).run()
    with pytest.raises(InputError, match="another model.*jacobian-lens"):
        lens(other, jacobian=jacobian_lens(run, layers=1), example=0)
    with pytest.raises(InputError, match="needs over 31 tokens"):
        jacobian_lens(run, skip=30)
