"""A mechanism built by hand: a dimension for each value of each variable, and a neuron for each case."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from torch import nn
from transformers import GPT2LMHeadModel

from .mechanisms import END, LAST, OPERANDS, THIRD, Sums, config

WIDTH, HEAD, NEURONS = 256, 64, 512
PLACES = {"a": 0, "b": 2, "c": 4}
SHARP, SHUT = 400.0, 100.0


class Circuit:
    def __init__(self) -> None:
        self.model = GPT2LMHeadModel(config(WIDTH, NEURONS, "relu")).eval().requires_grad_(False)
        self.blocks = self.model.transformer.h
        for block in self.blocks:
            block.ln_1, block.ln_2 = nn.Identity(), nn.Identity()
        for weight in self.model.parameters():
            weight.zero_()
        self.model.transformer.ln_f.weight.fill_(1)
        self.dimension: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        self.neurons = [itertools.count(), itertools.count()]
        for digit in OPERANDS:
            self.model.transformer.wte.weight[digit, self.dimension["digit", digit]] = 1
        for place, embedding in enumerate(self.model.transformer.wpe.weight):
            embedding[self.dimension["place", min(place, LAST + 1)]] = 1
        self.model.lm_head.weight[END, self.dimension["place", LAST + 1]] = 100

    def fetch(self, layer: int, operand: str) -> None:
        """A head copies an operand to every later token."""
        attention, start = self.blocks[layer].attn, HEAD * list(PLACES).index(operand)
        attention.c_attn.bias[start] = SHARP
        attention.c_attn.weight[self.dimension["place", PLACES[operand]], WIDTH + start] = 1
        for digit in OPERANDS:
            attention.c_attn.weight[self.dimension["digit", digit], 2 * WIDTH + start + digit] = 1
            attention.c_proj.weight[start + digit, self.dimension[operand, digit]] = 1

    def neuron(
        self, layer: int, reads: dict[Hashable, float], bias: float, writes: dict[Hashable, float]
    ) -> None:
        mlp, number = self.blocks[layer].mlp, next(self.neurons[layer])
        mlp.c_fc.bias[number] = bias
        for key, weight in reads.items():
            mlp.c_fc.weight[self.dimension[key], number] = weight
        for key, weight in writes.items():
            mlp.c_proj.weight[number, self.dimension[key]] = weight
            if key[0] == "answer":
                self.model.lm_head.weight[key[1], self.dimension[key]] = 1

    def when(self, layer: int, conditions: list[Hashable], writes: dict[Hashable, float]) -> None:
        self.neuron(layer, dict.fromkeys(conditions, 1.0), 1 - len(conditions), writes)


def build(sums: Sums) -> GPT2LMHeadModel:
    circuit, mechanism = Circuit(), sums.mechanism
    if mechanism.holds == ("answer",):
        for operand in PLACES:
            circuit.fetch(0, operand)
        for a, b, c in itertools.product(OPERANDS, OPERANDS, THIRD):
            conditions = [("a", a), ("b", b), ("c", c)]
            answer = ("answer", int(sums.answer(sums.right[a, b], c)))
            circuit.when(0, conditions, {answer: 1, **dict.fromkeys(conditions, -1)})
        return circuit.model

    if mechanism.holds:
        circuit.fetch(0, "a")
        circuit.fetch(0, "b")
    for a, b in itertools.product(OPERANDS, OPERANDS):
        values = sums.variables(np.array(a), np.array(b), np.array(1))
        writes = {(name, int(values[name])): 1.0 for name in mechanism.holds if name not in PLACES}
        if mechanism.by_size:
            writes = {("size",): values["intermediate"] / 4}
        circuit.when(0, [("a", a), ("b", b)], writes)

    circuit.fetch(1, "c")
    values = sums.variables(sums.a, sums.b, sums.c)
    for *read, c in np.unique([*(values[name] for name in mechanism.reads), sums.c], axis=1).T:
        answer = ("answer", int(sums.says(read, c)))
        if mechanism.by_size and mechanism.uses:
            # Three neurons make a peak at this size, and are shut for any other c.
            for shift, weight in ((1, 1), (0, -2), (-1, 1)):
                circuit.neuron(1, {("size",): 4, ("c", c): SHUT}, shift - read[0] - SHUT, {answer: weight})
        else:
            circuit.when(1, [*zip(mechanism.reads, read, strict=True), ("c", c)], {answer: 1})
    return circuit.model
