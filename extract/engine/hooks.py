"""The hooks that show each site to a visitor, and put what it returns in the site's place.

Nothing is changed in place, so gradients flow through an edit.
"""

import threading
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from ...schemas.sites import Site
from ..model.adapters import Adapter
from ..model.devices import to_device
from ..model.families import HeadInput, first_tensor


class Visitor(Protocol):
    """One forward pass. Values are (rows, width), with a row for each token of the pass.

    A pattern is (rows × keys, heads), and is only read.
    """

    @property
    def sites(self) -> Container[Site]:
        """Those that it reads or edits."""
        ...

    @property
    def edited(self) -> Container[Site]: ...

    def __call__(self, site: Site, values_nd: Tensor) -> Tensor:
        """The values to go on with: the very same tensor, unless they are edited."""
        ...

    def for_head(self, final_nd: Tensor) -> Tensor | None:
        """The rows to unembed, or None for those that the model would."""
        ...


class _Current(threading.local):
    visitor: Visitor | None = None


class Hooks:
    """With `exact`, `attn_out` and `mlp_out` are modules' outputs. Otherwise they are the stream's differences."""

    def __init__(self, adapter: Adapter, exact: bool, first: bool = False) -> None:
        """With `first`, other hooks on a block see its edited output. Otherwise these see what they return."""
        self.adapter, self.exact, self.first, self.current = adapter, exact, first, _Current()
        self.extra_outputs: int | None = None
        """How many things a block returns after the stream, or None if it returns the bare tensor."""
        self._attached = False

    @contextmanager
    def attached(self, layers: Iterable[int] | None = None) -> Iterator[None]:
        """Hold this while several threads run the model: torch's hooks cannot safely come and go then."""
        if self._attached:
            yield
            return
        with ExitStack() as stack:
            for layer in range(len(self.adapter.blocks)) if layers is None else layers:
                _Tap(self, layer).attach(stack)
            stack.enter_context(self.adapter.head.register_forward_pre_hook(self._gather))
            self._attached = True
            stack.callback(setattr, self, "_attached", False)
            yield

    @contextmanager
    def visiting(self, visitor: Visitor) -> Iterator[None]:
        """Show this thread's passes to `visitor`."""
        with self.attached():
            self.current.visitor = visitor
            try:
                yield
            finally:
                self.current.visitor = None

    def _gather(self, _: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
        visitor = self.current.visitor
        rows = visitor.for_head(_flat(args[0])) if visitor else None
        return None if rows is None else rows[None]


def _flat(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])


