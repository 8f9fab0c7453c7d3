"""Long documents, and corpora that go through the disk."""

import datasets
import numpy as np
import polars as pl
import pytest
import torch

from midstream.extract import extract
from midstream.extract.engine import batches
from midstream.extract.model import self_checks
from midstream.extract.pipeline import building, plan, tables
from midstream.schemas import InputError, ModelError
from midstream.store import label
from midstream.system import shelf
from midstream.tasks.readers import streams
from support import models

TEXTS = [" ".join(map(str, np.random.default_rng(n).integers(3, size=1 + n % 23))) for n in range(60)]
TABLE = pl.DataFrame({"text": TEXTS, "topic": np.arange(60) % 4})


def test_a_stream_through_the_disk_gives_the_run_that_a_table_does(llama, tmp_path, monkeypatch):
    held = extract(llama, prompts=TABLE, out=tmp_path / "held", run="a", predict=False).run()
    for module, name, value in (
        (shelf, "IN_MEMORY", 64),
        (streams, "STREAM_BATCH", 7),
        (streams, "SEEN", 10),
        (building, "BATCH_EXAMPLES", 11),
        (plan, "SORTED_AT_ONCE", 100),
        (tables, "TOKENS_PER_GROUP", 150),
    ):
        monkeypatch.setattr(module, name, value)
    stream = datasets.Dataset.from_polars(TABLE).to_iterable_dataset()
    run = extract(llama, prompts=stream, out=tmp_path / "streamed", run="a", predict=False).run()
    assert run.id == held.id and run.tokens.equals(held.tokens) and run.examples.equals(held.examples)
    prefixes = {tuple(ids[: end + 1]) for ids in models.token_ids(run).values() for end in range(len(ids))}
    assert run.manifest.layout.n_rows == len(prefixes)
    models.assert_matches_plain(run, models.load(llama))


@pytest.mark.parametrize("bos", [False, True])
def test_windows_hold_every_token_of_each_document_once(bos, llama, tmp_path):
    run = extract(llama, prompts=TABLE, out=tmp_path / "s", window=8, bos=bos, predict=False).run()
    ids, tokenizer = models.token_ids(run), models.tokenizer()
    for (document,), windows in run.examples.group_by("document_id"):
        own = [ids[each] for each in windows["example_id"]]
        assert all(len(each) == 8 for each in own[:-1]) and windows["window"].to_list() == list(
            range(len(own))
        )
        assert all((each[0] == tokenizer.bos_token_id) == bos for each in own)
        whole = tokenizer.encode(TEXTS[document], add_special_tokens=False)
        assert [token for each in own for token in each[bos:]] == whole
        assert "".join(windows["prompt"]) == TEXTS[document] and set(windows["topic"]) == {document % 4}
    assert run.manifest.task.groups == {"*": "document_id"}
    models.assert_matches_plain(run, models.load(llama))


def test_a_label_of_a_document_goes_to_each_of_its_windows(llama, tmp_path):
    store = extract(llama, prompts=TABLE, out=tmp_path / "s", window=8, predict=False)
    more = TABLE.select("text", document_id=pl.int_range(60), later=pl.int_range(60) * 7)
    with pytest.raises(InputError, match="is that of example"):
        label(store.run(), source=more.with_columns(pl.col("text").reverse()), key="document_id")
    label(store.run(), source=more, key="document_id")
    assert store.sql("select bool_and(later = 7 * document_id), count(*) > 60 from examples").row(0) == (1, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": 0}, "at least 1"),
        ({"window": 10**6}, "at most the model's context"),
        ({"window": 1, "bos": True}, "no room"),
        ({"window": 8, "truncate": True}, "cannot go with truncate=True"),
        ({"window": 8, "prompts": None}, "cuts the texts of prompts="),
    ],
)
def test_a_window_that_means_nothing_is_refused(options, words, llama, tmp_path):
    with pytest.raises(InputError, match=words):
        extract(llama, out=tmp_path / "s", **{"prompts": TABLE} | options)


@pytest.fixture
def long_prompts(monkeypatch):
    for name, value in (("IN_FLOAT32", 6), ("FIRST_LAYERS", 1), ("MOST_UNSHARED", 20)):
        monkeypatch.setattr(self_checks, name, value)


def test_no_mask_is_as_long_as_a_long_prompt(llama, tmp_path, long_prompts, monkeypatch):
    sizes, real = [], batches.TreeBatch._mask
    monkeypatch.setattr(
        batches.TreeBatch, "_mask", lambda *args: (sizes.append(len(args[2])), real(*args))[1]
    )
    run = extract(llama, prompts=["1 2", "1 3", "4 5 " * 50], out=tmp_path / "s", predict=False).run()
    assert run.manifest.shared and max(sizes) < 40 < run.tokens["position"].max()
    models.assert_matches_plain(run, models.load(llama))


def test_looking_ahead_only_in_a_long_prompt_is_refused(tmp_path, long_prompts):
    model = models.build()
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: out * (1 + (out.shape[1] > 30)))
    with pytest.raises(ModelError, match="depend on later tokens"):
        extract(model, tokenizer=models.tokenizer(), prompts=["4 5 " * 10], out=tmp_path / "s")


def test_a_mask_that_is_wrong_only_far_into_a_prompt_is_found(tmp_path, long_prompts, monkeypatch):
    monkeypatch.setattr(self_checks, "IN_FLOAT32", 2)
    monkeypatch.setattr(batches, "sliding_window", lambda config: None)
    folder = models.save(tmp_path / "model", "gemma2")
    run = extract(folder, out=tmp_path / "s", sample=8, shots=1).run()
    assert not run.manifest.shared


def test_running_out_of_memory_in_a_check_is_no_traceback(tmp_path):
    model = models.build()
    model.model.norm.register_forward_hook(lambda *_: torch.empty(2**55))
    with pytest.raises(ModelError, match="Out of memory on cpu.*window="):
        extract(model, tokenizer=models.tokenizer(), sample=4, out=tmp_path / "s")
