"""Everything that can be read from a store, or from a folder of toy models."""

import hashlib
import io
import traceback
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field
from functools import cache, partial

from midstream.extract.toys.model import find_toys, load_toy
from midstream.schemas import MidstreamError
from midstream.store import open_store

TABLES = (
    "runs where complete",
    "examples",
    "tokens",
    "marks",
    "sites",
    "analyses",
    "probe_results",
    "lens_results",
)


@dataclass
class Readings:
    answers: dict = field(default_factory=dict)
    """For each question that was answered, the checksums of the answer's pieces."""
    refused: list = field(default_factory=list)
    tracebacks: list = field(default_factory=list)


def _of_arrays(*arrays):
    return {hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()}


def _of_table(frame):
    """A piece for each run or analysis, since those arrive one at a time."""
    pieces = frame.partition_by([name for name in ("run", "analysis_id") if name in frame.columns])
    filled = (piece.select(name for name in sorted(piece.columns) if piece[name].count()) for piece in pieces)
    return {hashlib.sha256(repr(sorted(map(repr, piece.rows()))).encode()).hexdigest() for piece in filled}


def read_everything(path):
    found, store = Readings(), cache(partial(open_store, path))

    def ask(question, function):
        try:
            with redirect_stderr(io.StringIO()):
                found.answers[question] = function()
        except MidstreamError:
            found.refused.append(question)
        except Exception:
            found.tracebacks.append(traceback.format_exc())

    def stream(name, at):
        run = store().run(name)
        return _of_arrays(*(run.activations(*site, at=at).values for site in run.manifest.sites))

    def logits(name):
        run = store().run(name)
        words = run.tokenizer.decode(list(range(run.readout.n_tokens)))
        return {words, *_of_arrays(run.readout(run.activations("resid_post", 2, at="last").values))}

    def results():
        saved = store().analyses()
        tables = [_of_table(each.table(name)) for each in saved for name in each.table_names]
        arrays = [_of_arrays(*(v for _, v in sorted(each.arrays().items()))) for each in saved]
        return set().union(*tables, *arrays)

    def weights(folder):
        return _of_arrays(*(value.numpy() for value in load_toy(folder)[0].state_dict().values()))

    def exported(file):
        labels = file.with_suffix(".labels.parquet")
        with suppress(FileNotFoundError):
            # A reader that an export overtakes sees that the tensors have changed, and starts again.
            while (pair := (file.read_bytes(), labels.read_bytes()))[0] != file.read_bytes():
                pass
            return {hashlib.sha256(b"".join(pair)).hexdigest()}
        return set()

    ask("export", partial(exported, path / "exports" / "a.safetensors"))
    for folder in find_toys(path):
        ask(folder.name, partial(weights, folder))
    for table in TABLES:
        ask(table, lambda table=table: _of_table(store().sql(f"from {table}")))
    ask("results", results)
    for name in ("first", "second"):
        ask(f"{name}: logits", partial(logits, name))
        for at in (None, "mean"):
            ask(f"{name}: activations at {at}", partial(stream, name, at))
    return found
