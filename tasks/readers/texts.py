"""Bytes as text."""

import codecs
import re

from ...system.errors import InputError

USUAL = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
LATIN = ("cp1252", "cp1250", "cp1254")
ENCODINGS = (
    *USUAL,
    *LATIN[1:],
    *("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc-jp", "gb18030", "big5hkscs", "cp949"),
)
CURE = "Save the file as UTF-8, or name its encoding with --encoding."


def detect(data: bytes, notes: list[str]) -> str:
    import chardet

    few = len(data) - len(data.decode("ascii", "ignore")) < 6  # too few letters to tell a language by
    allowed = USUAL if few else ENCODINGS
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=allowed)["encoding"]
    encoding = codecs.lookup(found or "utf-8").name
    if data.isascii() and not encoding.startswith("utf"):  # more may follow in a stream
        return "utf-8"
    if not encoding.startswith("utf"):
        _require_one_encoding(data, encoding)
        words = re.findall(r"\w{0,12}[^\0-\x7f]+\w{0,12}", data.decode(encoding, "replace"))[:3]
        notes.append(
            f"The file was read as {found}, which gives {', '.join(words)[:80]}. If that is wrong, give --encoding."
        )
    return encoding


def _require_one_encoding(data: bytes, encoding: str) -> None:
    """A code page reads any bytes, so no error would show that some lines are in something else."""
    lines = {number: line for number, line in enumerate(data.splitlines(), 1) if not line.isascii()}
    others = [number for number, line in lines.items() if "\ufffd" in line.decode(errors="replace")]
    if others and len(others) < len(lines) * (1 if encoding in LATIN else 0.5):
        raise InputError(f"Line {others[0]} is not UTF-8, and line {min(lines.keys() - others)} is. {CURE}")
    unlikely = rb"(?!(.)\1\1)[\x80-\xff]{%d}" % (
        4 if encoding == "cp1252" else 6
    )  # in a word of Latin letters
    for number in others if encoding in LATIN else ():
        if re.search(unlikely, lines[number]):
            raise InputError(
                f"Line {number} is not UTF-8, and too little of the file is like it to tell what it is. {CURE}"
            )


def decode(data: bytes, encoding: str) -> str:
    """With `\\n` for line ends."""
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise not_valid(data[: error.start].count(b"\n") + 1, encoding) from None
    return plain(text.replace("\r\n", "\n").replace("\r", "\n"), 1)


def plain(text: str, line: int) -> str:
    """Some text that starts at `line`, without what only marks a file's start or end."""
    if "\0" in text:
        line += text[: text.index("\0")].count("\n")
        raise InputError(f"Line {line} holds a NUL byte, so this is not a text file.")
    return (text.lstrip("\ufeff") if line == 1 else text).removesuffix("\x1a")


def not_valid(line: int, encoding: str) -> InputError:
    return InputError(f"Line {line} is not valid {encoding.upper()}. {CURE}")
