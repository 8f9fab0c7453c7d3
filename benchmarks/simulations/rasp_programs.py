"""Programs that Tracr (Lindner et al. 2023) compiles. It runs in Tracr's own environment, and writes them to a folder.

Each has a variable `needed`, from which the output is computed, and a variable `unread`, from which it could have been.
`needed_group` names the inputs of the first, and `needed_rest` all else that the output depends on; likewise the other.
"""

import itertools
import json
import operator
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tracr.compiler import compiling
from tracr.rasp import rasp

END = 0
"""The last token of each prompt."""
Program = tuple[rasp.SOp, rasp.SOp, list[dict[str, Any]]]
"""The output, the variable that is never read, and a row for each prompt."""
Operation = Callable[[Any, Any], Any]


def fetch(place: int, values: rasp.SOp = rasp.tokens) -> rasp.SOp:
    return rasp.Aggregate(rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == place), values)


def row(tokens: tuple[int, ...], answer: Any, **variables: tuple[Any, Any, Any]) -> dict[str, Any]:
    labels = {"tokens": [*tokens, END], "answer": answer}
    for name, (value, group, rest) in variables.items():
        labels |= {name: value, f"{name}_group": str(group), f"{name}_rest": rest}
    return labels


def of_three(
    most: int, first: Operation, then: Operation | None = None, other: Operation | None = None
) -> Program:
    """then(first(a, b), c). The output also follows from a and other(b, c)."""
    then, other, (a, b, c) = then or first, other or first, map(fetch, range(3))
    rows = [
        row((x, y, z), then(first(x, y), z), needed=(first(x, y), (x, y), z), unread=(other(y, z), (y, z), x))
        for x, y, z in itertools.product(range(1, most + 1), repeat=3)
    ]
    return rasp.SequenceMap(then, rasp.SequenceMap(first, a, b), c), rasp.SequenceMap(other, b, c), rows


def counting() -> Program:
    """The number of 1s among six tokens that are 1 or 2, plus the seventh."""
    ones, last = (
        rasp.SelectorWidth(rasp.Select(rasp.tokens, rasp.tokens, lambda key, query: key == 1)),
        fetch(6),
    )
    rows = [
        row(
            (*bits, z),
            bits.count(1) + z,
            needed=(bits.count(1), bits, z),
            unread=((bits[0] == 1) + z, (bits[0], z), bits[1:].count(1)),
        )
        for bits in itertools.product((1, 2), repeat=6)
        for z in range(3, 10)
    ]
    for each in rows:  # its own inputs are too few to be groups
        each["unread_group"] = str(each["tokens"])
    return (
        rasp.SequenceMap(operator.add, ones, last),
        rasp.SequenceMap(lambda x, z: (x == 1) + z, fetch(0), last),
        rows,
    )


def agreeing() -> Program:
    """The verb agrees with the first of two nouns. An even noun is plural."""
    number = rasp.Map(lambda token: token % 2, rasp.tokens)
    rows = [
        row((x, 21, y), ("are", "is")[x % 2], needed=(x % 2, (x, y), None), unread=(y % 2, (x, y), None))
        | {"wrong": ("is", "are")[x % 2]}
        for x, y in itertools.product(range(1, 21), repeat=2)
    ]
    return rasp.Map(lambda odd: ("are", "is")[odd], fetch(0, number)), fetch(2, number), rows


PROGRAMS = {
    "a + b + c": partial(of_three, 8, operator.add),
    "a × b × c": partial(of_three, 7, operator.mul),
    "the largest of a, b and c": partial(of_three, 8, max),
    "a + b + c, modulo 5": partial(of_three, 8, lambda x, y: (x + y) % 5),
    "whether a + b > 2c": partial(
        of_three, 8, operator.add, lambda x, z: "yes" if x > 2 * z else "no", lambda y, z: 2 * z - y
    ),
    "a count, plus c": counting,
    "agreement": agreeing,
}


def compiled(name: str, folder: Path) -> None:
    """Tracr compiles only what its output depends on. So it is given a last step that takes both, which is then cut."""
    output, unread, rows = PROGRAMS[name]()
    both = rasp.SequenceMap(
        lambda one, other: one, output := output.named("output"), unread.named("unread")
    ).named("cut")
    vocabulary = {token for each in rows for token in each["tokens"]}
    longest = max(
        len(rows[0]["tokens"]), len(vocabulary) + 1
    )  # a head has as many values as it has positions
    model = compiling.compile_rasp_to_model(both, vocabulary, longest, causal=True, compiler_bos="BOS")
    weights = {
        f"{module}/{part}": np.array(values)
        for module, own in model.params.items()
        for part, values in own.items()
    }
    labels = model.residual_labels
    for key in (key for key in weights if key.endswith("linear_2/w")):
        cut = np.abs(weights[key][:, [each.startswith("cut") for each in labels]]).sum(1) > 0
        weights[key][cut] = weights[key.replace("linear_2", "linear_1")][:, cut] = 0
    config = {
        "name": name,
        "rows": rows,
        "labels": labels,
        "heads": model.model_config.num_heads,
        "layers": model.model_config.num_layers,
    }
    config["tokens"] = {str(token): place for token, place in model.input_encoder.encoding_map.items()}
    stem = folder / str(list(PROGRAMS).index(name))
    np.savez(stem.with_suffix(".npz"), **weights)
    stem.with_suffix(".json").write_text(json.dumps(config))


if __name__ == "__main__":
    for each in PROGRAMS:
        compiled(each, Path(sys.argv[1]))
