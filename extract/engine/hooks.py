"""Watching and changing the stream as a model runs."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ...schemas.sites import Site
from ..model.adapters import Subject
from ..model.families import first_tensor

Visitor = Callable[[Site, Tensor, Tensor | None], None]
"""Called with a `resid_*` site, the stream there as (slots, width), and the stream before the last
addition. Changing the stream in place changes what the model goes on with."""


class Stop(Exception):
    """Raised by a visitor that needs no later layer."""


@contextmanager
def visiting(subject: Subject, layers: Iterable[int], visit: Visitor) -> Iterator[None]:
    """Call `visit` at the three states of the stream in each of `layers`."""
    with ExitStack() as stack:
        for layer in layers:
            _Tap(subject, layer, visit).attach(stack)
        yield


def _flat(stream: Tensor) -> Tensor:
    return stream.view(-1, stream.shape[-1])


class _Tap(threading.local):
    """One block's hooks. They take the stream itself, since a module's output is often not what is added.

    A block keeps the very tensor that it gives its MLP path as the residual, so that an edit in place
    reaches both. In a parallel block no such tensor exists: it is made here, and an edit to it is added
    to the block's output. Each thread that runs the model has `streams` of its own.
    """

    def __init__(self, subject: Subject, layer: int, visit: Visitor) -> None:
        self.block, self.layout, self.layer, self.visit = subject.blocks[layer], subject.layout, layer, visit
        self.streams: list[Tensor] = []

    def attach(self, stack: ExitStack) -> None:
        block, layout = self.block, self.layout
        stack.enter_context(block.register_forward_pre_hook(self._before, with_kwargs=True))
        if layout.attention:
            stack.enter_context(block.get_submodule(layout.attention).register_forward_hook(self._attended))
        else:
            stack.enter_context(block.get_submodule(layout.mlp[0]).register_forward_pre_hook(self._middle))
        stack.enter_context(block.register_forward_hook(self._after))

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.streams = [_flat(args[0] if args else kwargs["hidden_states"])]
        self.visit(Site("resid_pre", self.layer), self.streams[0], None)

    def _middle(self, _: nn.Module | None, args: tuple[Any, ...]) -> None:
        self.streams.append(_flat(args[0]))
        self.visit(Site("resid_mid", self.layer), self.streams[1], self.streams[0].to(args[0].device))

    def _attended(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        added = _flat(first_tensor(output))
        unedited = self.streams[0].to(added.device) + added
        self._middle(None, (unedited.clone(),))
        self.streams.append(self.streams[1] - unedited)

    def _after(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        stream, (_before, middle, *edit), self.streams = _flat(first_tensor(output)), self.streams, []
        if edit:
            stream += edit[0].to(stream.device)
        self.visit(Site("resid_post", self.layer), stream, middle.to(stream.device))
