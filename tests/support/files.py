"""Damaging and comparing stores."""

import hashlib


def contents(store):
    """The checksum of each file that holds data, by its path."""
    return {
        str(path.relative_to(store)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(store.rglob("*"))
        if path.is_file() and ".locks" not in path.parts and not path.name.startswith(("catalog.", "local."))
    }


def damage(path, how):
    data = bytearray(path.read_bytes())
    if how == "delete":
        path.unlink()
    elif how == "truncate":
        path.write_bytes(data[: len(data) // 2])
    else:
        data[len(data) // 2] ^= 0x01
        path.write_bytes(data)
