"""Training a grid of toy transformers on every core, or on the GPU."""

import itertools
import os
import signal
import tempfile
import time
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated, Any

import psutil
import torch
from filelock import FileLock

from ...schemas import options as o
from ...schemas.options import Flag, require_sound
from ...schemas.sites import parse_numbers
from ...system.errors import InputError, ModelError, require_at_least, require_choice
from ...system.terminal import format_seconds, progress, say
from ..model.devices import choose_device, launch_rank
from ..model.numerics import fixed_numerics
from .trainer import PRESETS, Recipe, finished, fit, resumed

if TYPE_CHECKING:
    import polars as pl

Shape = dict[str, int]
POLL_SECONDS = 0.5


def train(
    *,
    out: Annotated[str | Path, Flag("The folder for the checkpoints.", "DIR")],
    preset: o.Preset = "quick",
    depths: o.Depths = "1-5",
    widths: o.Widths = "2,4,8,16,32",
    seeds: o.Seeds = "0",
    steps: o.Steps = None,
    device: o.Device = None,
) -> "pl.DataFrame":
    """Train a toy transformer for each depth, width and seed, each into a folder of `out`.

    Finished models are kept and unfinished ones resume. Returns a row for each model, with its held-out
    `mse` (leaving out each sequence's first prediction), which is null if its training diverged.
    """
    require_sound(train, locals())
    import polars as pl

    recipe, grid = choose_recipe(preset, steps), grid_of(Path(out), depths, widths, seeds)
    if Path(out).is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    records = {folder: finished(folder, recipe) for folder in grid}
    if todo := {folder: shape for folder, shape in grid.items() if records[folder] is None}:
        records |= _train_all(todo, recipe, str(choose_device(device)))
    lines = []
    for folder, shape in grid.items():
        record = records[folder] or {}
        if "diverged_at" in record:
            say(f"{folder.name} diverged at step {record['diverged_at']:,}, and has no checkpoint.")
        lines.append(
            {"model": folder.name, **shape, "mse": record.get("mse"), "diverged": "mse" not in record}
        )
    return pl.DataFrame(lines, schema_overrides={"mse": pl.Float64})


def choose_recipe(preset: str, steps: int | None) -> Recipe:
    require_choice("preset", preset, PRESETS)
    require_at_least(1, steps=steps)
    return replace(PRESETS[preset], steps=steps) if steps else PRESETS[preset]


def grid_of(folder: Path, depths: o.Depths, widths: o.Widths, seeds: o.Seeds) -> dict[Path, Shape]:
    """Each model, by its checkpoint's folder."""
    axes = [parse_numbers(depths, "depths"), parse_numbers(widths, "widths"), parse_numbers(seeds, "seeds")]
    require_at_least(1, depths=axes[0][0], widths=axes[1][0])
    return {
        folder / f"L{depth}-H{width}-seed{seed}": {"depth": depth, "width": width, "seed": seed}
        for depth, width, seed in itertools.product(*axes)
    }


def _standing(folder: Path, shape: Shape, recipe: Recipe, device: str) -> tuple[int, float]:
    """The steps that are done, and the seconds that one takes on a throwaway copy, at the mean context length."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        trainer = resumed(folder, shape, recipe, device)
        done, times = trainer.step, []
        for _ in range(3):
            trainer.step = recipe.steps // 2
            start = time.perf_counter()
            trainer.advance()
            times.append(time.perf_counter() - start)
        return done, min(times)
    finally:
        torch.set_num_threads(threads)


def _train_all(todo: dict[Path, Shape], recipe: Recipe, device: str) -> dict[Path, dict[str, Any]]:
    """Models this small gain nothing from threads, so each core gets a process and trains its own.

    loky's processes, unlike the standard library's, do not run the user's script again.
    """
    from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

    rank, world = launch_rank()
    workers = min(len(todo), cpu_count() if device == "cpu" and world == 1 else 1)
    standing = {folder: _standing(folder, shape, recipe, device) for folder, shape in todo.items()}
    left = [(recipe.steps - done) * cost for done, cost in standing.values()]
    say(
        f"Training {len(todo)} model{'s' * (len(todo) > 1)} to {recipe.steps:,} steps on {device}: "
        f"about {format_seconds(max(sum(left) / workers / world, *left))} (h:mm:ss)."
    )
    # Largest first, so that the workers end together. A rank takes its own share, then waits for the rest.
    order = sorted(todo, key=lambda folder: (-todo[folder]["depth"] * (todo[folder]["width"] + 32), folder))
    order = list(dict.fromkeys(order[rank::world] + order))
    with (
        tempfile.TemporaryDirectory() as scratch,
        progress("Training", sum(left)) as advance,
        ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),)) as pool,
    ):
        counters = {folder: Path(scratch, folder.name) for folder in order}
        try:
            jobs = {
                folder: pool.submit(_train_one, folder, todo[folder], recipe, device, counters[folder])
                for folder in order
            }
            shown = 0.0
            while wait(jobs.values(), timeout=POLL_SECONDS).not_done:
                reached = sum(
                    max(counters[folder].stat().st_size - done, 0) * cost
                    for folder, (done, cost) in standing.items()
                    if counters[folder].exists()
                )
                advance(reached - shown)
                shown = reached
            return {folder: job.result() for folder, job in jobs.items()}
        except BrokenProcessPool:
            raise ModelError("A process that was training died. Run again to resume.") from None
        finally:
            pool.shutdown(kill_workers=True)


def _start_worker(parent: int) -> None:
    def die_with_parent() -> None:
        psutil.Process(parent).wait()
        os._exit(1)

    Thread(target=die_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention is full of denormals, which are very slow


def _train_one(folder: Path, shape: Shape, recipe: Recipe, device: str, counter: Path) -> dict[str, Any]:
    """The length of the file `counter` tells the parent which step has been reached."""
    with (
        FileLock(folder / ".lock"),
        counter.open("wb", buffering=0) as file,
        fixed_numerics([torch.device(device)]),
    ):
        return fit(folder, shape, recipe, device, file.truncate)
