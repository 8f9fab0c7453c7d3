"""The weights of `--random-init`."""

import os
import subprocess
import sys

import pytest
import torch
from scipy import stats
from transformers import AutoConfig, AutoModelForCausalLM

from midstream.extract import extract, load_model, restore
from midstream.extract.engine import loaded_model
from midstream.extract.engine.loaded_model import LoadedModel
from midstream.extract.model.loading import open_sources
from midstream.extract.model.untrained import Draw, drawing
from midstream.extract.toys.model import ToyTransformer
from midstream.intervene import run_edits
from midstream.schemas import StoreError
from midstream.store import open_store
from support import models
from support.files import contents
from support.shrinking import tiny_model
from support.stand_in import apart, state

DIGESTS = """
import sys
from midstream.extract.engine.loaded_model import LoadedModel
from midstream.extract.model.loading import open_sources
from midstream.extract.toys.model import ToyTransformer
for model in (sys.argv[1], ToyTransformer(depth=1, width=4)):
    for dtype in ("float32", "bfloat16"):
        print(LoadedModel(open_sources(model)[0], dtype, "cpu", None, 7).weights_digest())
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_untrained_weights_are_the_same_without_vector_instructions(llama):
    def digests(**changes):
        env = os.environ | changes
        return subprocess.check_output([sys.executable, "-c", DIGESTS, llama], env=env, text=True).split()

    found = digests()
    assert len(set(found)) == 4
    assert digests(ATEN_CPU_CAPABILITY="default") == found


def test_draws_follow_their_distributions():
    with drawing(Draw(0)):
        normal, uniform = torch.empty(301, 333).normal_(3, 0.5), torch.empty(99_999).uniform_(-2, 1)
    assert stats.kstest(normal.ravel(), stats.norm(3, 0.5).cdf).pvalue > 0.01
    assert stats.kstest(uniform, stats.uniform(-2, 3).cdf).pvalue > 0.01


def test_untrained_weights_are_nearly_those_that_transformers_draws_from_the_seed(llama):
    torch.manual_seed(7)
    expected = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama))
    found = load_model(llama, device="cpu").untrained(7, None, None, None).model
    for ours, theirs in zip(found.parameters(), expected.parameters(), strict=True):
        assert (ours - theirs).norm() <= 0.01 * theirs.norm()


def test_an_untrained_toy_is_the_start_of_its_training():
    start = ToyTransformer(depth=2, width=2, seed=3)
    found = load_model(start).untrained(0, None, None, None).model
    for ours, theirs in zip(found.parameters(), start.parameters(), strict=True):
        assert (ours - theirs).norm() <= 0.01 * theirs.norm()


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "float32"), ("gpt_oss", "float16"), ("qwen3_next", "float32")]
)
@apart
def test_untrained_weights_are_spread_and_change_no_generator(family, dtype):
    (source,) = open_sources(tiny_model(family))
    before, state.reseeded = torch.get_rng_state(), 0
    spread, plain = (LoadedModel(source, dtype, *place, 3) for place in ((None, "auto"), ("cpu", None)))
    assert spread.weights_digest() == plain.weights_digest()
    ToyTransformer(depth=1, width=2)
    assert not state.reseeded and torch.equal(torch.get_rng_state(), before)
    for model in (spread, spread.untrained(0, None, None, None)):
        assert {weight.device.index for weight in model.model.parameters()} == {0, 1}


def test_a_run_of_torchs_own_draws_resumes_takes_edits_and_is_restored(llama, tmp_path, monkeypatch):
    options = dict(out=tmp_path / "s", sample=30, part_rows=64, random_init=True)
    with monkeypatch.context() as earlier:
        earlier.setattr(loaded_model, "Draw", lambda seed: Draw(seed, portable=False))
        run = extract(llama, **options).run()
    whole = contents(tmp_path / "s")
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama)).eval()
    models.assert_matches_plain(run, plain)

    next(tmp_path.glob("s/runs/*/*/activations/resid_mid_1/c.1.0")).unlink()
    extract(llama, **options)
    next(tmp_path.glob("s/readouts/*.safetensors")).unlink()
    restore(open_store(tmp_path / "s").run())
    assert contents(tmp_path / "s") == whole
    example, ids = next(iter(models.token_ids(run).items()))
    assert (
        models.error(run_edits(run, [(example, [])]).values[0], models.plain_sites(plain, ids)[1][-1]) < 1e-4
    )

    with pytest.raises(StoreError, match="other weights"):
        extract(llama, seed=1, **options)
    assert (
        extract(llama, overwrite=True, **options).run().manifest.settings.weights
        != run.manifest.settings.weights
    )
