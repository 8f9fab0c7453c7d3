"""How the ranks of one launch avoid each reading every other's shards to check them."""

import uuid
from collections.abc import Sequence

from .folder import Folder


class Vouchers:
    """A rank leaves a voucher for each part that it has written or checked.

    One counts only if it has changed since this process began, so that none from an earlier launch is
    trusted, and no two clocks have to agree.
    """

    def __init__(self, root: Folder, name: str, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.folder, self.needed = root.path(f".locks/vouchers/{name}"), world > 1
        self.earlier = {path.name: path.read_bytes() for path in self.folder.glob("*")} if self.needed else {}

    def in_turn(self, parts: Sequence[int]) -> list[int]:
        """This rank's share of some parts, and then the others', from the end that they reach last."""
        return list(dict.fromkeys([*parts[self.rank :: self.world], *parts[::-1]]))

    def give(self, run_id: str, part: int) -> None:
        if self.needed:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{run_id}.{part}").write_text(uuid.uuid4().hex)

    def has(self, run_id: str, part: int) -> bool:
        path = self.folder / f"{run_id}.{part}"
        return self.needed and path.exists() and path.read_bytes() != self.earlier.get(path.name)
