"""`tables/exact.parquet`: the vectors of `attn_out` and `mlp_out` that a difference of 16-bit streams would ruin."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import safe_open
from safetensors.numpy import save

from .floats import as_float32

EXACT = "tables/exact.parquet"
SCHEMA = pa.schema({"array": pa.string(), "row": pa.int64(), "values": pa.list_(pa.float32())})
GROUP_VALUES = 2**18
"""In a row group, which is read whole. Each has rows of one array, in order."""


class ExactPart:
    """Those of one part, until the run is finished."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = defaultdict(int)
        self._found: dict[str, list[np.ndarray]] = defaultdict(list)

    def append(self, array: str, first_row: int, flagged_nd: np.ndarray) -> None:
        """The part's next vectors, each followed by a value that is not zero if it is to be kept."""
        if len(lines := np.flatnonzero(flagged_nd[:, -1])):
            self._found[array].append(as_float32(flagged_nd[lines, :-1]))
            self._found[f"{array}:rows"].append(first_row + self._seen[array] + lines)
        self._seen[array] += len(flagged_nd)

    def to_bytes(self) -> bytes:
        return save({name: np.concatenate(pieces) for name, pieces in self._found.items()})


def write_exact(parts: Sequence[Path], path: Path) -> None:
    """From the files of `ExactPart`, in order."""
    holders: dict[str, list[Path]] = defaultdict(list)
    for part in parts:
        with safe_open(part, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                holders[name].append(part)
    with pq.ParquetWriter(path, SCHEMA, compression="zstd", use_dictionary=False) as writer:
        for array in sorted(name for name in holders if ":" not in name):
            waiting: list[pa.Table] = []
            for part in holders[array]:
                with safe_open(part, "numpy") as file:
                    rows, values = file.get_tensor(f"{array}:rows"), file.get_tensor(array)
                vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
                waiting.append(pa.table([[array] * len(rows), rows, vectors], schema=SCHEMA))
                most = max(GROUP_VALUES // values.shape[1], 1)
                if sum(map(len, waiting)) >= most or part == holders[array][-1]:
                    writer.write_table(pa.concat_tables(waiting), most)
                    waiting = []


class ExactVectors:
    def __init__(self, path: Path) -> None:
        self.path, self.metadata = path, pq.read_metadata(path)
        self._groups: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for number in range(self.metadata.num_row_groups):
            array, row = (self.metadata.row_group(number).column(place).statistics for place in (0, 1))
            self._groups[array.min].append((number, row.min, row.max))

    def put(self, array: str, rows: np.ndarray, values_nd: np.ndarray) -> np.ndarray:
        """`values`, with those of its rows that are kept here replaced."""
        low, high = rows.min(initial=2**62), rows.max(initial=-1)
        for number in (
            number for number, first, last in self._groups[array] if first <= high and low <= last
        ):
            with pq.ParquetFile(self.path, metadata=self.metadata) as file:
                table = file.read_row_group(number, ["row", "values"], use_threads=False)
            kept = table["row"].to_numpy()
            if (here := np.isin(rows, kept)).any():
                vectors = table["values"].combine_chunks().flatten().to_numpy().reshape(len(kept), -1)
                values_nd[here] = vectors[np.searchsorted(kept, rows[here])]
        return values_nd
