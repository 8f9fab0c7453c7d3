"""Finding the layout of a block of any family, from the values that its modules take and give."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .families import BlockLayout

TOLERANCE = 1e-3
DEPTH = 3
"""How far inside a block its modules are watched."""
MLP_NAME = re.compile(r"mlp|moe|ffn|feed_?forward|expert", re.IGNORECASE)


class NoLayout(Exception):
    """Says what a block does instead."""


class Event(NamedTuple):
    """A module has been given, or has given, something of the stream's size."""

    name: str
    is_output: bool
    values: Tensor


def watch(blocks: Sequence[nn.Module], size: int, run: Callable[[], object]) -> list[list[Event]]:
    """What happens in each block, in order. The block itself has the empty name."""
    events: list[list[Event]] = [[] for _ in blocks]

    def note(own: list[Event], name: str, is_output: bool, values: Sequence[Any]) -> None:
        first = next((each for each in values if isinstance(each, Tensor)), None)
        if first is not None and first.numel() == size and first.is_floating_point():
            own.append(Event(name, is_output, first.detach().cpu().double().flatten().clone()))

    def given(own: list[Event], name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        note(own, name, False, [*args, kwargs.get("hidden_states"), *kwargs.values()])

    def gave(own: list[Event], name: str, _: nn.Module, args: Any, output: Any) -> None:
        note(own, name, True, output[:1] if isinstance(output, tuple | list) else [output])

    with ExitStack() as stack:
        for block, own in zip(blocks, events, strict=True):
            for name, module in block.named_modules():
                if name.count(".") < DEPTH:
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(given, own, name), with_kwargs=True)
                    )
                    stack.enter_context(module.register_forward_hook(partial(gave, own, name)))
        run()
    return events


def _multiples(total: Tensor, parts: Sequence[Tensor], stream: Tensor) -> list[float] | None:
    """How much of each part makes the total, if any sum of them does. Rounding grows with the stream."""
    columns = torch.stack(list(parts), 1)
    found = torch.linalg.lstsq(columns, total[:, None], driver="gelsd", rcond=1e-5).solution[:, 0]
    if not (total - columns @ found).norm() <= TOLERANCE * (total.norm() + 1e-3 * stream.norm()):
        return None
    return [1.0 if abs(each - 1) < TOLERANCE else float(f"{each:.6g}") for each in found.tolist()]


def _same(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() <= 1e-6 * second.norm())


def find_layout(block: nn.Module, events: Sequence[Event]) -> BlockLayout:
    """Call it with what `watch` saw in float32."""
    ends = [each.values for each in events if not each.name]
    if len(ends) != 2:
        raise NoLayout(
            "runs more than once" if len(ends) > 2 else "does not take and give one stream of its width"
        )
    before, after = ends
    calls = [each.name for each in events if each.is_output]
    outputs = {
        place: each
        for place, each in enumerate(events)
        if each.is_output
        and each.name
        and calls.count(each.name) == 1
        and not _multiples(
            each.values, [before], before
        )  # as nothing is, and the norm of a normalised stream
    }

    def source(total: Tensor, start: int, stop: int) -> tuple[int, float] | None:
        """The last of some outputs of which the total is a multiple."""
        places = [place for place in outputs if start <= place < stop] if total.any() else []
        found = ((place, _multiples(total, [outputs[place].values], after)) for place in reversed(places))
        return next(((place, scales[0]) for place, scales in found if scales), None)

    layout = partial(BlockLayout, packs=False, watched=True)
    for place, event in enumerate(events):
        if event.is_output or _same(event.values, before):
            continue
        if attention := source(event.values - before, 0, place):  # a module is given resid_mid
            name, scale = events[attention[0]].name, attention[1]
            if mlp := source(after - event.values, place, len(events)):
                return layout(name, (events[mlp[0]].name,), scales=(scale, mlp[1]))
            later = [each.values for own, each in outputs.items() if own > place]
            parts = [each for each in later if not _same(each, after) and not _same(each, event.values)]
            if not (scales := _multiples(after, [event.values, *parts], after)):
                raise NoLayout("normalises or mixes the stream itself, and does not just add to it")
            rest = scales[0] != 1 or any("per_layer" in each.name for each in events)
            return layout(name, (), scales=(scale, 1.0), whole_mlp=not rest)

    def is_mlp(name: str) -> bool:
        called = name + type(block.get_submodule(name.partition(".")[0])).__name__
        return bool(MLP_NAME.search(called)) and "Attention" not in called

    if alone := source(after - before, 0, len(events)):
        name, scales = events[alone[0]].name, (alone[1], alone[1])
        return layout("", (name,), scales=scales) if is_mlp(name) else layout(name, (), scales=scales)
    latest = list(outputs.values())[::-1]
    for mlp in (each for each in latest if is_mlp(each.name)):
        for attention in (each for each in latest if not is_mlp(each.name)):
            if scales := _multiples(after - before, [attention.values, mlp.values], after):
                return layout(attention.name, (mlp.name,), parallel=True, scales=(scales[0], scales[1]))
    raise NoLayout("does not add the output of one attention module to its input")


def state_of(model: nn.Module) -> list[Any]:
    """It differs after a pass if a module keeps anything from it, and so cannot serve two threads."""
    return [
        (name, id(value), value._version if isinstance(value, Tensor) and not value.is_inference() else None)
        for module in model.modules()
        for name, value in (vars(module) | module._buffers).items()
    ]
