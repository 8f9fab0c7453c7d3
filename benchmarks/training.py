"""A step of the compiled trainer against PyTorch's, on one core, with the paper's recipe."""

import argparse

import torch
from timing import compare

from midstream.extract.toys.model import ToyTransformer
from midstream.extract.toys.trainer import PRESETS, CompiledTrainer, Trainer

STEPS = 100


def race(depth: int, width: int, repeats: int) -> None:
    ours, theirs = (
        kind(ToyTransformer(depth=depth, width=width), PRESETS["paper"], "cpu")
        for kind in (CompiledTrainer, Trainer)
    )
    ours.advance(), theirs.advance()
    compare(
        f"({depth}, {width}), {STEPS} steps",
        lambda: [ours.advance() for _ in range(STEPS)],
        lambda: [theirs.advance() for _ in range(STEPS)],
        repeats,
        1e-5,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for shape in ((1, 2), (4, 2), (1, 4), (3, 4), (4, 8)):
        race(*shape, repeats)
