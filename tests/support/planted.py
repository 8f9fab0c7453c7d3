"""Runs whose activations are planted: each prompt is one token, whose embedding is the vector to probe."""

import numpy as np
import polars as pl
import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from midstream.extract import extract

from . import models

SITE = dict(sites="resid_pre", layers=0)


def planted(out, values, rows=None, run="planted", alter=None, sites=None, **labels):
    """`resid_pre` of layer 0 is `values[rows]`."""
    rows = np.arange(len(values)) if rows is None else rows
    raw = Tokenizer(WordLevel({"a": 0, "?": 1} | {f"t{i}": i + 2 for i in range(len(values))}, unk_token="?"))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = models.build(vocab_size=len(values) + 2, hidden_size=values.shape[1], num_hidden_layers=1)
    model.model.embed_tokens.weight.data[2:] = torch.tensor(values)
    if alter:
        alter(model)
    frame = pl.DataFrame({"prompt": [f"t{row}" for row in rows], **labels})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=raw)
    return extract(
        model, tokenizer=tokenizer, prompts=frame, out=out, run=run, predict=False, sites=sites
    ).run()
