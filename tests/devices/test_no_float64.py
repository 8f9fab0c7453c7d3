"""Apple's GPUs have no float64. Here the CPU stands in for one, and tensors are followed on and off it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from midstream.extract import extract, load_model, train
from midstream.intervene import ablate, align, patch, steer, swap
from support import models
from support.shrinking import tiny_model


class NoFloat64(TorchFunctionMode):
    """A tensor is on the device if it is a weight, was sent or made there, or was computed from one that is."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        given, found = tree_leaves((args, kwargs or {})), func(*args, **kwargs or {})
        if func is torch.Tensor.cpu:
            return found.view_as(found).as_subclass(torch.Tensor)  # another object, which is not marked
        if func is torch.autograd.grad:  # a gradient is where its weight is
            return found
        sent = any(isinstance(each, torch.device) for each in given)
        if sent or any(isinstance(each, torch.nn.Parameter) or hasattr(each, "on_device") for each in given):
            for each in tree_leaves(found):
                if isinstance(each, torch.Tensor):
                    assert each.dtype != torch.float64, f"{func.__name__} makes a float64 on the device"
                    each.on_device = True
        return found


def test_the_stand_in_sees_a_float64():
    with NoFloat64():
        logits = models.build()(torch.tensor([[5]])).logits
        assert logits.cpu().double().sum().isfinite()
        for fault in (lambda: logits.double().cpu(), lambda: torch.zeros(1).double().to(logits.device)):
            with pytest.raises(AssertionError, match="float64 on the device"):
                fault()


def test_nothing_makes_a_float64_on_the_device(llama, tmp_path):
    with NoFloat64():
        model = load_model(llama)
        run = extract(
            model, out=tmp_path / "s", sample=200, at="all,mean", sites="resid_post,resid_pre,z,pattern"
        ).run()
        extract(model, out=tmp_path / "g", sample=2, generate=3, top_p=0.9)
        extract(tiny_model("apertus"), tokenizer=models.tokenizer(), out=tmp_path / "w", sample=2)
        options = dict(model=model)
        swap(run, sample=1, points=2, controls=1, **options)
        steer(run, layer=1, ablate="mean", sample=2, controls=1, **options)
        steer(
            run, layer=1, direction=torch.ones(32).double().numpy(), prompt="two", max_new_tokens=2, **options
        )
        ablate(run, heads="1.0", sample=2, controls=1, **options)
        source, target = run.examples.unique("answer", maintain_order=True)["example_id"][:2]
        for method in ("exact", "gradient"):
            patch(run, source=source, target=target, at="last", sites="resid_post", method=method, **options)
        align(run, target="intermediate", layers=1, steps=2, sample=10, **options)
        train(out=tmp_path / "toys", depths=1, widths=2, steps=2)
        assert extract(tmp_path / "toys", task="regression", sample=2, out=tmp_path / "t").runs
