"""CausalGym's own score: the log odds ratio of an interchange along one direction, measured with plain hooks."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from midstream.extract.engine.editor import Editor
from midstream.intervene.alignment.learning import DONORS, EXAMPLES, Learner
from midstream.intervene.counterfactuals.pairing import Pairing
from midstream.schemas.sites import Site
from midstream.system.terminal import hushed

from .syntax import Row, draw_pairs, extracted, loaded

TESTED = 50
"""Pairs to test on, each both ways; or a third of them, in a task that has few."""


def region_ends(rows: list[Row], tokenizer: Any) -> dict[str, np.ndarray]:
    """The last token of each region, after BOS. An empty region has the token before it."""
    ends = {
        name: np.array(
            [
                len(tokenizer.encode(row["prompt"][: row["regions"][name]], add_special_tokens=False))
                for row in rows
            ]
        )
        for name in rows[0]["regions"]
    }
    return {f"region{place}": each for place, each in enumerate(ends.values())}


@torch.no_grad()
def log_odds(name: str, task: Row, seed: int, layers: list[int] | None = None) -> Row:
    """Means over the layers. In each, the region is the one where the difference of means does best.

    The direction is learned as `align` learns it, but without the decoy, which would double the time.
    """
    rows, model = draw_pairs(task, seed), loaded(name)
    ends, tokenizer, tested = (
        region_ends(rows, model.tokenizer),
        model.tokenizer,
        rows[: 2 * min(TESTED, len(rows) // 6)],
    )
    texts = [
        [tokenizer.bos_token_id, *tokenizer.encode(row["prompt"], add_special_tokens=False)] for row in tested
    ]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
    every, partners, lasts = (
        np.arange(len(tested)),
        np.arange(len(tested)) ^ 1,
        [len(each) - 1 for each in texts],
    )
    wrong, right = (
        model.model.get_output_embeddings().weight[
            [tokenizer.encode(row[each], add_special_tokens=False)[0] for row in tested]
        ]
        for each in ("wrong", "answer")
    )

    def lead() -> torch.Tensor:
        return (model.model.base_model(ids).last_hidden_state[every, lasts] * (wrong - right)).sum(1)

    def odds(layer: int, region: str, direction: np.ndarray) -> float:
        unit, places = torch.tensor(direction / (np.linalg.norm(direction) or 1)).float(), ends[region][every]

        def hook(module: Any, args: Any, stream: torch.Tensor) -> None:
            own = stream[every, places]
            stream[every, places] = own + torch.outer((own[partners] - own) @ unit, unit)

        with model.model.base_model.layers[layer].register_forward_hook(hook):
            return float((lead() - before).mean())

    before, taught, found = lead(), rows[len(tested) :], []
    frame = pl.DataFrame(
        [{each: row[each] for each in ("prompt", "value", "answer", "pair")} for row in taught]
    )
    frame = frame.with_columns(partner=pl.int_range(pl.len()) ^ 1)
    marks = [
        pl.DataFrame({"example_id": range(len(taught)), "position": each[len(tested) :], "mark": region})
        for region, each in ends.items()
    ]
    first = (frame["value"] == frame["value"][0]).to_numpy()
    with tempfile.TemporaryDirectory() as folder, hushed():
        (run := extracted(name, frame, Path(folder, "s"), predict=False)).add_labels(pl.concat(marks))
        for layer in layers or run.layers:
            values = {region: run.activations("resid_post", layer, at=region).values for region in ends}
            means = {
                region: odds(layer, region, each[first].mean(0) - each[~first].mean(0))
                for region, each in values.items()
            }
            region = max(means, key=means.__getitem__)
            index = run.samples(at=region)
            pairs = Pairing(run, index, "value", "pair", seed, donor="partner").find(
                False, EXAMPLES, donors=DONORS
            )
            with Editor(run, model=model) as editor:
                learned = (
                    Learner(editor, index, pairs, seed).learn(Site("resid_post", layer), 1).bases[region]
                )
            found.append((means[region], odds(layer, region, learned[:, 0])))
    return dict(zip(("means", "align"), np.mean(found, 0).tolist(), strict=True))
