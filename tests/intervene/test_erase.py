import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LinearRegression

from midstream.extract import extract
from midstream.intervene import erase
from midstream.intervene.erasure.leace import Leace
from midstream.schemas import InputError
from midstream.store import open_store
from support import models
from support.charts import drawn
from support.toys import hand_built


@pytest.mark.parametrize("columns", [1, 4])
@pytest.mark.parametrize("independent", [12, 7])
def test_the_eraser_is_that_of_the_concept_erasure_package(columns, independent):
    rng = np.random.default_rng(0)
    labels = np.eye(4)[rng.integers(4, size=300)] if columns > 1 else rng.standard_normal((300, 1))
    hidden = labels @ rng.standard_normal((columns, independent)) + rng.standard_normal((300, independent))
    values = hidden @ rng.standard_normal((independent, 12)) + 5
    options = dict(shrinkage=False, constrain_cov_trace=False, svd_tol=1e-8)
    theirs = LeaceEraser.fit(torch.from_numpy(values[:200]), torch.from_numpy(labels[:200]), **options)
    ours = Leace(values[:200], shrink=False).fit(labels[:200])
    np.testing.assert_allclose(ours(values), theirs(torch.from_numpy(values)), atol=1e-6)
    assert ours.rank == max(columns - 1, 1)

    erased = Leace(values).fit(labels)(values)
    assert np.abs((erased - erased.mean(0)).T @ labels).max() < 1e-8
    assert LinearRegression().fit(values, labels).score(values, labels) > 0.3


@pytest.mark.parametrize(("kind", "harmed"), [("uses", True), ("ignores", False)])
def test_both_models_lose_w_and_only_the_one_that_uses_it_is_harmed(kind, harmed, tmp_path):
    model = hand_built(kind)
    run = extract(model, out=tmp_path / "s", task="regression", sample=400).run()
    options = dict(target="w", where="context = 20", layers=0, controls=19, sample=40)
    alone = erase(run, **options)
    assert "harm" not in alone.table.columns and "not tested" in " ".join(alone.notes)
    result = erase(run, model=model, **options)
    (row,) = result.table.to_dicts()
    assert row["before"] > 0.95 and row["rank"] == 1
    assert (row["p_value"] <= 0.05) == harmed == ("more than random erasures" in result.sentence())
    values = run.activations("resid_post", 0, at="x", where="context = 20").values
    assert result.eraser("resid_post", 0)(values)[:, 1].std() < 0.15 * values[:, 1].std()
    of_probes = {row["before"], row["after"], row["chance"]}
    assert drawn(alone.chart(), "value") == of_probes
    assert drawn(result.chart(), "value") == of_probes | {row["harm"], row["control"]}


def test_the_harm_is_what_a_plain_hook_does(store, llama, cli):
    run = open_store(store).run()
    result = erase(run, target="operator1", layers=0, sample=300, controls=1, where="example_id % 4 = 0")
    assert result.table["rank"][0] == 3
    eraser, model, harms = result.eraser("resid_post", 0), models.load(llama), []
    held_out = open_store(store).sql(
        "select example_id, answer from examples where example_id % 4 = 0 and md5(subexpression || '0') >= '8'"
    )
    for example, answer in held_out.rows():
        ids = models.token_ids(run)[example]
        wanted = run.tokenizer.encode(str(answer), add_special_tokens=False).ids

        def hook(module, args, stream, ids=ids):
            stream[0, len(ids) - 1] = torch.from_numpy(eraser(stream[0, len(ids) - 1].numpy()))

        def logprob(ids=ids, wanted=wanted):
            logits = model(torch.tensor([[*ids, *wanted[:-1]]])).logits[0, -len(wanted) :]
            return logits.log_softmax(-1)[range(len(wanted)), wanted].sum().item()

        with torch.no_grad():
            before = logprob()
            with model.model.layers[0].register_forward_hook(hook):
                harms.append(before - logprob())
    assert result.table["n"][0] == len(harms) > 20
    assert result.table["harm"][0] == pytest.approx(np.mean(harms), abs=1e-5)
    assert "A fresh probe" in cli("erase", store, "--target", "intermediate", "--controls", 0).out
    with pytest.raises(InputError, match="5 are needed"):
        erase(run, target="intermediate", group="form")


def test_only_the_classes_that_were_fitted_are_said_to_be_erased(store):
    run, options = open_store(store).run(), dict(target="intermediate", kind="logistic", layers=0, sample=5)
    result = erase(run, controls=2, **options)
    assert "was not fitted on" in " ".join(result.notes) and "too few random erasures" in result.sentence()
    with pytest.raises(InputError, match="only those that it was fitted on"):
        erase(run, group="intermediate", **options)
