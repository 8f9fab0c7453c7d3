"""A hook for MkDocs. A link to a file outside docs/ works only in the repository, so the site keeps just its text."""

import posixpath
import re
from typing import Any


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def kept(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page.file.src_uri), link[2]))
        return link[1] if target.startswith("../") else link[0]

    return re.sub(r"\[([^\]]+)\]\((\.\./[^)]+)\)", kept, markdown)
