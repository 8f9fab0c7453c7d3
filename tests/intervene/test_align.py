"""`align`, and the analyses that take its subspace."""

import numpy as np
import pytest
import torch

from midstream.analyze import apply_probe, probe, umap
from midstream.extract import extract
from midstream.extract.engine import subspaces
from midstream.extract.engine.editor import Editor
from midstream.intervene import align, steer
from midstream.intervene.alignment.learning import Learner, interchange
from midstream.intervene.counterfactuals.pairing import Pairing
from midstream.schemas import InputError, ModelError
from midstream.schemas.sites import Site
from midstream.store import open_store
from support import models
from support.charts import drawn
from support.toys import hand_built

TOY = dict(target="w", at="x", where="context < 12", layers=0, rank=1, steps=40, sample=30)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    model, options = (
        hand_built("uses"),
        dict(out=tmp_path_factory.mktemp("align") / "s", task="regression", sample=120),
    )
    extract(model, random_init=True, **options)
    run = extract(model, **options).run()
    return run, model, align(run, model=model, **TOY | {"rate": 0.3})


def test_it_finds_the_dimension_that_holds_w_and_its_controls_do_not(toy):
    _, _, result = toy
    (row,) = result.table.to_dicts()
    assert abs(result.basis("resid_post", 0)[1, 0]) > 0.99
    assert row["ci_low"] < row["score"] < row["ci_high"] and row["score"] > 0.7
    assert max(row[name] for name in ("complement", "decoy", "untrained", "whole")) < 0.3
    assert "So it carries w, or what determines it" in result.sentence()
    series = ("score", "control", "complement", "decoy", "untrained", "whole")
    assert drawn(result.chart(), "value") == {row[name] for name in series}


def test_it_finds_nothing_where_w_is_held_and_ignored(tmp_path):
    model = hand_built("ignores")
    run = extract(model, out=tmp_path / "s", task="regression", sample=120).run()
    result = align(run, model=model, **TOY)
    assert result.table["score"][0] < 0.4 and "does not show" in result.sentence()


def test_a_subspace_that_is_all_that_varies_is_not_held_against_itself(toy):
    run, model, _ = toy
    result = align(run, model=model, **TOY | {"sites": "attn_out", "steps": 2})
    assert result.table["control"][0] is None and "So it carries w" in result.sentence()
    assert "lower --rank" in " ".join(result.notes)
    assert drawn(result.chart(), "series") & {"learned", "a random subspace"} == {"learned"}


def test_probes_projections_and_steering_keep_to_the_subspace(toy):
    run, model, result = toy
    basis, where = result.basis("resid_post", 0), dict(at="x", where="context = 10")
    values = run.activations("resid_post", 0, **where)
    fitted = probe(run, target="w", subspace=result, **where)
    weights = fitted.fitted("resid_post", 0)
    np.testing.assert_allclose(basis @ basis.T @ weights.weights, weights.weights, atol=1e-5)
    assert np.corrcoef(weights(values.values), values.index["w"])[0, 1] > 0.99
    assert fitted.table["score"][0] > 0.95 and fitted.params["subspace"] == f"{result.id}:1"
    assert probe(run, target="input", subspace=result.id, **where).table["score"][0] < 0.2
    reverse = probe(run, target="w", kind="reverse", subspace=result, **where).fitted("resid_post", 0)
    assert np.abs(reverse([0.5]) @ basis).item() == pytest.approx(0.5, abs=0.05)
    probed = values.index["example_id"].is_in(fitted["probe_predictions"]["example_id"].implode()).to_numpy()
    np.testing.assert_allclose(
        reverse(values.index["w"])[probed].mean(0), values.values[probed].mean(0), atol=1e-4
    )

    points = umap(run, subspace=result, at="x", where="context = 10 and example_id % 10 = 0")["umap_points"]
    assert points["x"].std() > 0.1 and (points["y"] == 0).all()

    ablated = steer(
        run, layer=0, ablate="zero", subspace=f"{result.id}:1", controls=1, sample=120, model=model, **where
    )
    assert ablated.table["norm"][0] == pytest.approx(np.abs(values.values @ basis).mean(), rel=1e-4)
    with pytest.raises(InputError, match="site of this subspace"):
        probe(run, target="w", subspace=result, layers=1, **where)


