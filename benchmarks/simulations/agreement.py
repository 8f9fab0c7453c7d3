"""A model of agreement that is built by hand, and the intervals of the value edit, `align` and `erase` on it."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

from midstream.extract import LoadedModel, extract, load_model
from midstream.intervene import align, erase
from midstream.studies import evidence

from .mechanisms import config
from .rates import Rates
from .worlds import forget

WORDS = ["the", "near", "is", "are", "was", "were", "now"]
WIDTH, (PLURAL, SUBJECT, FETCHED, VERB, BIAS) = 32, range(5)
SUBJECTS, GROUPS, SIZE, DRAWN = 20, 1000, 5, 40


def agreeing(nouns: int, lean: float = 0, at_once: bool = False) -> LoadedModel:
    """It says `the` whatever the prompt, and prefers the verb that agrees with the second token. Odd nouns are plural.

    Layer 0 fetches that token's number, and layer 1 makes the verb of it; or `at_once`, layer 1 fetches it straight to
    the verb. A noun that ends the prompt pushes the verb one way or the other, by about `lean`.
    """
    tokens, shape = [*WORDS, *(f"n{number}" for number in range(nouns))], config(WIDTH, 8, "relu")
    shape.vocab_size, shape.eos_token_id = len(tokens), 0
    model, generator = GPT2LMHeadModel(shape).eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.zero_()
    (first, second), embedding = model.transformer.h, model.transformer.wte.weight
    fetching = second if at_once else first
    fetching.ln_1, second.ln_2 = torch.nn.Identity(), torch.nn.Identity()
    embedding[:, 8:] = torch.randn(len(tokens), WIDTH - 8, generator=generator) / 5
    embedding[len(WORDS) :, PLURAL] = torch.tensor([-1.0, 1] * (nouns // 2))
    embedding[len(WORDS) :, VERB] = lean * torch.randn(nouns, generator=generator)
    model.transformer.wpe.weight[1, SUBJECT], fetching.attn.c_attn.bias[0] = 1, 400
    fetching.attn.c_attn.weight[SUBJECT, WIDTH] = fetching.attn.c_attn.weight[PLURAL, 2 * WIDTH] = 1
    fetching.attn.c_proj.weight[0, VERB if at_once else FETCHED] = 1
    second.mlp.c_fc.weight[FETCHED, :2] = second.mlp.c_proj.weight[:2, VERB] = torch.tensor([1.0, -1])
    model.transformer.ln_f.weight[VERB], model.transformer.ln_f.bias[BIAS] = 1, 8
    model.lm_head.weight[2:6, VERB], model.lm_head.weight[0, BIAS] = torch.tensor([-1.0, 1, -1, 1]), 1
    raw = Tokenizer(WordLevel({token: place for place, token in enumerate(tokens)}, unk_token="the"))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return load_model(model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=raw))


class Population:
    """Each group's prompts end in one noun, so they succeed or fail together. A trial draws some of the groups."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.rng, self.model = np.random.default_rng(seed), agreeing(GROUPS, lean=1, at_once=True)
        subjects, ends = self.rng.integers(SUBJECTS, size=GROUPS * SIZE), np.arange(GROUPS).repeat(SIZE)
        prompts, self.plural = (
            [f"n{b} n{a} near n{b}" for a, b in zip(subjects, ends, strict=True)],
            subjects % 2 == 1,
        )
        columns = {
            "prompt": prompts,
            "plural": self.plural,
            "verb": np.where(self.plural, "are", "is"),
            "ending": ends,
        }
        options = {
            "answer_column": "verb",
            "mark": r"subject=/n\d+(?= near)/",
            "sites": "resid_post",
            "predict": False,
        }
        self.run = extract(self.model, prompts=pl.DataFrame(columns), out=folder / "store", **options).run()
        self.ids = self.model.tokenizer(prompts, return_tensors="pt")["input_ids"]

    def asking(self) -> dict[str, Any]:
        where = f"ending in ({', '.join(map(str, self.rng.choice(GROUPS, DRAWN, replace=False)))})"
        return {
            "target": "plural",
            "at": "subject",
            "layers": 0,
            "group": "ending",
            "where": where,
            "model": self.model,
        }

    def logprobs(self, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """(2, prompts): of the right verb and of the other, with the subjects' activations changed by a plain hook."""

        def hook(module: Any, args: Any, stream: torch.Tensor) -> None:
            stream[:, 1] = torch.from_numpy(change(stream[:, 1].numpy()))

        with self.model.model.transformer.h[0].register_forward_hook(hook):
            verbs = self.model.model(self.ids, logits_to_keep=1).logits[:, 0].log_softmax(1)[:, 2:4].numpy().T
        return np.where(self.plural, verbs[::-1], verbs)

    def flipped(self, basis: np.ndarray) -> float:
        """The share in which the other verb leads, once a subspace is taken from a subject of the other number."""
        donors = np.where(
            self.plural,
            *(self.rng.choice(np.flatnonzero(self.plural == each), len(self.plural)) for each in (0, 1)),
        )
        right, other = self.logprobs(lambda values: values + (values[donors] - values) @ basis @ basis.T)
        return float(np.mean(other > right))


def intervals(method: str, folder: Path, trials: int, seed: int) -> Rates:
    """The truth is over all the groups. The model reads one dimension, which a value edit sets exactly."""
    population, rates = Population(folder, seed), Rates()
    run, exact, before = (
        population.run,
        population.flipped(np.eye(WIDTH)[:, [PLURAL]]),
        population.logprobs(np.copy)[0],
    )
    with run.store.one_refresh():
        for trial in range(trials):
            if method == "evidence":
                result = evidence(run, seed=trial, **population.asking())
                rates.add_interval("score", result.table.filter(test="value edit").row(0, named=True), exact)
                for part in result.summary["parts"]:
                    shutil.rmtree(result.saved[0].folder.path().parent / part, ignore_errors=True)
            elif method == "align":
                result = align(run, rank=1, steps=10, seed=trial, **population.asking())
                rates.add_interval(
                    "score",
                    result.table.row(0, named=True),
                    population.flipped(result.basis("resid_post", 0)),
                )
            else:
                result = erase(run, controls=1, seed=trial, **population.asking())
                harm = np.mean(before - population.logprobs(result.eraser("resid_post", 0))[0])
                rates.add_interval("harm", result.table.row(0, named=True), harm, "harm ci_low ci_high")
            forget(result)
    return rates


CELLS = {
    "the value edit, 20 scored groups of 5": partial(intervals, "evidence"),
    "alignment, 20 scored groups of 5": partial(intervals, "align"),
    "erasure's harm, 20 scored groups of 5": partial(intervals, "erase"),
}
