"""PyTorch is the oracle. Compiling is off in the other tests, so these have processes of their own."""

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from midstream.extract.toys import trainer as fitting
from midstream.extract.toys.model import ToyTransformer, load_toy
from support.stand_in import apart

pytestmark = pytest.mark.slow
QUICK = replace(fitting.PRESETS["quick"], steps=12)


@apart
def test_loss_and_gradient_are_pytorchs():
    os.environ["NUMBA_DISABLE_JIT"] = "0"
    for depth, width, count, length in [
        (1, 2, 64, 130),
        (4, 2, 32, 130),
        (3, 4, 21, 8),
        (2, 4, 64, 130),
        (2, 4, 1, 2),
    ]:
        trainer = fitting.trainer_for(dict(depth=depth, width=width), QUICK, "cpu")
        # Larger weights make attention sharp, and the neurons far from linear.
        trainer.vectors[0] += np.random.default_rng(0).normal(0, 1 / width, len(trainer.gradient))
        (model := ToyTransformer(depth=depth, width=width)).load_state_dict(trainer.model.state_dict())
        loss = fitting.squared_errors(model.double(), trainer.data[:count, :length].double()).mean()
        slopes = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))).numpy()
        assert trainer.learn(np.arange(count), length) == pytest.approx(loss.item(), rel=1e-5)
        np.testing.assert_allclose(
            trainer.gradient, slopes / max(np.linalg.norm(slopes), 1), atol=1e-5
        )  # it clips


@apart
def test_it_takes_adams_steps_and_either_trainer_resumes_the_other(tmp_path):
    os.environ["NUMBA_DISABLE_JIT"], fitting.SAVE_EVERY_SECONDS = "0", -1
    shape = dict(depth=2, width=4, seed=3)

    def trained(*stages):
        """Each stage says whether it is compiled. All but the last fail at step 7."""
        folder = tmp_path / str(stages)
        for compiled in stages:
            fitting.WIDEST_COMPILED = 4 * compiled
            with suppress(ZeroDivisionError):
                fitting.fit(folder, shape, QUICK, "cpu", lambda step: len(stages) == 1 or 1 / (step - 7))
        return parameters_to_vector(load_toy(folder)[0].parameters()).detach().numpy()

    plain, whole = trained(False), trained(True)
    start = parameters_to_vector(ToyTransformer(**shape).parameters()).detach().numpy()
    assert np.abs(whole - start).max() > 0.02 and not np.array_equal(plain, whole)
    assert np.array_equal(trained(True, True), whole)
    for other in (plain, trained(False, True), trained(True, False)):
        # The 8 biases of keys have no gradient, and Adam makes whole steps of their rounding errors.
        assert (np.abs(other - whole) > 1e-5).sum() <= 8
