"""Tiny random models, whose runs the simulations label as they please."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from midstream.extract import extract, load_model
from midstream.store import Run

DIGITS = [str(digit) for digit in range(10)]


class World:
    """Its tokens are the digits, and then words such as w7."""

    def __init__(self, folder: Path, seed: int, n_words: int, n_layers: int, width: int = 16) -> None:
        self.folder, self.rng, self.n_words = folder, np.random.default_rng(seed), n_words
        tokens = [*DIGITS, "a", "?", *(f"w{word}" for word in range(n_words))]
        raw = Tokenizer(WordLevel({token: place for place, token in enumerate(tokens)}, unk_token="?"))
        raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=raw)
        shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": n_layers}
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=len(tokens), num_attention_heads=2, initializer_range=0.2, eos_token_id=11, **shape
        )
        self.model = LlamaForCausalLM(config).eval().requires_grad_(False)
        self.embeddings = self.model.model.embed_tokens.weight[-n_words:]
        self.embeddings.normal_()

    def prompts(self, words: np.ndarray) -> list[str]:
        return [" ".join(f"w{word}" for word in line) for line in words]

    def ids(self, words: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(words + len(self.model.lm_head.weight) - self.n_words)

    def random_prompts(self, count: int, length: int) -> list[str]:
        return self.prompts(self.rng.integers(self.n_words, size=(count, length)))

    def run(self, columns: dict[str, Any], **options: Any) -> Run:
        """It replaces the run before."""
        shutil.rmtree(out := self.folder / "store", ignore_errors=True)
        self.loaded = load_model(self.model, tokenizer=self.tokenizer)
        return extract(
            self.loaded, prompts=pl.DataFrame(columns), out=out, **{"predict": False} | options
        ).run()


def forget(result: Any) -> None:
    """Delete a result, so that a trial takes as long as the first."""
    shutil.rmtree(result.saved[0].folder.path())


def forget_sites(run: Run) -> None:
    for saved in run.additions.sites.values():
        shutil.rmtree(saved.folder.path())
