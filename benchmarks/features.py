"""Features against SAELens's and sparsify's, in value and speed; and the Jacobian lens against TransformerLens's."""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from timing import ratios, spread
from tuned_lens import paragraphs

from midstream.analyze import features
from midstream.analyze.autoencoders.encoding import add_features
from midstream.analyze.autoencoders.formats import load_autoencoder
from midstream.analyze.autoencoders.placing import place
from midstream.extract import extract
from midstream.intervene import jacobian_lens
from midstream.store import Run
from midstream.system.terminal import hushed

HERE, GPT2 = Path(__file__).parent, "openai-community/gpt2"
ANY_FIT: dict[str, Any] = {"site": "resid_post", "layer": 0, "min_explained": -np.inf, "center": False}
"""The autoencoders are random."""


def peer(args: argparse.Namespace, *words: object) -> Any:
    return json.loads(
        subprocess.check_output([args.peers, HERE / "features_peer.py", *map(str, words)]).splitlines()[-1]
    )


def first_layer(folder: Path, tokens: int) -> Run:
    """Its distinct vectors go to the peer."""
    options = {"sites": "resid_post,mlp_out", "layers": 0, "dtype": "float32", "predict": False}
    run = extract(GPT2, prompts=paragraphs(GPT2, tokens), out=folder / "store", **options).run()
    np.save(
        folder / "values.npy",
        run.values(run.sweep("resid_post", [0])[0], run.samples().unique("row_id").sort("row_id")),
    )
    return run


def gap(found: np.ndarray, expected: np.ndarray) -> str:
    return f"{np.abs(found - expected).max():.1g}, of values up to {np.abs(expected).max():.3g}"


def equal(args: argparse.Namespace, folder: Path) -> None:
    run = first_layer(folder, 1000)
    values, index = np.load(folder / "values.npy"), run.samples().unique("row_id").sort("row_id")
    for name in peer(args, "architectures", folder):
        expected = np.load(folder / name / "expected.npz")
        features(run, sae=folder / name, name="own", **ANY_FIT)
        output = -load_autoencoder(folder / name).autoencoder.errors(values, 0 * values)
        found = run.values(run.added_site("own").site, index)
        print(
            f"{name}: features differ by {gap(found, expected['features'])}; outputs by "
            f"{gap(output, expected['output'])}"
        )


def speed(args: argparse.Namespace, folder: Path) -> None:
    run = first_layer(folder, 60_000)
    for architecture in ("topk", "jumprelu"):
        ours, theirs, whole = [], [], []
        for _ in range(args.repeats):
            theirs.append(peer(args, "speed", folder, architecture))
            shutil.rmtree(folder / "store/analyses", ignore_errors=True)
            start = time.perf_counter()
            loaded = load_autoencoder(folder / architecture)
            add_features(place(Run.open(run.store, run.name), loaded, None, None, None, None), "own", "", [])
            ours.append(time.perf_counter() - start)
            features(run, name="own")
            whole.append(time.perf_counter() - start - ours[-1])
        print(
            f"{architecture}, {run.manifest.layout.n_rows:,} tokens: {ratios(theirs, ours)}; "
            f"{spread(ours, ' s')} against "
            f"{spread(theirs, ' s')}. Describing them takes {spread(whole, ' s')} more.",
            flush=True,
        )


def jacobian(args: argparse.Namespace, folder: Path, length: int = 22) -> None:
    model = args.model
    texts = paragraphs(model, 1000)["prompt"][:2].to_list()
    (folder / "asked.json").write_text(json.dumps({"model": model, "texts": texts, "length": length}))
    theirs, expected = peer(args, "jacobian", folder), np.load(folder / "jacobians.npz")
    run = extract(
        model,
        prompts=texts,
        out=folder / "store",
        dtype="float32",
        predict=False,
        bos=True,
    ).run()
    assert run.tokens.filter(example_id=0)["token_id"].to_list() == expected["tokens"].tolist()
    start = time.perf_counter()
    lens = jacobian_lens(run, length=length)
    print(f"{time.perf_counter() - start:.0f} s, with loading the model, against {theirs:.0f} s")
    for layer in range(run.manifest.model.n_layers - 1):
        last = run.activations("resid_post", layer, at="last").values[:1]
        logits = run.readout(lens.translate(last, "resid_post", layer))[0]
        matrix = gap(lens.matrix("resid_post", layer), expected[str(layer)])
        print(
            f"layer {layer}: the matrices differ by {matrix}; the logits by {gap(logits, expected[f'logits {layer}'])}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", nargs="+", choices=(jobs := {"equal": equal, "speed": speed, "jacobian": jacobian})
    )
    parser.add_argument("--model", default=GPT2, help="for the Jacobian lens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", default=str(HERE.parent / ".venv-peers/bin/python"))
    args = parser.parse_args()
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as scratch, hushed():
            jobs[job](args, Path(scratch))
