"""Toy models built by hand, whose use of w is known. Dimensions: 0 the input, 1 w, 2 the answer, 3 spare."""

import torch
from torch import nn

from midstream.extract.toys.model import ToyTransformer


class Writes(nn.Module):
    """Adds a function of the stream to one dimension."""

    def __init__(self, dimension=0, function=lambda stream: 0):
        super().__init__()
        self.dimension, self.function = dimension, function
        self.anchor = nn.Parameter(torch.zeros(1))

    def forward(self, stream):
        out = torch.zeros_like(stream)
        out[..., self.dimension] = self.function(stream)
        return out


def previous(stream):
    return nn.functional.pad(stream[..., 0], (1, -1))


def slope(stream):
    """Least squares on the pairs so far, shrunk a little, so that it improves with context."""
    at_y = torch.arange(stream.shape[1], device=stream.device) % 2
    x, y = previous(stream) * at_y, stream[..., 0] * at_y
    return (x * y).cumsum(1) / ((x * x).cumsum(1) + 0.02)


def answer_from_inputs(stream):
    return slope(stream) * stream[..., 0]


def hand_built(kind):
    model = ToyTransformer(depth=2, width=4)
    halves = {
        "uses": [Writes(1, slope), Writes(), Writes(), Writes(2, lambda s: s[..., 0] * s[..., 1])],
        "ignores": [Writes(1, slope), Writes(), Writes(2, answer_from_inputs), Writes()],
        "inputs": [Writes(3, previous), Writes(), Writes(), Writes()],
        "answer": [Writes(2, answer_from_inputs), Writes(), Writes(), Writes()],
        "nothing": [Writes(0, lambda s: -s[..., 0]), Writes(), Writes(), Writes()],
    }[kind]
    model.layers[0].attn, model.layers[0].mlp, model.layers[1].attn, model.layers[1].mlp = halves
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.embed.weight[0, 0] = model.head.weight[0, 2] = 1
    return model
