"""The verdicts of `evidence` on CausalGym's 29 linguistic tasks (Arora et al. 2024).

It takes the path of syntaxgym.json, from data/templates/ of github.com/aryamanarora/causalgym, and prints the tables of
docs/calibration.md. Finished tasks are kept in `--keep`, so it resumes.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from concurrent.futures import as_completed
from itertools import product
from pathlib import Path

import polars as pl
from loky import ProcessPoolExecutor
from simulations.odds import log_odds
from simulations.syntax import Row, draw_pairs, extracted, loaded, useless_labels

from midstream.studies import evidence
from midstream.system.terminal import hushed

MODELS = ("EleutherAI/pythia-70m", "EleutherAI/pythia-160m")
TRIALS = ("verdict", "dropped", "idle", "proxy", "odds")
ABLE, DROPPED = 0.8, 0.02
SET_ON = ("agr_gender", "agr_sv_num_pp", "npi_any_obj-relc", "garden_npz_obj", "gss_subord")
"""The tasks on which the rules were set, with Pythia-70m."""


def judge(model: str, name: str, task: Row, trial: str, seed: int, layers: list[int] | None) -> Row:
    if trial == "odds":
        return {"model": model, "task": name, "trial": trial} | log_odds(model, task, seed, layers)
    frame = useless_labels(draw_pairs(task, seed), seed)
    if trial == "dropped":
        frame = frame.filter(pl.int_range(pl.len()).shuffle(seed) >= DROPPED * frame.height)
    with tempfile.TemporaryDirectory() as folder, hushed():
        if trial in ("idle", "proxy"):
            run = extracted(
                model,
                frame.select("prompt", "value", "answer", "wrong", trial),
                Path(folder, "s"),
                predict=False,
            )
            result = evidence(run, target=trial, against="wrong", model=loaded(model))
        else:
            run = extracted(
                model, frame.select("prompt", "value", "answer", "wrong"), Path(folder, "s"), against="wrong"
            )
            result = evidence(run, target="value", model=loaded(model))
        edit = result.table.filter(test="value edit").row(0, named=True)
        found = {"model": model, "task": name, "trial": trial, "sentence": result.sentence()}
        found["prefers"] = run.examples["preferred"].mean() if trial == "verdict" else None
        return (
            found
            | {key: result.summary[key] for key in ("conclusion", "scope")}
            | {key: edit[key] for key in ("score", "at", "layer")}
        )


def print_odds(table: pl.DataFrame) -> None:
    print("| model | task | difference of means | `align` |\n|---|---|---|---|")
    for row in table.sort("model", "task").to_dicts():
        print("| {model} | {task} | {means:.2f} | {align:.2f} |".format(**row))
    for row in table.group_by("model").agg(pl.len(), pl.mean("means", "align")).to_dicts():
        print("| {model} | the mean of {len} | {means:.2f} | {align:.2f} |".format(**row))


def summarise(table: pl.DataFrame) -> bool:
    """Prints the tables, and says whether the targets are met."""
    verdicts, models = table.filter(trial="verdict"), [each for each in MODELS if each in table["model"]]
    print("| task | " + " | ".join(f"{each.partition('/')[2]}: prefers | verdict" for each in models) + " |")
    print("|---" * (1 + 2 * len(models)) + "|")
    for (name,), part in verdicts.sort("task").partition_by("task", as_dict=True).items():
        cells = [
            f"{row['prefers']:.0%} | {row['conclusion']}" + (f", {row['scope']}" if row["scope"] else "")
            for model in models
            for row in part.filter(model=model).to_dicts()
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    able, used, met = verdicts.filter(pl.col("prefers") >= ABLE), pl.col("conclusion") == "used", []
    for words, part in (
        ("all", able),
        ("others", able.filter(~(pl.col("task").is_in(SET_ON) & (pl.col("model") == MODELS[0])))),
    ):
        print(
            f"\nDone at {ABLE:.0%} or better, {words}: used in {part.filter(used).height} of {part.height}.",
            dict(Counter(part["scope"])),
        )
        met.append(part.filter(used).height >= 0.8 * part.height)
    for trial in ("idle", "proxy"):
        part = table.filter(trial=trial)
        print(f"{trial}: {dict(Counter(part['conclusion']))}")
        met.append(part.filter(used).height <= 0.05 * part.height)
    both = table.filter(trial="dropped").join(verdicts, on=["model", "task"])
    changed = both.filter(pl.col("conclusion") != pl.col("conclusion_right"))
    print(
        f"With {DROPPED:.0%} dropped, {changed.height} of {both.height} change: {changed['model', 'task'].rows()}"
    )
    return all(met) and changed.height <= 0.05 * both.height


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--trials", nargs="+", default=TRIALS, choices=TRIALS)
    parser.add_argument("--layers", type=int, nargs="+", help="for the log odds ratio; by default all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a file of JSON lines")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    tasks = json.loads(args.templates.read_text())
    rows = (
        list(map(json.loads, args.keep.read_text().splitlines())) if args.keep and args.keep.exists() else []
    )
    done = {(row["model"], row["trial"], row["task"]) for row in rows}
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    with ProcessPoolExecutor(args.jobs, env=threads) as pool:
        wanted = [each for each in product(args.models, args.trials, args.tasks or tasks) if each not in done]
        for future in as_completed(
            [
                pool.submit(judge, model, name, tasks[name], trial, args.seed, args.layers)
                for model, trial, name in wanted
            ]
        ):
            rows.append(future.result())
            print(rows[-1], file=sys.stderr, flush=True)
            if args.keep:
                args.keep.write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = pl.DataFrame(rows, infer_schema_length=None)
    if "odds" in table["trial"]:
        print_odds(table.filter(trial="odds"))
    if "verdict" in table["trial"]:
        sys.exit(not summarise(table))
    print(*table.group_by(pl.col("^(model|trial|conclusion)$")).len().rows(), sep="\n")
