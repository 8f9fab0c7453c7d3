"""The conclusions of `evidence` and `align` on models whose use of the intermediate is known.

It prints the table of docs/calibration.md, and fails if `used` is false in over 5% of cases, or missed in over 10%.
"""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import as_completed
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl
import torch
from loky import ProcessPoolExecutor
from simulations import circuits, interchange
from simulations.mechanisms import MECHANISMS, Sums

from midstream.intervene import align
from midstream.studies import evidence
from midstream.system.terminal import hushed

MAKERS = ("by hand", "trained")


def trained(sums: Sums, name: str, kept: Path | None) -> Any:
    if kept is None:
        return interchange.train(sums)
    if not (path := kept / f"{name} {sums.seed}.pt").exists():
        kept.mkdir(parents=True, exist_ok=True)
        torch.save(interchange.train(sums).state_dict(), path)
    model = interchange.train(sums, steps=0)
    model.load_state_dict(torch.load(path))
    return model


def conclude(name: str, maker: str, seed: int, kept: Path | None = None) -> list[dict[str, Any]]:
    """A line for the model. If it holds a proxy, one more for a researcher who does not name that."""
    mechanism, lines = MECHANISMS[name], []
    sums = Sums(mechanism, seed)
    model = circuits.build(sums) if maker == "by hand" else trained(sums, name, kept)
    with tempfile.TemporaryDirectory() as folder, hushed():
        run, loaded = sums.run(model, Path(folder, "store"))
        for rival in dict.fromkeys([mechanism.rival, None]):
            result = evidence(
                run, target="intermediate", group="operands", rival=rival, seed=seed, model=loaded
            )
            edit = result.table.filter(test="value edit").row(0, named=True)
            lines.append(
                {
                    "name": name,
                    "maker": maker,
                    "seed": seed,
                    "named": rival == mechanism.rival,
                    "uses": mechanism.uses,
                }
                | {"conclusion": result.summary["conclusion"], "accuracy": run.examples["correct"].mean()}
                | {column: edit[column] for column in ("score", "ci_low", "control", "near_miss", "whole")}
            )
        if maker == "trained":  # the rank has room for both operands
            rank = 2 * interchange.RANK
            aligned = align(
                run, target="intermediate", group="operands", layers=0, rank=rank, seed=seed, model=loaded
            )
            lines[0] |= {
                "aligned": aligned.table["score"][0],
                "carries": "So it carries" in aligned.sentence(),
            }
    return lines


def _trained_cells(part: pl.DataFrame) -> list[str]:
    if part.is_empty():
        return ["", ""]
    right, aligned = (
        "–".join(dict.fromkeys(f"{end:.0%}" for end in (part[name].min(), part[name].max())))
        for name in ("accuracy", "aligned")
    )
    return [right, f"{aligned}; carries {part['carries'].sum()}"]


def summarise(table: pl.DataFrame) -> bool:
    """Prints the table, and says whether the targets are met."""
    print("| the model | by hand | trained | its right answers | `align` on it |\n|---|---|---|---|---|")
    for named, name in product((True, False), MECHANISMS):
        if (part := table.filter(name=name, named=named)).height:
            found = (Counter(part.filter(maker=maker)["conclusion"]).most_common() for maker in MAKERS)
            cells = [", ".join(f"{conclusion} {count}" for conclusion, count in each) for each in found]
            cells += _trained_cells(part.filter(maker="trained")) if named else ["", ""]
            print(f"| {name}{'' if named else ', with no `--rival`'} | {' | '.join(cells)} |")
    return rates(table)


def rates(table: pl.DataFrame) -> bool:
    """Prints how often `used` is false and missed, and says whether the targets are met."""
    false, found = (table.filter(uses=uses)["conclusion"] == "used" for uses in (False, True))
    print(f"\nFalse: {false.sum()} of {len(false)}. Missed: {(~found).sum()} of {len(found)}.")
    return false.sum() <= 0.05 * len(false) and (~found).sum() <= 0.1 * len(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6))
    parser.add_argument("--makers", nargs="+", default=MAKERS, choices=MAKERS)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the trained weights")
    parser.add_argument("--jobs", type=int)
    args, lines = parser.parse_args(), []
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    with ProcessPoolExecutor(args.jobs, env=threads) as pool:
        cases = product(args.seeds, args.makers, MECHANISMS)
        for future in as_completed(
            [pool.submit(conclude, name, maker, seed, args.keep) for seed, maker, name in cases]
        ):
            lines += future.result()
            print(*future.result(), sep="\n", file=sys.stderr, flush=True)
    sys.exit(not summarise(pl.DataFrame(lines, infer_schema_length=None)))
