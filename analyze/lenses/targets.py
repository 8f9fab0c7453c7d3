"""What the lens looks for in each sample: its target and its controls, and how far to trust a hit."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from ...schemas.sites import Site
from ...store.answers import answer_label
from ...store.labels.expressions import NEXT_TOKEN
from ...store.runs import Run
from ...system.errors import InputError
from ..common.samples import codes, drop_missing
from ..common.shuffling import donors, varies_within
from ..common.statistics import rank_p_value
from .ranks import leaders
from .spellings import Spellings

DRAWS = 199


@dataclass(frozen=True)
class Targets:
    index: pl.DataFrame
    """The samples that can be scored."""
    names: list[str]
    """Of the sets: the target, the shuffled targets, and any decoy."""
    tokens: np.ndarray
    """(n, sets, spellings), padded with -1."""
    outputs: np.ndarray
    """(n, some): the tokens that begin each sample's own output, padded with -2."""
    own: np.ndarray
    """(n, sets): whether a hit could be the model's own output, and so is counted apart."""
    sizes: np.ndarray
    """Samples trade targets only where this is equal."""

    @property
    def candidates(self) -> np.ndarray:
        return np.unique(self.tokens[:, 0][self.tokens[:, 0] >= 0])

    def p_value(self, on_top: np.ndarray, units: np.ndarray, lines: np.ndarray, seed: int) -> float | None:
        """How often permuted targets come out on top as much. `on_top` (sites, n) is from `leaders`.

        All samples trade targets, and each draw then leaves out its own. To leave out the real labels' first
        would rob the draws of the values that the model favours.
        """
        rng = np.random.default_rng([seed, 8])
        if len(np.unique(units[lines][~self.own[lines, 0]])) < 2:
            return None
        spellings, values = np.unique(self.tokens[lines, 0], axis=0, return_inverse=True)
        values, examples = values.ravel(), codes(self.index["example_id"])[lines]
        drawn = np.tile(values.astype(np.int32), (1 + DRAWS, 1))
        for size in np.unique(self.sizes[lines]):
            alike = np.flatnonzero(self.sizes[lines] == size)
            group = units[lines][alike]
            by_size = varies_within(group, values[alike])
            drawn[1:, alike] = values[alike][donors(group, examples[alike], DRAWS, rng, by_size)]

        def spelled(tokens: np.ndarray) -> np.ndarray:
            """(draws, lines): whether one of a line's tokens spells the value that it has drawn."""
            width = 1 + max(spellings.max(), tokens.max())
            pairs = (_marked(tokens, width) @ _marked(spellings, width).T).tocoo()
            keys = pairs.row.astype(int) * len(spellings) + pairs.col
            return np.isin(np.arange(len(lines)) * len(spellings) + drawn, keys)

        counted = ~spelled(self.outputs[lines])
        shares = (spelled(on_top.T[lines]) & counted).sum(1) / np.maximum(counted.sum(1), 1)
        return rank_p_value(shares)


def _marked(tokens: np.ndarray, width: int) -> sparse.csr_array:
    lines, places = np.nonzero(tokens >= 0)
    return sparse.csr_array((np.ones(len(lines)), (lines, tokens[lines, places])), shape=(len(tokens), width))


def _padded(lists: list[list[int]], filler: int) -> np.ndarray:
    out = np.full((len(lists), max(1, *map(len, lists))), filler)
    for line, tokens in zip(out, lists, strict=True):
        line[: len(tokens)] = tokens
    return out


def _own_outputs(
    run: Run, index: pl.DataFrame, spellings: Spellings, candidates: np.ndarray
) -> np.ndarray | None:
    """The model's top token at each sample, and the first of its answer, as far as the run has either."""
    final, found = Site("resid_post", run.manifest.model.n_layers - 1), []
    if run.has(final):
        top = leaders(run.readout, run.readout.normalise(run.values(final, index)), candidates)
        found.append(np.where(top >= 0, top, -2)[:, None])
    if index["prediction"].null_count() < index.height:
        firsts = {text: spellings.first(text) for text in index["prediction"].drop_nulls().unique()}
        found.append(_padded([firsts.get(text, []) for text in index["prediction"]], -2))
    return np.hstack(found) if found else None


def find_targets(run: Run, index: pl.DataFrame, params: dict[str, Any], notes: list[str]) -> Targets:
    target, against, first_token = params["target"], params["against"], params["match"] == "first-token"
    index, answer = drop_missing(index, [target], notes), answer_label(run) or "answer"
    run.look_for(answer, "prediction")
    spellings = Spellings(run.tokenizer, run.readout.n_tokens)
    labels = [name for name in (target, against, answer) if name in index.columns]
    known = {name: spellings.of(run, index, name, first_token) for name in labels}
    usable = pl.Series([bool(each.tokens) for each in known[target]])
    reason = "is blank" if first_token else "takes several tokens (see --match first-token)"
    if not usable.any():
        raise InputError(f"Every value of {target!r} {reason}.")
    if not usable.all():
        notes.append(f"Left out {(~usable).sum():,} of {index.height:,} samples whose {target} {reason}.")
    index, known = index.filter(usable), {name: list(compress(each, usable)) for name, each in known.items()}

    sets = {"target": [each.tokens for each in known[target]]}
    sizes = np.unique([each.size for each in known[target]], axis=0, return_inverse=True)[1].ravel()
    if several := sum(not each.whole for each in known[target]):
        notes.append(
            f"In {several:,} of {index.height:,} samples the {target} takes several tokens, and only the first is "
            "looked for. Other values may begin with it too, so go by the gap above the shuffled targets, which "
            "are as long."
        )
    rng, order = np.random.default_rng(params["seed"]), np.arange(index.height)
    for size in np.unique(sizes):
        order[sizes == size] = rng.permutation(order[sizes == size])
    sets["shuffled"] = [sets["target"][line] for line in order]
    if against:
        answers = known[answer] if answer in known and answer != against else known[target]
        sets["decoy"] = [
            decoy.tokens if {*own.tokens, *right.tokens}.isdisjoint(decoy.tokens) else []
            for decoy, own, right in zip(known[against], known[target], answers, strict=True)
        ]
        if unscored := sets["decoy"].count([]):
            notes.append(
                f"The decoy leaves out {unscored:,} samples whose {against} is missing, has the token of the "
                f"target or the answer, or {reason}."
            )
    tokens = _padded([each for line in zip(*sets.values(), strict=True) for each in line], -1)
    tokens = tokens.reshape(index.height, len(sets), -1)

    # Where the label is the answer, the model's own output is the very thing that is looked for.
    outputs = np.full((index.height, 1), -2)
    is_answer = answer in index.columns and index[target].equals(index[answer])
    if target not in ("prediction", NEXT_TOKEN) and not is_answer:
        found = _own_outputs(run, index, spellings, np.unique(tokens[tokens >= 0]))
        if found is None:
            notes.append(
                "The run has neither its last layer nor its predictions, so hits that are only the model's own "
                "output cannot be counted apart."
            )
        outputs = outputs if found is None else found
    own = (tokens[..., None] == outputs[:, None, None]).any((2, 3))
    if against in (answer, "prediction"):
        own[:, -1] = False
    return Targets(index, list(sets), tokens, outputs, own, sizes)