def test_a_subspace_is_probed_and_drawn_only_on_examples_that_did_not_train_it(toy, monkeypatch):
    run, model, _ = toy
    trained, start = set(), Learner.__init__

    def noting(self, editor, index, pairs, seed):
        trained.update(case.id for pair in pairs for case in (pair.base, pair.source))
        start(self, editor, index, pairs, seed)

    monkeypatch.setattr(Learner, "__init__", noting)
    where = dict(subspace=align(run, model=model, **TOY | {"steps": 1}), at="x", where="context = 10")
    probed = set((fitted := probe(run, target="w", **where))["probe_predictions"]["example_id"])
    assert trained and trained.isdisjoint(probed)
    assert len(probed) == pytest.approx(run.examples.height / 2, rel=0.2)
    assert set(umap(run, **where)["umap_points"]["example_id"]) == probed
    later = probe(run, target="w", **where | {"where": "context = 40"})
    assert set(later["probe_predictions"]["example_id"]) == probed
    assert not apply_probe(
        run, probe=fitted, where=f"context = 10 and example_id in {tuple(trained)}"
    ).held_out


def test_killed_training_resumes_to_the_same_subspace(toy, monkeypatch):
    run, model, whole = toy
    steps, loss = [], subspaces.SubspaceTrainer._share

    def counted(self, *args):
        steps.append(1)
        if len(steps) == 30:
            raise KeyboardInterrupt
        return loss(self, *args)

    monkeypatch.setattr(subspaces.SubspaceTrainer, "_share", counted)
    basis, options = whole.basis("resid_post", 0), TOY | dict(rate=0.3, model=model, recompute=True)
    with pytest.raises(KeyboardInterrupt):
        align(run, **options)
    np.testing.assert_array_equal(align(run, **options).basis("resid_post", 0), basis)
    assert len(steps) == 30 + 15 + 40 + 40  # the rest of the first training, then the decoy's and the twin's


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"rank": 5}, InputError, "the model's width, 4"),
        ({"where": "example_id % 10 = 0"}, InputError, "10 are needed"),
        ({"rate": 1e300}, ModelError, "diverged.*Lower rate="),
        ({"rate": 0.0}, InputError, "positive"),
        ({"decoy": "mark"}, InputError, "both must be numbers"),
        ({"where": "context = 0"}, InputError, "No answer that can be scored"),
        ({"where": "context < 30 and input > 0"}, InputError, "10 are needed"),
        ({"target": "error"}, InputError, "No counterfactual is known"),
    ],
)
def test_bad_input_gets_a_clear_error(toy, options, error, words):
    run, model, _ = toy
    with pytest.raises(error, match=words):
        align(run, model=model, **TOY | options)


def test_a_site_that_is_not_stored_is_named(llama, tmp_path, cli):
    extract(llama, out=tmp_path / "s", sample=60, sites="resid_post", layers=1, at="last")
    for flags, words in (
        ("--sites resid_mid", "resid_mid"),
        ("--layers 0", "layer"),
        ("--at op1", "only at last"),
    ):
        assert words in cli("align", tmp_path / "s", "--target", "intermediate", *flags.split(), status=1).err


def test_the_loss_is_that_of_a_plain_hook_and_kept_work_does_not_change_it(store, llama):
    run, site = open_store(store).run(), Site("resid_post", 0)
    index = run.samples(at="op2,last")
    pairs = Pairing(run, index, "intermediate", "subexpression", 0).find(False, 16, donors=2)
    with Editor(run) as editor:
        learned = Learner(editor, index, pairs, 0).learn(site, 4, steps=3, rate=1e-9)
    edit = interchange(run, site, index, pairs, learned.start)
    samples, moves = edit.samples, edit.values
    model, ids, losses = models.load(llama), models.token_ids(run), []
    for pair, goal in zip(pairs, pairs.expected["counterfactual"], strict=True):
        lines, wanted = (
            (samples["_pair"] == pair.number).to_numpy(),
            run.tokenizer.encode(goal, add_special_tokens=False).ids,
        )

        def hook(module, args, stream, lines=lines):
            stream[0, samples["position"].filter(lines).to_list()] += torch.from_numpy(moves[lines])

        with model.model.layers[0].register_forward_hook(hook), torch.no_grad():
            logits = model(torch.tensor([[*ids[pair.base.id], *wanted[:-1]]])).logits[0, -len(wanted) :]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="none").tolist()
    assert learned.losses == pytest.approx([np.mean(losses)] * 3, rel=1e-5)
