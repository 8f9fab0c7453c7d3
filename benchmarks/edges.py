"""The quality and the speed of GPT-2's circuits on the ioi task. docs/speed.md has the method."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from timing import ratios, spread

from midstream.extract import LoadedModel, extract, load_model
from midstream.extract.engine.edges import Circuits, Couple
from midstream.extract.engine.editor import Editor
from midstream.intervene import choose_metric, choose_pairs, circuit
from midstream.intervene.circuits.mib import their_name
from midstream.intervene.common.effects import unedited
from midstream.store import Run
from midstream.system.terminal import hushed

HERE, MODEL = Path(__file__).parent, "openai-community/gpt2"
PAIRS = 5


def quality(run: Run, model: LoadedModel, args: argparse.Namespace) -> None:
    """The refinement's settings were chosen on the prompts of seed 0, and these are others."""
    for seed in range(args.repeats):
        for size in (162, 324):
            result = circuit(run, edges=size, controls=0, seed=seed, model=model)
            rows = {row["circuit"]: row for row in result.table.filter(edges=size).to_dicts()}
            first, refined = rows["first estimate"], rows["refined"]
            print(
                f"seed {seed}, {size} edges: KL {first['kl']:.3f} to {refined['kl']:.3f} "
                f"({refined['kl'] / first['kl']:.2f}×); faithfulness {first['faithfulness']:.2f} to "
                f"{refined['faithfulness']:.2f}; kept: {refined['chosen']}; CMD {result.summary['distance']:.4f}",
                flush=True,
            )
        if args.mib:
            theirs = json.loads(gzip.decompress(args.mib.read_bytes()))["edges"]
            edges = result["circuit_edges"]["source", "destination", "score"].rows()
            both = [(score, -theirs[f"{their_name(a)}->{their_name(b)}"]["score"]) for a, b, score in edges]
            signed, sized = (np.corrcoef(each.T)[0, 1] for each in (np.array(both), np.abs(both)))
            print(f"seed {seed}, against MIB's scores: correlation {signed:.3f}, and {sized:.3f} in size")


def speed(run: Run, model: LoadedModel, args: argparse.Namespace) -> None:
    pairs, metric = choose_pairs(run, "partner", sample=PAIRS), choose_metric(run, against="s")
    job = {
        "model": MODEL,
        "clean": [pair.base.tokens.tolist() for pair in pairs],
        "corrupted": [pair.source.tokens.tolist() for pair in pairs],
        "answers": [run.tokenizer.encode(" {io} {s}".format(**pair.base.labels)).ids for pair in pairs],
    }
    ours, theirs = [], []
    for _ in range(args.repeats):
        start = time.perf_counter()
        with Editor(run, model=model) as editor:
            couples = list(
                map(Couple, unedited(editor, pairs, metric), (pair.source.tokens for pair in pairs))
            )
            circuits = Circuits(editor, False, couples, 0)
            scores = circuits.scores(couples, np.zeros(PAIRS, int), [1], lambda _: None)[0] / PAIRS
        ours.append(time.perf_counter() - start)
        command = [args.peers, str(HERE / "edges_peer.py")]
        ended = subprocess.run(command, input=json.dumps(job), text=True, capture_output=True)
        if ended.returncode:
            raise SystemExit(f"TransformerLens failed:\n{ended.stderr}")
        found, graph = json.loads(ended.stdout.splitlines()[-1]), circuits.graph
        theirs.append(found["seconds"])
        names = (f"{graph.sources[a]} {graph.destinations[b]}" for a, b in zip(*graph.edges, strict=True))
        if not (gap := np.abs(scores - [found["scores"][name] for name in names]).max()) <= 1e-3:
            raise SystemExit(f"The scores differ by {gap:.2g}")
    print(
        f"EAP on {PAIRS} pairs: {ratios(theirs, ours)}; {spread(ours, ' s')} against {spread(theirs, ' s')}; "
        f"the scores differ by {gap:.1g}"
    )


def command(run: Run, model: LoadedModel, args: argparse.Namespace) -> None:
    """The default command, from the start of its process; and the peak memory of a short one, by its pairs."""
    words = [sys.executable, "-m", "midstream.cli", "circuit", str(run.store), "--recompute"]
    short = ["--edges", "324", "--steps", "0", "--controls", "0", "--method", "eap", "--sample"]
    for more in [[]] * args.repeats + [[*short, "120"], [*short, "480"]]:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([*words, *more], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        if process.returncode:
            raise SystemExit("The command failed.")
        print(
            f"circuit {' '.join(more)}: {time.perf_counter() - start:.0f} s, {peak / 1e9:.2f} GB", flush=True
        )


PARTS = {each.__name__: each for each in (quality, speed, command)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--mib", type=Path, help="MIB's EAP-IG scores for GPT-2 on ioi, as gzipped JSON")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", default=str(HERE.parent / ".venv-peers/bin/python"))
    args, model = parser.parse_args(), load_model(MODEL)
    with tempfile.TemporaryDirectory() as folder, hushed():
        options = {"task": "ioi", "sample": 900, "seed": 1, "sites": "resid_post", "layers": 11, "at": "last"}
        run = extract(model, out=Path(folder, "store.zarr"), **options).run()
        for name in args.only:
            PARTS[name](run, model, args)
