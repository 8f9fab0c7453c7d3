"""CoNLL-U files: a record for each sentence, with its words and their tags."""

import re
from typing import Any

import numpy as np

from ...system.errors import first_line
from .records import Records, from_objects

WORDS = "words"
TAGS = ("lemma", "upos", "xpos", "feats", "head", "deprel")
SENTENCE = re.compile(r"(?:^[^\S\n]*\S.*\n?)+", re.MULTILINE)


def read_treebank(text: str) -> Records:
    import conllu
    from conllu.exceptions import ParseException

    rows, lines, problems, line, reached, document = [], [], {}, 1, 0, {}
    for block in SENTENCE.finditer(text):
        line, reached = line + text.count("\n", reached, block.start()), block.start()
        try:
            (sentence,) = conllu.parse(block[0])
            if {"newdoc", "newdoc id"} & sentence.metadata.keys():
                document = {"document": sentence.metadata.get("newdoc id") or f"line {line}"}
            if not sentence:  # comments alone
                continue
            rows.append(document | _row(sentence))
        except (ParseException, ValueError) as error:
            problems[len(rows)] = first_line(error)
            rows.append({})
        lines.append(line)
    return from_objects(rows, unit="line", places=np.array(lines), problems=problems, words=WORDS)


def _row(sentence: Any) -> dict[str, Any]:
    """`written` is how a word stands in the text, where that is not its form."""
    words, text, within = [], "", {}
    for token in sentence:
        number = token["id"]
        if "misc" not in token:
            raise ValueError(f"the line of {token.get('form')!r} has {len(token)} fields, and CoNLL-U has 10")
        if isinstance(number, tuple) and number[1] == ".":  # an empty node is in no text
            continue
        if number not in within:
            text += token["form"] + ("" if (token["misc"] or {}).get("SpaceAfter") == "No" else " ")
        if isinstance(number, tuple):
            within = _parts(sentence, token)
        else:
            tags = {name: None if token[name] == "_" else token[name] for name in TAGS}
            words.append({"word": token["form"], **within.get(number, {}), **tags})
    own = {name: value for name, value in sentence.metadata.items() if value and not name.startswith("new")}
    return {"text": text.rstrip()} | own | {WORDS: words}


def _parts(sentence: Any, token: Any) -> dict[int, dict[str, str]]:
    """`don't` is `do` and `n't`. The parts of `du`, `de` and `le`, are not in the text, so both end where it does."""
    first, _, last = token["id"]
    parts = [each for each in sentence if isinstance(each["id"], int) and first <= each["id"] <= last]
    if "".join(each["form"] for each in parts) == token["form"]:
        return {each["id"]: {} for each in parts}
    return {each["id"]: {"written": token["form"] if each is parts[0] else ""} for each in parts}
