"""How a model's own text is drawn."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import xxhash
from pydantic import BaseModel, FiniteFloat, PositiveInt

from ..system.errors import InputError, require_at_least

if TYPE_CHECKING:
    import numpy as np

GENERATED_MARKS = ("first_generated", "last_generated")


class Sampling(BaseModel):
    max_new_tokens: PositiveInt
    temperature: FiniteFloat = 0.0
    """0 is greedy."""
    top_p: FiniteFloat = 1.0
    samples: PositiveInt = 1
    seed: int = 0

    @classmethod
    def of(
        cls, tokens: int, temperature: float | None, top_p: float | None, samples: int | None, seed: int
    ) -> Self:
        """From the flags. Asking for several samples, or for a nucleus, is asking for a temperature."""
        require_at_least(1, max_new_tokens=tokens, samples=samples)
        require_at_least(0, seed=seed)
        samples, top_p = samples or 1, 1.0 if top_p is None else top_p
        sampled = samples > 1 or top_p < 1
        temperature = float(sampled) if temperature is None else temperature
        if not 0 <= temperature < math.inf:
            raise InputError(f"--temperature must be 0, for greedy, or positive, and not {temperature}.")
        if not 0 < top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}.")
        if sampled and not temperature:
            raise InputError("Greedy decoding has one result, so --samples and --top-p need a --temperature.")
        return cls(max_new_tokens=tokens, temperature=temperature, top_p=top_p, samples=samples, seed=seed)

    def seeds(self, prompts: Iterable["np.ndarray"]) -> list[list[int]]:
        """One for each sample of each prompt. Other prompts do not change it, but a repeat gets new ones."""
        seen, found = Counter[bytes](), []
        for prompt in prompts:
            key = xxhash.xxh3_128_digest(prompt.astype("<i4").tobytes())
            names = (f"{self.seed} {seen[key]} {sample}".encode() for sample in range(self.samples))
            found.append([xxhash.xxh3_64_intdigest(key + name) for name in names])
            seen[key] += 1
        return found
