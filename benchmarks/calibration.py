"""Each claim that midstream makes, simulated with no effect and with a planted one, through the public API.

It prints the table of docs/calibration.md, a line as each cell ends, and fails if a cell misses a target.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import as_completed
from pathlib import Path

from loky import ProcessPoolExecutor
from simulations import (
    agreement,
    comparisons,
    directions,
    edges,
    edits,
    features,
    heads,
    lenses,
    monitors,
    probes,
    sentences,
    transfers,
    wordings,
)
from simulations.rates import HEADER, Rates

from midstream.system.terminal import hushed

MODULES = (probes, sentences, wordings, transfers, lenses, edits, heads, edges, directions, agreement)
MODULES += (monitors, features, comparisons)
CELLS = {name: cell for module in MODULES for name, cell in module.CELLS.items()}


def run_cell(name: str, trials: int, seed: int) -> Rates:
    with tempfile.TemporaryDirectory() as folder, hushed():
        return CELLS[name](Path(folder), trials, seed)


def _timed(name: str, trials: int, seed: int) -> tuple[str, Rates, float]:
    start = time.perf_counter()
    return name, run_cell(name, trials, seed), time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cells whose names hold one of these")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    names, missed = [name for name in CELLS if any(part in name for part in args.only)], False
    print(HEADER, flush=True)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    with ProcessPoolExecutor(args.jobs, env=threads) as pool:
        for future in as_completed([pool.submit(_timed, name, args.trials, args.seed) for name in names]):
            name, rates, seconds = future.result()
            coverage = rates.coverage()
            least = f"; least covered: {min(coverage, key=coverage.__getitem__)}" if coverage else ""
            print(f"{rates.line(name)} <!-- {seconds:.0f} s{least} -->", flush=True)
            missed = missed or bool(rates.misses())
    sys.exit(missed)
