"""`editing`: edits around a user's own calls of a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...analyze.common.sources import require_same_model
from ...schemas.edits import Edit
from ...schemas.manifest import ModelId
from ...schemas.sites import Numbers
from ...system.errors import InputError
from .given import Given, sites_to_steer


@contextmanager
def editing(
    model: Any,
    *edits: Any,
    layer: int | None = None,
    layers: Numbers | None = None,
    site: str | None = None,
    strength: float | None = None,
    at: Any = None,
    other_model: bool = False,
) -> Iterator[Any]:
    """Within the block, every pass of `model` is edited, and after it the model is as it was.

    `model` is a transformers model, or what `load_model` returns; the block is given the former. Each of `edits`
    is an `Edit`, or a direction: a saved result, a file or a vector. The other arguments are for directions,
    which by default are added once, at all tokens. One from a model of another name needs `other_model`.
    """
    from ...extract.engine.live_edits import live_edits
    from ...extract.engine.loaded_model import LoadedModel, load_model

    if not isinstance(model, LoadedModel) and not hasattr(model, "generate"):
        raise InputError(
            f"This takes a language model, or what load_model returns, not {type(model).__name__}."
        )
    loaded, made = load_model(model), []
    if not loaded.source.kind.has_tokenizer:
        raise InputError("A toy model does not generate. Edit it with run_edits.")
    if all(isinstance(each, Edit) for each in edits) and any(
        each is not None for each in (layer, layers, site, strength, at)
    ):
        raise InputError("layer, layers, site, strength and at are for a direction. An Edit has its own.")
    shape = loaded.source.shape
    for each in edits:
        if isinstance(each, Edit):
            made.append(each.counted_from_0(shape.n_layers))
            continue
        if (given := Given.read(each)).model:
            ours = ModelId(name=loaded.source.name, revision=loaded.source.revision)
            require_same_model(given.name, given.model, ours, other_model)
        for place in sites_to_steer(given, site, layer, layers, shape.n_layers):
            values = given.at(place, shape.width) * (1 if strength is None else strength)
            where = "all" if at is None else at
            made.append(Edit(site=place.name, layer=place.layer, at=where, operation="add", values=values))
    with live_edits(loaded, made):
        yield loaded.model if model is loaded else model
