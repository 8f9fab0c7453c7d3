"""Every command that runs a model, on the stand-in devices, against the CPU's numbers."""

import inspect
from functools import partial

import pytest
import torch

from midstream.cli.commands import COMMANDS
from midstream.extract import extract
from midstream.extract.pipeline import writer_pool
from midstream.extract.toys import grid
from midstream.schemas.examples import Verdict
from midstream.store import open_store
from midstream.studies import study_precedence, study_regression
from midstream.studies.papers import precedence, regression
from midstream.tasks.arithmetic import Arithmetic
from support import every_command, models, stand_in
from support.cases import usually
from support.every_command import assert_same
from support.stand_in import apart, state

pytestmark = pytest.mark.slow
STUDIES = {"study precedence", "study regression"}


@pytest.fixture(scope="module")
def on_cpu(llama, tmp_path_factory):
    return every_command.results(llama, tmp_path_factory.mktemp("cpu"), "cpu")


@pytest.fixture(scope="module")
def toys_on_cpu(tmp_path_factory):
    return every_command.toy_results(tmp_path_factory.mktemp("toys"), "cpu")


def test_no_command_that_takes_a_device_is_left_out(on_cpu, toys_on_cpu):
    wanted = {each.name for each in COMMANDS if "device" in inspect.signature(each.function).parameters}
    assert wanted <= {*on_cpu, *toys_on_cpu, *STUDIES}


@pytest.mark.parametrize("device_map", usually(["auto"], [None, "auto"]))
@apart
def test_a_language_model_gives_the_cpus_numbers(device_map, llama, on_cpu, tmp_path):
    assert_same(every_command.results(llama, tmp_path, device_map=device_map), on_cpu)
    assert {run.manifest.device for run in open_store(tmp_path / "s").all_runs()} == {"xg"}
    assert bool(state.peak[1]) == bool(device_map)


@apart
def test_a_toy_gives_the_cpus_numbers(toys_on_cpu, tmp_path):
    start = grid._start_worker
    grid._start_worker = partial(stand_in.install_then, start.__module__, start.__name__)
    assert_same(every_command.toy_results(tmp_path), toys_on_cpu)
    assert state.peak[0]


@pytest.mark.thorough
@apart
def test_the_studies_give_the_cpus_numbers(llama, tmp_path):
    precedence.ENOUGH_CORRECT, Arithmetic.judge = 0, staticmethod(lambda *_: Verdict("0", True))
    precedence.PAPER_PROMPTS = precedence.PAPER_PROMPTS[:1]
    precedence.probe = precedence.umap = precedence.lens = lambda *_, **__: None  # these run no model
    precedence.write_report = regression.write_report = lambda *_, **__: None
    found = {}
    for device in ("cpu", "xg:0"):
        out = tmp_path / device[:2]
        study_precedence(llama, out=out, sample=60, device=device)
        grid = dict(models=tmp_path / "toys", depths=1, widths=4, steps=5, sample=regression.MIN_SAMPLE)
        study_regression(out=out, device=device, **grid)
        tables = ("swap_results", "order_heads_results", "regression_models")
        query = "select * exclude (analysis_id) from {} order by all"
        found[device] = {name: [open_store(out).sql(query.format(name))] for name in tables}
    # Rounding can move one of a p-value's 200 draws across the edge of a tie.
    p_values = [each["order_heads_results"][0].drop_in_place("p_value") for each in found.values()]
    assert p_values[0].to_list() == pytest.approx(p_values[1].to_list(), abs=1.5 / 200)
    assert_same(found["xg:0"], found["cpu"], within=1e-3)
    assert state.peak[0]


@pytest.mark.parametrize(
    "family", usually(["gpt2", "bloom"], ["gpt2", "gemma2", "mixtral", "bloom", "stablelm"])
)
@apart
def test_other_families_give_plain_transformers_numbers_when_spread(family, tmp_path):
    folder = models.save(tmp_path / "model", family)
    run = extract(folder, out=tmp_path / "s", sample=6, shots=1, device_map="auto").run()
    assert state.peak[1] and run.manifest.shared == (family != "bloom")
    models.assert_matches_plain(run, models.load(folder))


@apart
def test_an_offloaded_model_holds_less_of_the_device_and_gives_plain_transformers_numbers(tmp_path):
    folder = models.save(tmp_path / "model", num_hidden_layers=4, hidden_size=512)
    writer_pool.GPU_BUFFER_BYTES = 2**16
    run = extract(folder, out=tmp_path / "s", sample=6, batch_tokens=32, predict=False, offload=True).run()
    assert run.manifest.device == "xg"
    assert 0 < state.peak[0] < sum(weight.nbytes for weight in models.load(folder).parameters()) * 0.7, (
        state.peak
    )
    models.assert_matches_plain(run, models.load(folder))


@apart
def test_the_stand_in_refuses_what_a_gpu_refuses():
    ones = torch.ones(2, device="xg:0")
    for fault in (lambda: ones + torch.ones(2), lambda: ones + ones.to("xg:1"), ones.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            fault()
    state.limit = 1000
    with pytest.raises(torch.OutOfMemoryError):
        ones.repeat(200)
