"""One short pass over a model of a family that is not listed, to learn how it is built."""

import torch

from ...system.errors import ModelError, first_line
from .adapters import Adapter
from .devices import is_out_of_memory, to_device
from .families import first_tensor, logit_adjustments
from .precision import in_float32
from .watching import NoLayout, find_layout, state_of, watch

TOKENS = 7


def survey(adapter: Adapter) -> None:
    """Fill in what the adapter lacks. The self-checks then say whether it is right."""
    inputs, refusal = (
        to_device(adapter.fixed_inputs(TOKENS)[None], adapter.device),
        f"This {adapter.family} model",
    )
    size, logits = TOKENS * adapter.config.hidden_size, []
    if adapter.width != adapter.config.hidden_size:
        raise ModelError(
            f"{refusal} is not supported: its head does not read the stream, which has another width."
        )
    with in_float32(adapter.model):
        try:
            events = watch(adapter.blocks, size, lambda: logits.append(adapter.forward(inputs)))
            state = state_of(adapter.model)
            adapter.forward(inputs[:, :2])
        except Exception as error:  # a model can raise anything
            if is_out_of_memory(error):
                raise
            raise ModelError(f"{refusal} does not run on tokens alone: {first_line(error)}") from error
        adapter.stateless = state_of(adapter.model) == state
        for layer, (block, seen) in enumerate(zip(adapter.blocks, events, strict=True)):
            if not all(each.values.isfinite().all() for each in seen if not each.name):
                raise ModelError(
                    f"{refusal} gives non-finite activations in layer {layer}. Its weights may be damaged."
                )
            try:
                adapter.layouts.append(find_layout(block, seen))
            except NoLayout as reason:
                raise ModelError(f"{refusal} is not supported: its layer {layer} {reason}.") from None
        final = events[-1][-1].values.float().view(1, TOKENS, -1).to(adapter.head.weight.device)
        plain = adapter.head(first_tensor(adapter.norm(final)) if adapter.norm else final)[0]
    if plain.shape == logits[0].shape and not logit_adjustments(adapter.config)["soft_cap"]:
        scale = torch.dot(plain.flatten(), logits[0].flatten().to(plain)) / plain.square().sum()
        adapter.logit_scale = float(f"{scale:.5g}")
