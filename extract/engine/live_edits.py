"""Edits to the passes that a user's own code makes: `model.generate`, or the model itself."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
from torch import Tensor

from ...schemas.edits import Edit
from ...schemas.sites import EDITABLE, SITES, Site, require_site
from ...system.errors import InputError
from ..model.adapters import Adapter
from ..model.attention import ungrouped
from ..model.devices import to_device
from ..model.families import require_inner_site
from ..model.inner_checks import check_inside, layers_to_check
from ..model.precision import in_float32, replaced
from ..model.self_checks import SHORT, abilities_of, check_model
from ..model.surroundings import uncompiled_calls
from .edits import edited
from .hooks import Hooks
from .loaded_model import BEING_EDITED, LoadedModel

PROMPT_MASK = "_midstream_prompt_mask"
Rows = list[tuple[Edit, list[np.ndarray]]]
"""Edits, each with the rows of a pass that it takes in each sequence."""


@contextmanager
def live_edits(loaded: LoadedModel, edits: Sequence[Edit]) -> Iterator[None]:
    """Nothing of the model changes but the edits: not its dtype, its mode or its kernels."""
    model = loaded.model
    for edit in edits:
        require_site(edit.site, EDITABLE)
    adapter, exact = _checked(loaded, {Site(edit.site, edit.layer) for edit in edits})
    hooks, follower = Hooks(adapter, exact, first=True), _Follower(adapter, edits)
    for edit in edits:  # all that can be told without a prompt
        follower.place(edit, _fitting_length(edit))
    generate = model.generate

    def edited_forward(forward: Any) -> Any:
        names = inspect.signature(forward).parameters

        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if hooks.current.visitor:  # the model is calling its base
                return forward(*args, **kwargs)
            with hooks.visiting(_Pass(follower.rows(dict(zip(names, args, strict=False)) | kwargs))):
                output = forward(*args, **kwargs)
            follower.label_cache(output)
            return output

        return call

    @wraps(generate)
    def edited_generate(*args: Any, **kwargs: Any) -> Any:
        with follower.generating({"input_ids": args[0] if args else kwargs.get("inputs")} | kwargs):
            return generate(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(uncompiled_calls())
        if any(edit.site in ("k", "v") for edit in edits):
            stack.enter_context(ungrouped(adapter))
        stack.enter_context(hooks.attached({edit.layer for edit in edits}))
        for module in {model, model.base_model}:
            stack.enter_context(replaced(module, "forward", edited_forward(module.forward)))
        stack.enter_context(replaced(model, "generate", edited_generate))
        stack.enter_context(replaced(model, BEING_EDITED, True))
        yield


def _checked(loaded: LoadedModel, sites: set[Site]) -> tuple[Adapter, bool]:
    """A block's input and output need no check. For other sites, also whether modules' outputs are exact."""
    names = {site.name for site in sites}
    with loaded.running() as adapter:
        sites = {
            site for site in sites if 0 <= site.layer < len(adapter.blocks)
        }  # placing an edit refuses others
        adapter.require_editable(sites)
        if names <= {"resid_pre", "resid_post"}:
            return adapter, False
        exact = abilities_of(check_model(adapter, None, [adapter.fixed_inputs(SHORT)], packing=False)).exact
        for name in names - set(SITES):
            require_inner_site(name, adapter.inner, adapter.family)
        with in_float32(adapter.model):
            check_inside(adapter, names, layers_to_check(adapter, sites))
    return adapter, exact


def _fitting_length(edit: Edit) -> int:
    """That of a prompt which has all of the edit's positions."""
    if numbers := [abs(each) for each in edit.places if not isinstance(each, str)]:
        return 2 * max(numbers) + 2
    return len(edit.values) if np.ndim(edit.values) == 2 else 2


def _inputs(given: dict[str, Any]) -> Tensor | None:
    return next((given[key] for key in ("input_ids", "inputs_embeds") if given.get(key) is not None), None)


def _mask(given: dict[str, Any], past: int) -> np.ndarray:
    inputs, mask = _inputs(given), given.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask.cpu().numpy().copy()
    return np.ones((1, 1) if inputs is None else (len(inputs), past + inputs.shape[1]))


