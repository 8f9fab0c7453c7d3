"""A model that is loaded a layer at a time."""

import itertools
import os
import threading
import weakref

import pytest
import torch
from polars.testing import assert_frame_equal

from midstream.extract import extract, load_model
from midstream.extract.engine import batcher
from midstream.extract.engine.loaded_model import LoadedModel
from midstream.extract.model import cpu, loading, offloading
from midstream.extract.model.turns import take_turns, wait_for
from midstream.extract.pipeline.parts import Computation
from midstream.schemas import InputError, ModelError
from midstream.store import verify
from support import models
from support.cases import usually
from support.shrinking import tiny_model

SMALL = dict(sample=40, batch_tokens=64, device="cpu")
OPTIONS = {
    "halves": dict(dtype="bfloat16", sites="resid_post,z,neurons"),
    "patterns": dict(sites="pattern,z"),
    "generating": dict(generate=3),
    "one layer": dict(layers=1),
}


@pytest.fixture
def loads(monkeypatch):
    """The layers that are loaded for a run's parts, after its checks."""
    found, load, run = [], offloading.Layers._load, Computation.run
    monkeypatch.setattr(offloading.Layers, "_load", lambda self, n: (found.append(n), load(self, n)))
    monkeypatch.setattr(Computation, "run", lambda self: (found.clear(), run(self)))
    return found


def assert_same(found, expected, within=1e-5):
    assert found.id == expected.id and found.manifest.options == expected.manifest.options
    assert_frame_equal(found.examples, expected.examples, abs_tol=1e-4)
    for site in expected.manifest.sites:
        values = (each.activations(site.name, site.layer).values for each in (found, expected))
        assert models.error(*values) <= within, site


@pytest.mark.parametrize("family", usually(["llama", "gpt2", "mixtral", "stablelm"], list(models.CONFIGS)))
def test_it_gives_the_same_run_and_plain_transformers_numbers(family, tmp_path):
    folder = models.save(tmp_path / "m", family)
    found, expected = (
        extract(folder, out=tmp_path / str(on), offload=on, **SMALL).run() for on in (True, False)
    )
    assert_same(found, expected)
    assert found.manifest.files["readout.safetensors"] == expected.manifest.files["readout.safetensors"]
    models.assert_matches_plain(found, models.load(folder))


@pytest.mark.parametrize("case", usually(["halves"], list(OPTIONS)))
def test_other_options_give_the_same_bytes(case, tmp_path):
    folder = models.save(tmp_path / "m", "gpt2")
    runs = [
        extract(folder, out=tmp_path / str(on), offload=on, **SMALL, **OPTIONS[case]).run()
        for on in (True, False)
    ]
    assert runs[0].id == runs[1].id
    files = [{name: each for name, each in run.manifest.files.items() if "json" in name} for run in runs]
    assert files[0] == files[1] and "shards.json" in files[0]


def test_a_layer_is_loaded_once_for_many_batches_and_two_at_most_are_held(
    llama, loads, tmp_path, monkeypatch
):
    read, held, counts, threads = offloading.Layers._read, weakref.WeakSet(), [], set()
    compute = Computation._compute_batch

    def reading(self, layer):
        held.add((found := read(self, layer))[0].untyped_storage())
        counts.append(len(held))
        return found

    monkeypatch.setattr(offloading.Layers, "_read", reading)
    monkeypatch.setattr(
        Computation, "_compute_batch", lambda *args: (threads.add(threading.get_ident()), compute(*args))[1]
    )
    extract(llama, out=tmp_path / "s", offload=True, predict=False, **SMALL)
    assert loads == [0, 1, 2] and len(threads) > 2 and max(counts) == 2


def test_a_part_that_does_not_fit_goes_in_slices_and_those_are_halved(
    llama, loads, tmp_path, monkeypatch, capsys
):
    expected, compute = (
        extract(llama, out=tmp_path / "plain", predict=False, **SMALL).run(),
        Computation._compute_batch,
    )
    calls, held = itertools.count(), weakref.WeakSet()

    def failing(*args):
        assert not held, "the failed slice still has its memory"
        if next(calls) == 1:
            held.add(room := torch.empty(8).untyped_storage())
            raise torch.OutOfMemoryError(room.nbytes())
        return compute(*args)

    monkeypatch.setattr(Computation, "_compute_batch", failing)
    monkeypatch.setattr(batcher, "slice_tokens", lambda *_: 200)
    assert_same(extract(llama, out=tmp_path / "s", offload=True, predict=False, **SMALL).run(), expected)
    assert loads.count(2) > 1 and "halving slices" in capsys.readouterr().err


def test_a_part_with_some_texts_missing_from_the_spool_keeps_its_order(llama, tmp_path, monkeypatch):
    expected, run = extract(llama, out=tmp_path / "plain", generate=2, **SMALL).run(), Computation.run

    def losing_the_first(self):
        del self.spool.places[self.plan.order[0]]
        run(self)

    monkeypatch.setattr(Computation, "run", losing_the_first)
    assert_same(extract(llama, out=tmp_path / "s", generate=2, offload=True, **SMALL).run(), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("ranks", "packs"), [(1, True), (2, False)])
def test_weights_are_packed_only_if_every_rank_has_room_for_its_copy(ranks, packs, llama, monkeypatch):
    model = load_model(llama, device="cpu")
    size = sum(each.weight.nbytes for each in model.model.modules() if isinstance(each, torch.nn.Linear))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(cpu, "free_memory", lambda: 4 * size)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with model.running() as adapter, cpu.packed_linears(adapter):
        assert hasattr(adapter.head, cpu.PACKED) == packs


