"""Training a grid of toy transformers on every core, or on the GPU."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Annotated, Any

import torch
from filelock import FileLock

from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import parse_numbers
from ...system.errors import InputError, MidstreamError, ModelError, require_at_least, require_choice
from ...system.terminal import format_seconds, progress, say
from ..model.devices import choose_device, launch_rank
from .model import ToyTransformer
from .trainer import PRESETS, Recipe, Trainer, finished, fit

if TYPE_CHECKING:
    import polars as pl

Shape = dict[str, int]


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

    Finished models are kept and unfinished ones resume. Returns a line per model, with its held-out
    `mse` (leaving out each sequence's first prediction), which is null if its training diverged.
    """
    import polars as pl

    require_choice("preset", preset, PRESETS)
    require_at_least(1, steps=steps)
    recipe = replace(PRESETS[preset], steps=steps) if steps else PRESETS[preset]
    axes = [parse_numbers(depths, "depths"), parse_numbers(widths, "widths"), parse_numbers(seeds, "seeds")]
    require_at_least(1, depths=axes[0][0], widths=axes[1][0])
    if Path(out).is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    grid = {
        Path(out) / f"L{depth}-H{width}-seed{seed}": {"depth": depth, "width": width, "seed": seed}
        for depth, width, seed in itertools.product(*axes)
    }
    records = {folder: finished(folder, recipe) for folder in grid}
    if todo := {folder: shape for folder, shape in grid.items() if records[folder] is None}:
        records |= _train_all(todo, recipe, str(choose_device(device)))
    lines = []
    for folder, shape in grid.items():
        record = records[folder] or {}
        if "error" in record:
            raise ModelError(record["error"])
        if "diverged_at" in record:
            say(f"{folder.name} diverged at step {record['diverged_at']:,}, and has no checkpoint.")
        lines.append(
            {"model": folder.name, **shape, "mse": record.get("mse"), "diverged": "mse" not in record}
        )
    return pl.DataFrame(lines, schema_overrides={"mse": pl.Float64})


def _seconds_per_step(shape: Shape, recipe: Recipe, device: str) -> float:
    """Measured on a throwaway model, at the recipe's mean context length."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        trainer = Trainer(ToyTransformer(**shape), recipe, device)
        times = []
        for _ in range(3):
            trainer.step = recipe.steps // 2
            start = time.perf_counter()
            trainer.advance()
            times.append(time.perf_counter() - start)
        return min(times)
    finally:
        torch.set_num_threads(threads)


def _train_all(todo: dict[Path, Shape], recipe: Recipe, device: str) -> dict[Path, dict[str, Any]]:
    """Models this small gain nothing from threads, so each core gets a process and trains its own."""
    rank, world = launch_rank()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(len(todo), cores if device == "cpu" and world == 1 else 1)
    cost = {folder: _seconds_per_step(shape, recipe, device) for folder, shape in todo.items()}
    total = sum(cost.values()) * recipe.steps
    say(
        f"Training {len(todo)} models for {recipe.steps:,} steps each on {device}: "
        f"about {format_seconds(total / workers / world)} (h:mm:ss)."
    )
    # Largest first, so that the workers end together. A rank takes its own share, then waits for the rest.
    order = sorted(todo, key=lambda folder: (-todo[folder]["depth"] * (todo[folder]["width"] + 32), folder))
    queue: SimpleQueue[Path] = SimpleQueue()
    for folder in dict.fromkeys(order[rank::world] + order):
        queue.put(folder)
    records: dict[Path, dict[str, Any]] = {}

    def feed(worker: subprocess.Popen[str], advance: Callable[[float], None]) -> None:
        assert worker.stdin and worker.stdout
        while True:
            try:
                folder = queue.get_nowait()
            except Empty:
                return
            print(
                json.dumps([str(folder), todo[folder], asdict(recipe), device]), file=worker.stdin, flush=True
            )
            reached = 0
            while isinstance(message := json.loads(worker.stdout.readline() or "null"), int):
                advance((message - reached) * cost[folder])
                reached = message
            records[folder] = message or {
                "error": f"The process training {folder} died. Run again to resume."
            }
            if message is None:
                return

    command = [sys.executable, "-m", __name__]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen(command, text=True, **pipes) for _ in range(workers)]
    with progress("Training", total) as advance, ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(lambda worker: feed(worker, advance), processes))
        finally:
            for process in processes:
                process.kill()
                process.wait()
    return records


def _work() -> None:
    """A worker: reads jobs from stdin, and writes steps and then a record. It dies with its pipe."""

    def report(step: int) -> None:
        if step % 20 == 0:
            print(step, flush=True)

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention is full of denormals, which are very slow
    for line in sys.stdin:
        name, shape, recipe, device = json.loads(line)
        try:
            with FileLock(Path(name) / ".lock"):
                record = fit(Path(name), shape, Recipe(**recipe), device, report)
        except (MidstreamError, OSError) as error:
            record = {"error": str(error)}
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    try:
        _work()
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(1)