class _Follower(threading.local):
    """Which tokens of a pass are the prompt's.

    In `generate`, the prompt is what that was given. Elsewhere a pass ends a prompt, unless its cache is from
    an edited one.
    """

    def __init__(self, adapter: Adapter, edits: Sequence[Edit]) -> None:
        self.adapter, self.edits, self.in_generate = adapter, edits, False
        self.mask, self.prompts = np.ones((0, 0)), list[tuple[np.ndarray, list[list[Edit]]]]()
        """The prompts' attention mask; and for each prompt, the columns of its tokens, and each edit's parts."""

    def place(self, edit: Edit, length: int) -> list[Edit]:
        adapter = self.adapter
        width = adapter.width if edit.site in SITES else adapter.inner.width(edit.site)
        return edit.while_generating({"last": [length - 1]}, length, len(adapter.blocks), width)

    @contextmanager
    def generating(self, given: dict[str, Any]) -> Iterator[None]:
        if given.get("inputs_embeds") is not None:
            given = given | {"input_ids": None}
        self._begin(_mask(given, 0))
        self.in_generate = True
        try:
            yield
        finally:
            self.in_generate = False

    def label_cache(self, output: Any) -> None:
        """Its prompt goes with a cache, and with any copy of it."""
        for each in output.values() if isinstance(output, Mapping) else output:
            if hasattr(each, "get_seq_length"):
                setattr(each, PROMPT_MASK, self.mask)

    def _begin(self, mask: np.ndarray) -> None:
        columns = list(map(np.flatnonzero, mask))
        if not all(map(len, columns)):
            raise InputError("A prompt is empty.")
        placed = {size: [self.place(edit, size) for edit in self.edits] for size in set(map(len, columns))}
        self.mask, self.prompts = mask, [(own, placed[len(own)]) for own in columns]

    def rows(self, given: dict[str, Any]) -> dict[Site, Rows]:
        """For a call of the model with these arguments."""
        if (inputs := _inputs(given)) is None:
            return {}
        cache = given.get("cache", given.get("past_key_values"))
        past, (count, length) = 0 if cache is None else int(cache.get_seq_length()), inputs.shape[:2]
        if not self.in_generate:
            earlier = getattr(cache, PROMPT_MASK, None) if past else None
            self._begin(_mask(given, past) if earlier is None else earlier)
        found: dict[Site, Rows] = defaultdict(list)
        for number, edit in enumerate(self.edits):
            for part, first in enumerate(self.prompts[0][1][number]):
                rows = []
                for line in range(count):  # beams and samples of a prompt lie together
                    own, parts = self.prompts[line * len(self.prompts) // count]
                    columns = self._columns(parts[number][part], own, past, past + length)
                    rows += [line * length + columns - past] if len(columns) else []
                found[Site(edit.site, edit.layer)] += [(first, rows)] if rows else []
        return {site: own for site, own in found.items() if own}

    def _columns(self, edit: Edit, own: np.ndarray, start: int, stop: int) -> np.ndarray:
        if isinstance(edit.at, range):
            return np.arange(max(start, self.mask.shape[1]), stop)
        if start >= self.mask.shape[1]:
            return own[:0]
        wanted = own[edit.positions]
        columns = wanted[(wanted >= start) & (wanted < stop)]
        if 0 < len(columns) < len(wanted) and _joins_positions(edit):
            raise InputError(
                "This edit needs all of its positions in one pass, and the prompt comes in pieces."
            )
        return columns


def _joins_positions(edit: Edit) -> bool:
    return edit.operation == "swap" or np.ndim(edit.values) == 2


class _Pass:
    def __init__(self, rows: dict[Site, Rows]) -> None:
        self.sites = self.edited = rows

    def __call__(self, site: Site, values_nd: Tensor) -> Tensor:
        if site not in self.sites:
            return values_nd
        values_nd = values_nd.clone()
        for edit, rows in self.sites[site]:
            for some in rows if edit.function or _joins_positions(edit) else [np.concatenate(rows)]:
                chosen = to_device(some, values_nd.device)
                values_nd[chosen] = edited(values_nd[chosen], edit)
        return values_nd

    def for_head(self, final_nd: Tensor) -> None:
        return None
