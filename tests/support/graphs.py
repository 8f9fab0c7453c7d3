"""A model's graph of edges, run the slow and obvious way: plain transformers, a head at a time."""

from contextlib import ExitStack

import torch

from . import models

SPLIT = {name: f"self_attn.{name}_proj" for name in "qkv"}
PARTS = {
    # What gives q, k and v; what takes z; any norm after that; and the MLP's modules.
    "llama": (SPLIT, "self_attn.o_proj", None, "post_attention_layernorm mlp"),
    "gpt2": (dict.fromkeys("qkv", "attn.c_attn"), "attn.c_proj", None, "ln_2 mlp"),
    "gpt_neox": (
        dict.fromkeys("qkv", "attention.query_key_value"),
        "attention.dense",
        None,
        "post_attention_layernorm mlp",
    ),
    "gemma2": (
        SPLIT,
        "self_attn.o_proj",
        "post_attention_layernorm",
        "pre_feedforward_layernorm mlp post_feedforward_layernorm",
    ),
    "olmo2": (SPLIT, "self_attn.o_proj", "post_attention_layernorm", "mlp post_feedforward_layernorm"),
}
HEADS, SIZE = 4, 8
FUSED = {"gpt2": torch.arange(96) // 32, "gpt_neox": torch.arange(96) // SIZE % 3}
"""For each column, whether it is of q, k or v."""


def whole(destination, outputs):
    return sum(outputs.values())


class PlainGraph:
    def __init__(self, family):
        self.family, self.model = family, models.build(family).requires_grad_(False)
        self.blocks = models.blocks(self.model)

    def embedding(self, ids):
        return self._calls(ids)[0][0][0]

    def _calls(self, ids):
        calls = []
        with ExitStack() as stack:
            for block in self.blocks:
                keep = block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
                stack.enter_context(keep)
            self.model(torch.tensor([ids]), use_cache=False)
        return calls

    def run(self, ids, read=whole, embedding=None):
        """The logits, and each source's output. `read` makes a destination's input from the outputs before it."""
        outputs = {"embed": self.embedding(ids) if embedding is None else embedding}
        _, projection, norm, mlp = PARTS[self.family]
        for layer, (block, call) in enumerate(zip(self.blocks, self._calls(ids), strict=True)):
            before, heads = dict(outputs), []
            for head in range(HEADS):
                z = self._z(block, call, {name: read(f"{layer}.{head}:{name}", before) for name in "qkv"})
                project = block.get_submodule(projection)
                own = project(z * (torch.arange(HEADS * SIZE) // SIZE == head))
                heads.append(own - project(0 * z) * (1 - 1 / HEADS))
            scale = block.get_submodule(norm)(sum(heads)) / sum(heads) if norm else 1
            outputs |= {f"{layer}.{head}": scale * each for head, each in enumerate(heads)}
            stream = read(f"mlp{layer}", before if self.family == "gpt_neox" else outputs)
            for name in mlp.split():
                stream = block.get_submodule(name)(stream)
            outputs[f"mlp{layer}"] = stream
        final = read("logits", outputs)
        with self.blocks[-1].register_forward_hook(lambda *_: final):
            return self.model(torch.tensor([ids]), use_cache=False).logits[0], outputs

    def _z(self, block, call, inputs):
        """That of all heads, if all took their q, k and v from these inputs."""
        (_, *args), kwargs = call
        givers, projection, *_ = PARTS[self.family]
        given, seen = {}, []
        for name, path in givers.items():
            with block.get_submodule(path).register_forward_hook(lambda *hooked: seen.append(hooked[2])):
                block(inputs[name], *args, **kwargs)
            own = seen.pop() * (FUSED[self.family] == "qkv".index(name) if self.family in FUSED else 1)
            given[path] = given.get(path, 0) + own
        with ExitStack() as stack:
            for path, values in given.items():
                stack.enter_context(block.get_submodule(path).register_forward_hook(lambda *_, v=values: v))
            taker = block.get_submodule(projection)
            stack.enter_context(taker.register_forward_pre_hook(lambda _, taken: seen.append(taken[0])))
            block(inputs["q"], *args, **kwargs)
        return seen.pop()

    def circuit(self, clean, corrupted, weight):
        """The logits when each edge is `weight(source, destination)` of the way from corrupted to clean."""
        others = self.run(corrupted)[1]

        def read(destination, outputs):
            changes = (weight(name, destination) * (each - others[name]) for name, each in outputs.items())
            return sum(others[name] for name in outputs) + sum(changes)

        return self.run(clean, read)[0]

    def scores(self, clean, corrupted, metric, shares):
        """For each edge, its source's change times the mean gradient at its destination."""
        (_, ours), (_, theirs), scores = self.run(clean), self.run(corrupted), {}
        for share in shares:
            leaves = {}

            def read(destination, outputs, leaves=leaves):
                leaves[destination] = torch.zeros_like(outputs["embed"], requires_grad=True), list(outputs)
                return sum(outputs.values()) + leaves[destination][0]

            metric(self.run(clean, read, theirs["embed"].lerp(ours["embed"], share))[0]).backward()
            for destination, (leaf, sources) in leaves.items():
                for source in sources:
                    product = float(((ours[source] - theirs[source]) * leaf.grad).sum()) / len(shares)
                    scores[source, destination] = scores.get((source, destination), 0) + product
        return scores
