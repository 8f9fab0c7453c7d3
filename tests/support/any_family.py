"""A run and an edit of any model, held to plain transformers with no knowledge of its family."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from midstream.extract import extract
from midstream.intervene import run_edits
from midstream.schemas import Edit
from midstream.schemas.sites import Site

from . import models

PROMPTS = [
    "the capital is two ten six Paris 1 + 2 * 3",
    "the capital is two ten 4 / 5 =",
    "the capital is True",
    "six",
]
TOLERANCE = 1e-3


class Wrong(AssertionError):
    pass


def require_close(what, found, expected):
    if not (error := models.error(np.asarray(found), np.asarray(expected))) < TOLERANCE:
        raise Wrong(f"{what} is off by {error:.2g}")


def first_tensor(values):
    values = values if isinstance(values, tuple | list) else [values]
    return next((each for each in values if isinstance(each, torch.Tensor)), torch.zeros(0))


def blocks(model):
    count = model.config.get_text_config().num_hidden_layers
    lists = [
        each
        for name, each in model.named_modules()
        if isinstance(each, torch.nn.ModuleList) and "vis" not in name
    ]
    return max((each for each in lists if len(each) == count), key=lambda each: len(list(each.modules())))


@torch.no_grad()
def plain_pass(model, ids):
    """The logits; and for each layer, all that its modules took and gave, the block's own first and last."""
    seen, size = [[] for _ in blocks(model)], len(ids) * model.config.get_text_config().hidden_size

    def keep(own, values):
        if (tensor := first_tensor(values)).numel() == size:
            own.append(tensor.reshape(len(ids), -1).numpy().copy())

    with ExitStack() as stack:
        for block, own in zip(blocks(model), seen, strict=True):
            for module in block.modules():
                given = partial(lambda own, _, args, kwargs: keep(own, [*args, *kwargs.values()]), own)
                stack.enter_context(module.register_forward_pre_hook(given, with_kwargs=True))
                stack.enter_context(
                    module.register_forward_hook(partial(lambda own, _, a, out: keep(own, out), own))
                )
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy(), seen


def check_run(run, model):
    """Attention must have added something that a module gave, and `resid_mid` must be a value that the block held."""
    for example, ids in models.token_ids(run).items():
        logits, layers = plain_pass(model, ids)
        index = run.samples(where=f"example_id = {example}")
        for layer, seen in enumerate(layers):
            before, middle, after = (
                run.values(Site(f"resid_{name}", layer), index) for name in ("pre", "mid", "post")
            )
            require_close(f"resid_pre {layer}", before, seen[0])
            require_close(f"resid_post {layer}", after, seen[-1])
            held = [seen[0] + each for each in seen] if run.manifest.model.parallel else seen
            require_close(f"resid_mid {layer}", middle, min(held, key=partial(models.error, middle)))
        require_close("the readout", run.readout(after), logits)
        said = run.examples.filter(example_id=example).row(0, named=True)
        answer = run.tokenizer.encode(" sixth 12", add_special_tokens=False).ids
        scores = torch.from_numpy(plain_pass(model, ids + answer)[0]).log_softmax(-1)[len(ids) - 1 : -1]
        require_close(
            "answer_logprob", said["answer_logprob"], scores[range(len(answer)), answer].sum().item()
        )


@torch.no_grad()
def logits_with_added(model, ids, module, vector):
    """At the third token of a module's output."""

    def add(_, args, output):
        first_tensor(output).view(len(ids), -1)[2] += vector

    with module.register_forward_hook(add):
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].numpy()


@torch.no_grad()
def what_adds(model, ids, block, added):
    """The last module of a block whose one output is a multiple of `added`, with the factor."""
    found, calls = [], []

    def compare(module, args, output):
        calls.append(module)
        own = first_tensor(output).flatten().numpy()
        if own.size == added.size and own.any():
            factor = own @ added.ravel() / (own @ own)
            found.extend([(module, factor)] * bool(models.error(factor * own, added.ravel()) < TOLERANCE))

    with ExitStack() as stack:
        for module in block.modules():
            stack.enter_context(module.register_forward_hook(compare))
        model(input_ids=torch.tensor([ids]), use_cache=False)
    return [each for each in found if calls.count(each[0]) == 1][-1]


def check_edits(run, model, folder):
    """Several in one batch, so that the layers below them are skipped."""
    ids, index, last = models.token_ids(run)[0], run.samples(where="example_id = 0"), run.layers[-1]
    size = np.linalg.norm(run.values(Site("resid_post", 0), index)[2]) / run.width**0.5
    vector = size * torch.randn(run.width, generator=torch.Generator().manual_seed(0))
    expected = {("resid_post", last - 1): logits_with_added(model, ids, blocks(model)[last - 1], vector)}
    for layer in range(1, last):
        if (added := run.values(Site("attn_out", layer), index)).any():
            module, factor = what_adds(model, ids, blocks(model)[layer], added)
            expected["resid_mid", layer] = logits_with_added(model, ids, module, vector / factor)
    edits = [
        Edit(site=site, layer=layer, at=[2], operation="add", values=vector.numpy())
        for site, layer in expected
    ]
    found = run_edits(run, [(0, [edit]) for edit in edits], model=folder).values
    for (place, logits), own in zip(expected.items(), found, strict=True):
        require_close(f"an edit of {place}", own, logits)


def extract_and_check(model, folder):
    """Through a saved checkpoint, as a user's model would come."""
    model.save_pretrained(folder / "model")
    models.tokenizer().save_pretrained(folder / "model")
    prompts = {"prompt": PROMPTS, "answer": ["sixth 12"] * len(PROMPTS)}
    run = extract(folder / "model", prompts=prompts, answer_column="answer", out=folder / "store").run()
    check_run(run, model)
    check_edits(run, model, folder / "model")
    return run