def test_an_interrupted_run_resumes_with_or_without_the_flag(llama, tmp_path, monkeypatch):
    options, compute = dict(part_rows=64, **SMALL), Computation._compute_batch

    def interrupted(self, delivery, *rest):
        if delivery.part.part == 1:
            raise KeyboardInterrupt
        return compute(self, delivery, *rest)

    expected = extract(llama, out=tmp_path / "plain", **options).run()
    for first in (True, False):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Computation, "_compute_batch", interrupted)
            extract(llama, out=tmp_path / str(first), offload=first, **options)
        store = extract(llama, out=tmp_path / str(first), offload=not first, **options)
        assert_same(store.run(), expected)
        assert verify(store).height == 1
    assert not [each for each in threading.enumerate() if each.name.startswith("midstream-pass")]


def test_a_checkpoint_that_is_saved_again_during_the_run_stops_it(tmp_path, monkeypatch):
    folder, run = models.save(tmp_path / "m"), Computation.run

    def saving(self):
        os.replace(
            models.save(tmp_path / "other", seed=1) / "model.safetensors", folder / "model.safetensors"
        )
        run(self)

    monkeypatch.setattr(Computation, "run", saving)
    with pytest.raises(ModelError, match="model.safetensors has changed"):
        extract(folder, out=tmp_path / "s", offload=True, **SMALL)


def test_a_model_that_would_not_fit_is_refused_with_the_flag_named(llama, tmp_path, monkeypatch):
    size = sum(weight.nbytes for weight in models.load(llama).parameters())
    monkeypatch.setattr(loading, "ALWAYS_FITS", 0)
    monkeypatch.setattr(loading, "most_memory", lambda: size - 1)
    with pytest.raises(ModelError, match="The weights of .* take .* offload=True"):
        extract(llama, out=tmp_path / "s", **SMALL)
    assert extract(llama, out=tmp_path / "s", offload=True, **SMALL).runs
    monkeypatch.setattr(loading, "most_memory", lambda: size)
    assert extract(llama, out=tmp_path / "t", **SMALL).runs


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt_oss", "float16"), ("deepseek_v3", "float32"), ("zamba2", "float32")]
)
def test_weights_that_stay_wide_lie_beside_buffers_or_are_shared_load_the_same(family, dtype, tmp_path):
    kinds = dict(layers_block_type=["mamba", "hybrid"] * 2, num_hidden_layers=4, hybrid_layer_ids=[1, 3])
    tiny_model(family, **kinds if family == "zamba2" else {}).save_pretrained(tmp_path)
    models.tokenizer().save_pretrained(tmp_path)
    one, other = (LoadedModel(loading.open_sources(tmp_path)[0], dtype, offload=on) for on in (True, False))
    assert one.weights_digest() == other.weights_digest()


def test_a_checkpoint_that_disagrees_with_its_config_is_refused(tmp_path):
    folder = models.save(tmp_path / "m")
    models.build(intermediate_size=64).config.save_pretrained(folder)
    with pytest.raises(ModelError, match=r"shape \[48, 32\], and its config needs \[64, 32\]"):
        extract(folder, out=tmp_path / "s", offload=True, **SMALL)


def test_a_model_with_no_weights_takes_its_own_code_from_the_revision(llama, monkeypatch):
    asked, source = [], loading.open_sources(llama, trust_remote_code=True)[0]
    source.revision, source.config.auto_map = "abc", {"AutoModelForCausalLM": "own.Model"}

    def fetch(*_, code_revision=None, **options):
        asked.append(code_revision)
        raise OSError("not here")

    monkeypatch.setattr("transformers.models.auto.auto_factory.get_class_from_dynamic_module", fetch)
    for options in (dict(offload=True), dict(random_seed=0)):
        with pytest.raises(ModelError, match="not here"):
            LoadedModel(source, **options).weights_digest()
    assert asked == ["abc", "abc"]


def test_a_thread_that_cannot_start_ends_the_others(monkeypatch):
    start, count = threading.Thread.start, itertools.count()
    monkeypatch.setattr(threading.Thread, "start", lambda self: 1 / 0 if next(count) else start(self))
    with pytest.raises(ZeroDivisionError):
        take_turns([list, list], print)


def test_what_has_no_checkpoint_to_read_is_refused(llama, tmp_path):
    for model, options, reason in [
        (models.build(), dict(tokenizer=models.tokenizer()), "name or folder"),
        (load_model(llama), {}, "name or folder"),
        (llama, dict(random_init=True), "random_init"),
        (llama, dict(device_map="auto"), "device_map"),
    ]:
        with pytest.raises(InputError, match=reason):
            extract(model, out=tmp_path / "s", offload=True, **options)


def test_passes_go_through_each_layer_in_order_and_come_round_together():
    events = []

    def call(name, layers):
        for layer in layers:
            wait_for(layer)
            events.append(name)
        return name

    paths = {"a": [0, 2, 0], "b": [0, 1, 2], "c": [1, 0]}
    assert take_turns([lambda each=each: call(*each) for each in paths.items()], events.append) == list(paths)
    assert events == [0, "a", "b", 1, "b", "c", 2, "a", "b", 0, "a", "c"]
