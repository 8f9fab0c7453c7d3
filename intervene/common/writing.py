"""Generating with a run's model, so that a kill costs one batch."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...extract.engine.batcher import fitting_tokens
from ...extract.engine.decoding import stop_notes
from ...extract.engine.editor import Editor
from ...extract.engine.generation import Generator, Request, default_batch_size
from ...extract.engine.variants import Variant, digest_variants
from ...extract.model.cpu import packed_linears
from ...schemas.sampling import Sampling
from ...schemas.vocabulary import spell_out
from ...system.inputs import remark
from ...system.terminal import progress


class Written(NamedTuple):
    tokens: list[int]
    text: str
    """Without the token that ends it."""
    stopped: str


def write(
    editor: Editor, requests: Sequence[Request], sampling: Sampling, batch_size: int | None
) -> list[Written]:
    adapter, limits, found = editor.engine.adapter, editor.loaded.limits, []
    size = batch_size or default_batch_size(adapter)
    with progress("Generating", len(requests)) as advance, packed_linears(adapter):
        generator = Generator(
            editor.engine, limits, sampling, fitting_tokens(adapter), advance, editor.make_room
        )
        for start in range(0, len(requests), size):
            some = requests[start : start + size]
            variants = [Variant(each.tokens, each.edits) for each in some]
            key = digest_variants(variants, [sampling, [each.seed for each in some]])
            found += editor.recall(key, partial(generator.run, some))
    written = []
    for request, new in zip(requests, found, strict=True):
        stopped = str(limits.stopped(new, len(request.tokens), sampling.max_new_tokens))
        text = "".join(spell_out(editor.run.tokenizer, new[:-1] if stopped == "end" else new))
        written.append(Written(new, text, stopped))
    counts = Counter(each.stopped for each in written if each.stopped == "context")
    for text in stop_notes(counts, len(written), sampling.max_new_tokens, limits):
        remark(text)
    return written
