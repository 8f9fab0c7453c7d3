"""Words with their tags, and spans with their labels, as marks."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..schemas.examples import Mark, as_text
from ..schemas.sites import Names, parse_names
from ..schemas.tables import label_name
from ..system.errors import InputError
from .marking import short_name
from .readers.fields import unpacked
from .readers.records import TEXT_COLUMNS, Records

WORD, SPAN = "word", "span"
WORD_COLUMNS = ("words", "tokens")
WORD_FIELDS = ("word", "text", "form", "token")
BOUNDS = (("start", "end"), ("start_offset", "end_offset"), ("start_char", "end_char"), ("begin", "end"))


def _listed(cell: Any) -> list[Any]:
    """A cell's list, or its text split at spaces."""
    value = unpacked(cell)
    return value if isinstance(value, list) else [] if cell is None else str(cell).split()


class Tagging:
    """What the columns of some records say about places in their texts."""

    def __init__(
        self,
        records: Records,
        words: str | None,
        tags: Names | None,
        spans: str | None,
        taken: Iterable[str] = (),
    ) -> None:
        """`taken` are the names of any further labels of whole examples."""
        words = words or records.words
        if tags is not None and words is None:
            raise InputError("--tags goes with --words, the column that lists each text's words.")
        self.records = records
        self.words, self.spans = (name and records.column(name) for name in (words, spans))
        self.tags = [records.column(name) for name in parse_names(tags)]
        if self.words and tags is None:
            self.tags = [name for name in records.frame.columns if self._could_be_tags(name)]
        self.columns = [name for name in (self.words, *self.tags, self.spans) if name]
        self.names = [name for name, column in ((WORD, self.words), (SPAN, self.spans)) if column]
        """Of the marks."""
        self._taken = {name.lower() for name in (*records.frame.columns, *taken) if name not in self.columns}

    def text(self, line: int) -> str:
        """For a record that has only its words."""
        return " ".join(word for word, _ in self._words(line))

    def marks(self, line: int, text: str) -> list[Mark]:
        return [*(self._word_marks(line, text) if self.words else ()), *self._span_marks(line, text)]

    def _could_be_tags(self, name: str) -> bool:
        """Whether it holds a list as long as the words in most lines, or between spaces as they do, in all."""
        if name in (self.words, self.spans) or name.lower() in TEXT_COLUMNS:
            return False
        pairs = self.records.frame.select(str(self.words), name).head(100).rows()
        fitting = [(words, cell) for words, cell in pairs if len(_listed(cell)) == len(_listed(words))]
        lists = sum(isinstance(unpacked(cell), list) for _, cell in fitting)
        spaced = any(isinstance(unpacked(words), str) and len(words.split()) > 1 for words, _ in fitting)
        return 2 * lists > len(pairs) or (spaced and len(fitting) == len(pairs))

    def _words(self, line: int) -> list[tuple[str, dict[str, Any]]]:
        """Each word as it is written, with its labels."""
        row, found = self.records.frame.row(line, named=True), []
        words = _listed(row[str(self.words)])
        tags = {name: _listed(row[name]) for name in self.tags}
        for name, own in tags.items():
            if len(own) != len(words):
                raise InputError(f"it has {len(words)} words, and {len(own)} values of {name}")
        for place, word in enumerate(words):
            labels = dict(word) if isinstance(word, dict) else {WORD: word}
            form = labels.pop(next((name for name in WORD_FIELDS if name in labels), WORD), None)
            if form is None or isinstance(form, list | dict):
                raise InputError(f"word {place + 1} is not text")
            if not (form := as_text(form).strip()):  # spaCy makes words of white space
                continue
            labels |= {short_name(name) if "." in name else name: own[place] for name, own in tags.items()}
            found.append((labels.pop("written", form), {WORD: form} | labels))
        return found

    def _word_marks(self, line: int, text: str) -> Iterator[Mark]:
        span = 0, 0
        for word, labels in self._words(line):
            if word:  # or else it is a further part of what came before
                start = text.find(word, span[1])
                if start < 0 or text[span[1] : start].strip():
                    here = text[span[1] :].strip()[:30]
                    raise InputError(f"the next word is {word!r}, and the text goes on with {here!r}")
                span = start, start + len(word)
            yield self._mark(WORD, span, labels)
        if rest := text[span[1] :].strip():
            raise InputError(f"the words end, and the text goes on with {rest[:30]!r}")

    def _span_marks(self, line: int, text: str) -> Iterator[Mark]:
        for item in _items(self.records.frame[self.spans][line]) if self.spans else ():
            labels: Any = (
                dict(zip(("start", "end", "label"), item, strict=False)) if isinstance(item, list) else item
            )
            bounds = isinstance(labels, dict) and next(
                (each for each in BOUNDS if set(each) <= set(labels)), ()
            )
            if not bounds:
                raise InputError(
                    f"the span {item!r} is neither [start, end, label] nor an object with start and end"
                )
            start, end = (labels.pop(name) for name in bounds)
            if not (type(start) is type(end) is int and 0 <= start < end <= len(text)):
                raise InputError(
                    f"the span from {start!r} to {end!r} is not within its {len(text):,} characters"
                )
            found = text[start:end]
            if self.records.shortened and "\n" in text[:end] and "text" not in labels:
                raise InputError(
                    "its line breaks are CRLF in the file, and the spans may count one character for each or two. "
                    "Save it as JSON or Parquet"
                )
            if (stated := labels.pop("text", found)) != found or not found.strip():
                raise InputError(
                    f"from {start} up to {end} the text is {found!r}, and not {stated if found.strip() else 'a word'!r}"
                )
            yield self._mark(SPAN, (start, start + len(found.rstrip())), {SPAN: found.strip()} | labels)

    def _mark(self, name: str, span: tuple[int, int], labels: dict[str, Any]) -> Mark:
        """A label that the whole example has too is kept as `word_NAME` or `span_NAME`."""
        kept = {
            f"{name}_{key}" if str(key).lower() in self._taken else label_name(str(key)): (
                json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
            )
            for key, value in labels.items()
        }
        return Mark(name, span, kept, one_of_many=True)


def _items(cell: Any) -> Sequence[Any]:
    """The spans of a cell: a list of them, one alone, or a list for each field, as `datasets` holds them."""
    value = unpacked(cell) or []
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        if len({len(each) for each in value.values()}) > 1:
            raise InputError("the lists that describe its spans differ in length")
        return [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=True)]
    return value if isinstance(value, list) and not isinstance(next(iter(value), None), int) else [value]


def sharing_a_token(marks: Sequence[Mark], positions: Sequence[int]) -> int:
    """How many words or spans end in the same token as an earlier one."""
    places = [(mark.name, position) for mark, position in zip(marks, positions, strict=True) if mark.labels]
    return len(places) - len(set(places))


def note_on_sharing(count: int) -> list[str]:
    note = f"{count:,} words or spans end in the same token as another, so one activation has the labels of both."
    return [note] if count else []


def mark_lines(example_id: int, marks: Sequence[Mark], positions: Sequence[int]) -> Iterator[dict[str, Any]]:
    """An example's lines of `marks`. Marks of one name on one token are one, unless they have labels."""
    seen = set()
    for mark, position in zip(marks, positions, strict=True):
        if mark.labels or (mark.name, position) not in seen:
            seen.add((mark.name, position))
            yield {"example_id": example_id, "mark": mark.name, "position": position, **mark.labels}