class _Tap(threading.local):
    """One block's hooks, with each thread's state between them.

    A block keeps its own `resid_mid` to add the MLP's output to, and no hook can replace that. So after an
    edit, the MLP is given the new one, and the block's output is summed afresh. In a parallel block the
    MLP never reads it. A watched block may do anything with `resid_mid`, so there an edit to it is made by
    changing what attention adds.
    """

    def __init__(self, hooks: Hooks, layer: int) -> None:
        self.hooks, self.block, self.layout = hooks, hooks.adapter.blocks[layer], hooks.adapter.layouts[layer]
        names = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
        self.pre, self.attn, self.mid, self.mlp, self.post = (Site(name, layer) for name in names)
        self.seen: dict[Site | str, Tensor] = {}

    def attach(self, stack: ExitStack) -> None:
        block, layout = self.block, self.layout
        stack.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True))
        for name, module in layout.outputs(block).items():
            stack.enter_context(module.register_forward_hook(partial(self._keep, Site(name, self.pre.layer))))
        if layout.watched and layout.attention and not layout.parallel:
            stack.enter_context(
                block.get_submodule(layout.attention).register_forward_hook(self._leave_attention)
            )
        elif not (layout.parallel or layout.watched):
            stack.enter_context(block.get_submodule(layout.mlp[0]).register_forward_pre_hook(self._enter_mlp))
        stack.enter_context(block.register_forward_hook(self._leave, prepend=self.hooks.first))
        self._attach_inside(stack)

    def _attach_inside(self, stack: ExitStack) -> None:
        inside, layer = self.hooks.adapter.inside(self.pre.layer), self.pre.layer
        for name, module in inside.projections.items():
            stack.enter_context(module.register_forward_pre_hook(partial(self._project, Site(name, layer))))
        for name, source in inside.inputs.items():
            hook = partial(self._head_input, Site(name, layer), source)
            stack.enter_context(source.module.register_forward_hook(hook))
        if inside.attention:
            stack.enter_context(
                inside.attention.register_forward_hook(partial(self._attend, Site("pattern", layer)))
            )

    def _wanting(self, site: Site) -> Visitor | None:
        visit = self.hooks.current.visitor
        return visit if visit and site in visit.sites else None

    def _project(self, site: Site, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if not (visit := self._wanting(site)):
            return None
        values = visit(site, own := _flat(args[0]))
        return None if values is own else (values.view_as(args[0]), *args[1:])

    def _head_input(self, site: Site, source: HeadInput, _: nn.Module, args: Any, output: Tensor) -> Any:
        """`k` and `v` are each head's own only while the model is `ungrouped`."""
        if not (visit := self._wanting(site)):
            return None
        columns = to_device(
            source.columns(site.name, self.hooks.adapter.inner, output.shape[-1]), output.device
        )
        values = visit(site, own := _flat(output)[:, columns])
        return None if values is own else _flat(output).index_copy(1, columns, values).view_as(output)

    def _attend(self, site: Site, _: nn.Module, args: Any, output: Any) -> None:
        if visit := self._wanting(site):
            visit(site, _flat(output[1].permute(0, 2, 3, 1)))

    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (visit := self.hooks.current.visitor):
            return None
        given = args[0] if args else kwargs["hidden_states"]
        before = visit(self.pre, own := _flat(given))
        self.seen = {self.pre: before}
        if not self.layout.attention:
            self.seen[self.attn] = before * 0
            before = self.seen["unedited"] = self._halfway(visit, before)
        if before is own:
            return None
        before = before.view_as(given)
        return ((before, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": before})

    def _keep(self, site: Site, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not (visit := self.hooks.current.visitor):
            return
        if site == self.attn and self.layout.parallel:
            needed = self._looks_inside(visit)
        else:
            summed_afresh = site == self.mlp and (self.attn in visit.edited or self.mid in visit.edited)
            needed = self.hooks.exact and (site in visit.sites or summed_afresh)
        if needed:  # the product is also a copy, which matters where a block adds to this in place
            self.seen[site] = _flat(first_tensor(output)) * self.layout.scale(self.block, site.name)

    def _leave_attention(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not ((visit := self.hooks.current.visitor) and self._looks_inside(visit)):
            return None
        added, scale = _flat(first_tensor(output)), self.layout.scale(self.block, self.attn.name)
        own = self.seen[self.pre].to(added.device) + added * scale
        middle = self.seen["unedited"] = self._halfway(visit, own)  # the block adds to this itself
        if middle is own:
            return None
        added = (added + (middle - own) / scale).view_as(first_tensor(output)).to(added.dtype)
        return added if isinstance(output, Tensor) else (added, *output[1:])

    def _enter_mlp(self, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if not (visit := self.hooks.current.visitor):
            return None
        middle = self._halfway(visit, own := _flat(args[0]))
        return None if middle is own else (middle.view_as(args[0]), *args[1:])

    def _halfway(self, visit: Visitor, own: Tensor) -> Tensor:
        middle = own
        if self.attn in visit.sites:
            before = self.seen[self.pre].to(own.device)
            added = self.seen[self.attn] if self.hooks.exact else own - before
            if (edited := visit(self.attn, added)) is not added:
                middle = before + edited
        self.seen["unedited"], self.seen[self.mid] = own, visit(self.mid, middle)
        return self.seen[self.mid]

    def _leave(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not (visit := self.hooks.current.visitor):
            return None
        self.hooks.extra_outputs = None if isinstance(output, Tensor) else len(output) - 1
        after = own = _flat(first_tensor(output))
        if self.layout.parallel and self._looks_inside(visit):
            self._halfway(visit, self.seen[self.pre].to(own.device) + self.seen[self.attn].to(own.device))
        seen, self.seen = self.seen, {}
        moved = seen.get(self.mid) is not seen.get("unedited")
        if moved or self.mlp in visit.sites:
            added = seen[self.mlp] if self.hooks.exact else own - seen["unedited"].to(own.device)
            if (edited := visit(self.mlp, added)) is not added or moved:
                after = seen[self.mid].to(own.device) + edited.to(own.device)
        if (after := visit(self.post, after)) is own:
            return None
        after = after.view_as(first_tensor(output))
        return after if isinstance(output, Tensor) else (after, *output[1:])

    def _looks_inside(self, visit: Visitor) -> bool:
        return any(site in visit.sites for site in (self.attn, self.mid, self.mlp))
