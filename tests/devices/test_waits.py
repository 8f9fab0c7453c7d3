"""Where the host waits for the device, and what it copies from it, by the stand-in's counts."""

from collections import Counter

import numpy as np
import pytest

from midstream.extract import extract, load_model
from midstream.extract.engine.editor import Editor
from midstream.extract.engine.generation import Generator, Request
from midstream.extract.engine.variants import Measure, Variant
from midstream.extract.pipeline import parts
from midstream.schemas import Edit
from midstream.schemas.sampling import Sampling
from midstream.schemas.sites import Site
from support import models
from support.stand_in import apart, state

TASKS = {
    "a tree": dict(sample=100, shots=1),
    "plain": dict(prompts=[f"{n} is" for n in range(10)]),
    "one chain": dict(prompts=["1 2", "1 2 3", "1 2 3 4"]),
}


def waits_of(work):
    state.waits = Counter()
    work()
    found, state.waits = state.waits, None
    return found


@pytest.mark.parametrize("device_map", [None, "auto"])
@apart
def test_without_predictions_extraction_never_waits(device_map, llama, tmp_path):
    compute, seen = parts.Computation._compute_part, []

    def counted(*args):
        outputs = []
        seen.append(waits_of(lambda: outputs.extend(compute(*args))))
        return outputs

    parts.Computation._compute_part = counted
    for number, task in enumerate(TASKS.values()):
        options = dict(at="all,mean", predict=False, device_map=device_map) | task
        run = extract(llama, out=tmp_path / str(number), **options).run()
        models.assert_matches_plain(run, models.load(llama))
    assert seen == [Counter()] * len(TASKS), seen


def edits(number):
    values, at = np.full(32, number, np.float32), [2]
    return [
        Edit(
            site="resid_mid", layer=1, at=at, operation="add", values=values, dimensions=np.uint32([number])
        ),
        Edit(site="v", layer=2, at=at, operation="set", values=values),
    ]


@apart
def test_waits_grow_neither_with_the_edits_nor_with_the_layers(tmp_path):
    measure = Measure(lambda output: output.scores[0], "logprob")

    def counts(n_variants, n_layers):
        loaded = load_model(models.build(num_hidden_layers=n_layers).to("xg:0"), tokenizer=models.tokenizer())
        run, tokens = (
            extract(loaded, sample=2, out=tmp_path / str(n_layers)).run(),
            np.arange(5, 11, dtype=np.int32),
        )
        variants = [Variant(tokens, edits(n), [[[7, 8]]], [9], measure) for n in range(n_variants)]
        requests = [Request(tokens, 0, edits(n)) for n in range(n_variants)]
        with Editor(run, model=loaded) as editor:
            editor.open_up([Site("v", 2)])
            writer = Generator(
                editor.engine,
                loaded.limits._replace(end_tokens=()),
                Sampling.of(3, None, None, None, 0),
                4096,
                id,
            )
            return [
                waits_of(lambda: editor.outcomes(variants, None)),
                waits_of(lambda: editor.gradients(variants, [2] * n_variants, [Site("mlp_out", 1)])),
                waits_of(lambda: writer.run(requests)),
            ]

    few, many = counts(4, 3), counts(24, 6)
    assert all(few) and many == few, (few, many)


@apart
def test_an_edits_result_comes_to_the_host_without_the_vocabulary(llama, tmp_path):
    with Editor(extract(llama, sample=2, out=tmp_path / "s").run()) as editor:
        variants = [Variant(np.arange(5, 11, dtype=np.int32), edits(n)[:1], [[[7]]], [9]) for n in range(30)]
        state.bytes_to_host = 0
        editor.outcomes(variants, None)
    assert 0 < state.bytes_to_host < 2 * 4 * models.VOCABULARY, state.bytes_to_host
