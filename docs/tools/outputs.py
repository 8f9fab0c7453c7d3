"""Runs the commands of the guide's pages, and puts what they print into the `text` block that follows each.

A chart that a page shows from figures/ is copied there. Give pages' paths to run only those.
"""

import io
import math
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

from midstream.cli import main
from midstream.system import terminal

DOCS = Path(__file__).resolve().parents[1]
GUIDE = [
    DOCS / f"{name}.md"
    for name in ("tutorial", "where", "evidence", "circuits", "greater-than", "edges", "steering")
]
EXAMPLE = re.compile(r"(?s)(```sh\n((?:extract|midstream) [^`]*?)```\n)(\n```text\n(.*?)```\n)?")


def printed(commands: str) -> str:
    """What the last of them prints."""
    text = io.StringIO()
    for line in commands.replace("\\\n", "").splitlines():
        sys.argv, text = ["midstream", *shlex.split(line.removeprefix("midstream "))], io.StringIO()
        try:
            with redirect_stdout(text), redirect_stderr(text):
                main()
        except SystemExit as ended:
            if ended.code:
                raise RuntimeError(f"{line}\n{text.getvalue()}") from None
    return text.getvalue()


def rerun(page: str) -> str:
    """In the current folder, which needs docs/."""

    def renewed(example: re.Match[str]) -> str:
        text = printed(example[2])
        return example[1] + f"\n```text\n{text}```\n" * bool(example[3])

    return EXAMPLE.sub(renewed, page)


if __name__ == "__main__":
    terminal.LOG_EVERY_SECONDS = math.inf
    for path in [Path(each).resolve() for each in sys.argv[1:]] or GUIDE:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            Path("docs").symlink_to(DOCS)
            path.write_text(page := rerun(path.read_text()))
            for chart in Path().glob("*.png"):
                if f"figures/{chart.name}" in page:
                    shutil.copy(chart, DOCS / "figures")
