"""Running many differently edited variants in one batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...schemas.edits import Edit
from ...schemas.sites import Site
from ...system.errors import ModelError
from ..model.adapters import Subject
from ..model.precision import replaced_forward
from .batches import Batch, make_batch
from .decoding import Continuations, Prompts
from .hooks import Stop, visiting

STREAM_OF = {"attn_out": "resid_mid", "mlp_out": "resid_post"}


@dataclass(frozen=True)
class Variant:
    """A prompt, its edits (already placed), and what to read afterwards."""

    tokens: np.ndarray
    edits: Sequence[Edit] = ()
    continuations: Continuations = ()
    read: Sequence[int] = ()
    """The tokens whose logits to return; for a toy model, the positions whose outputs."""

    @property
    def first_edited(self) -> int:
        return min((position for edit in self.edits for position in edit.positions), default=len(self.tokens))

    @property
    def unedited(self) -> tuple[Any, ...]:
        """Equal for variants that share a baseline."""
        return self.tokens.tobytes(), tuple(map(tuple, self.continuations)), tuple(self.read)


def edited(values_pd: Tensor, edit: Edit) -> Tensor:
    """A site's values at the edit's positions, after the edit."""
    dimensions = slice(None) if edit.dimensions is None else list(edit.dimensions)
    old, result = values_pd[:, dimensions], values_pd.clone()
    if edit.operation == "swap":
        result[:, dimensions] = old.flip(0)
        return result
    given = torch.tensor(edit.values).to(old)[..., dimensions]
    if edit.operation == "project":
        unit = given / given.norm(dim=-1, keepdim=True)
        given = old - (old * unit).sum(-1, keepdim=True) * unit
    result[:, dimensions] = old + given if edit.operation == "add" else given
    return result


@contextmanager
def _starting_at(subject: Subject, layer: int, batch: Batch, shared: bool) -> Iterator[None]:
    """Run the layers below `layer` once for each distinct prompt, and not for each variant."""
    distinct = {sequence.tobytes(): sequence for sequence in batch.sequences}
    base = make_batch(subject, list(distinct.values()), shared) if layer else batch
    if 1.5 * base.size > batch.size:
        yield
        return
    paths, sources = dict(zip(distinct, base.slots, strict=True)), np.zeros(batch.size, int)
    for sequence, slots in zip(batch.sequences, batch.slots, strict=True):
        sources[slots] = paths[sequence.tobytes()]
    seen: dict[str, Any] = {}

    def keep(_: Site, stream: Tensor, __: Tensor | None) -> None:
        seen["stream"] = stream[torch.from_numpy(sources)]
        raise Stop

    def skip(*args: Any, **kwargs: Any) -> Any:
        stream = args[0] if args else kwargs["hidden_states"]
        return (stream, *[None] * seen["extras"]) if seen["extras"] is not None else stream

    def inject(site: Site, stream: Tensor, _: Tensor | None) -> None:
        if site.name == "resid_pre":
            stream.copy_(seen["stream"])

    def note_shape(_: Any, __: Any, output: Any) -> None:
        seen["extras"] = None if isinstance(output, Tensor) else len(output) - 1

    with visiting(subject, [layer], keep), subject.blocks[0].register_forward_hook(note_shape):
        base.run()
    with ExitStack() as stack:
        for block in subject.blocks[:layer]:
            stack.enter_context(replaced_forward(block, skip))
        stack.enter_context(visiting(subject, [layer], inject))
        yield


def run_batch(subject: Subject, variants: Sequence[Variant], shared: bool) -> dict[str, Any]:
    """JSON: `outcomes` for the variants and then their baselines, and for each variant which is its baseline.

    A variant shares the slots of its baseline up to its first edit, and has its own from there on.
    """
    bases = {each.unedited: Variant(each.tokens, (), each.continuations, each.read) for each in variants}
    everything = [*variants, *bases.values()]
    forks = [
        (each.first_edited, i) if each.first_edited < len(each.tokens) else None
        for i, each in enumerate(everything)
    ]
    prompts = Prompts(
        subject,
        [each.tokens for each in everything],
        [each.continuations for each in everything],
        shared,
        forks,
    )
    batch = prompts.batch

    todo: dict[Site, list[tuple[Tensor, Edit]]] = defaultdict(list)
    # In a tree, a variant's continuations share its slots. In a plain batch each is a copy to edit too.
    for slots, owner in zip(batch.slots[: len(everything) if shared else None], prompts.owners, strict=False):
        for edit in sorted(everything[owner].edits, key=lambda edit: Site(edit.site, edit.layer).order):
            site = Site(STREAM_OF.get(edit.site, edit.site), edit.layer)
            todo[site].append((torch.from_numpy(slots[edit.positions]), edit))

    def apply(site: Site, stream: Tensor, before: Tensor | None) -> None:
        for slots, edit in todo.get(site, ()):
            if edit.site in STREAM_OF and before is not None:
                added = stream[slots] - before[slots]
                stream[slots] += edited(added, edit) - added
            else:
                stream[slots] = edited(stream[slots], edit)

    layers = sorted({site.layer for site in todo})
    with _starting_at(subject, min(layers, default=0), batch, shared), visiting(subject, layers, apply):
        outcomes = _toy_outcomes(batch, everything) if subject.is_toy else _outcomes(prompts, everything)
    places = {key: len(variants) + place for place, key in enumerate(bases)}
    return {"outcomes": outcomes, "bases": [places[each.unedited] for each in variants]}


def _toy_outcomes(batch: Batch, variants: Sequence[Variant]) -> list[dict[str, Any]]:
    outputs = _finite(batch.logits(np.arange(batch.size)))[:, 0].cpu().numpy()
    return [
        {"values": outputs[slots[list(each.read)]].tolist()}
        for slots, each in zip(batch.slots, variants, strict=True)
    ]


def _outcomes(prompts: Prompts, variants: Sequence[Variant]) -> list[dict[str, Any]]:
    scores = prompts.score()
    logits = scores.logits.float().cpu()
    tops, tokens = logits.max(-1)
    totals = _finite(logits.logsumexp(-1))
    return [
        {
            "values": logits[i, list(each.read)].tolist(),
            "logprobs": scores.logprobs[i],
            "greedy": scores.greedy[i],
            "top_token": int(tokens[i]),
            "top_logit": float(tops[i]),
            "top_logprob": float(tops[i] - totals[i]),
        }
        for i, each in enumerate(variants)
    ]


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ModelError("An edit made the model's output non-finite. Use smaller values or strengths.")
    return values
