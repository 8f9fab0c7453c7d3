"""What only a GPU can show. These need no network, and only the libraries that extraction needs."""

import numpy as np
import pytest
import torch

from midstream.extract import extract, train
from midstream.extract.pipeline import parts
from midstream.intervene import run_edits
from midstream.schemas import Edit
from support import every_command, models
from support.files import contents

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
OPTIONS = dict(sample=200, part_rows=128, at="all,mean")


@pytest.mark.parametrize(("dtype", "within"), [("float32", 1e-5), ("bfloat16", 0.06), ("float16", 0.01)])
@pytest.mark.parametrize("spread", [None, "auto"])
def test_a_gpu_stores_and_edits_as_a_cpu_does(dtype, within, spread, llama, tmp_path):
    cpu = extract(llama, out=tmp_path / "cpu", device="cpu", **OPTIONS).run()
    gpu = extract(llama, out=tmp_path / "gpu", dtype=dtype, device_map=spread, **OPTIONS).run()
    assert gpu.manifest.device == "cuda" and gpu.manifest.shared
    for at in (None, "mean"):
        assert models.error(*(run.activations("resid_post", 2, at=at).values for run in (gpu, cpu))) < within
    edit = Edit(site="mlp_out", layer=1, at="op1", operation="add", values=np.arange(32.0))
    variants = [(example, [edit]) for example in cpu.examples["example_id"][:20]]
    found, expected = run_edits(gpu, variants), run_edits(cpu, variants, device="cpu")
    assert models.error(found.values, expected.values) < within


@pytest.mark.parametrize("device_map", [None, "auto"])
def test_every_command_gives_the_cpus_numbers_though_tf32_is_on(device_map, llama, tmp_path):
    expected = every_command.results(llama, tmp_path / "cpu", "cpu")
    torch.set_float32_matmul_precision("high")
    try:
        found = every_command.results(llama, tmp_path / "gpu", device_map=device_map)
    finally:
        torch.set_float32_matmul_precision("highest")
    every_command.assert_same(found, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_prompt_with_grouped_queries_never_has_all_its_scores_held(dtype, tmp_path):
    length, heads = 8192, 4
    folder = models.save(tmp_path / "long", hidden_size=256, max_position_embeddings=length)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    extract(folder, prompts=["1" * length], out=tmp_path / "s", dtype=dtype, at="last", predict=False)
    assert torch.cuda.max_memory_allocated() - before < heads * length**2 * 4 / 2


def test_a_repair_on_a_gpu_gives_the_same_bytes(llama, tmp_path):
    extract(llama, out=tmp_path / "s", dtype="bfloat16", **OPTIONS)
    whole = contents(tmp_path / "s")
    next(tmp_path.glob("s/runs/*/*/activations/resid_mid_1/c.3.0")).unlink()
    extract(llama, out=tmp_path / "s", dtype="bfloat16", **OPTIONS)
    assert contents(tmp_path / "s") == whole


def test_a_gpu_that_really_runs_out_of_memory_goes_on_with_less(tmp_path, capsys):
    model = models.build(intermediate_size=2**15)
    folder = tmp_path / "wide"
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 7e8) / torch.cuda.mem_get_info()[1]
    )
    try:
        run = extract(folder, out=tmp_path / "s", sample=2000, part_rows=4096, layers="0").run()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in capsys.readouterr().err
    example, ids = next(iter(models.token_ids(run).items()))
    found = run.activations("resid_post", 0, where=f"example_id = {example}").values
    assert models.error(found, models.plain_sites(model, ids)[0]["resid_post", 0]) < 1e-4


def test_a_gpu_trains_as_a_cpu_does(tmp_path):
    gpu, cpu = (
        train(out=tmp_path / device, depths=2, widths=8, steps=40, device=device)["mse"][0]
        for device in ("cuda", "cpu")
    )
    assert gpu == pytest.approx(cpu, rel=0.01)


def test_without_predictions_the_launching_thread_never_waits_for_the_gpu(llama, tmp_path, monkeypatch):
    real = parts.Computation._compute_part

    def forbidding_waits(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return real(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(parts.Computation, "_compute_part", forbidding_waits)
    for run, task in (
        ("packed", dict(sample=200, shots=1)),
        ("chain", dict(prompts=["1 2", "1 2 3", "1 2 3 4"])),
        ("plain", dict(prompts=[f"{n} is" for n in range(10)])),
    ):
        found = extract(llama, out=tmp_path / "s", run=run, at="all,mean", predict=False, **task).run()
        models.assert_matches_plain(found, models.load(llama))
