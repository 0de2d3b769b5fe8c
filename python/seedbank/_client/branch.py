"""Giving a checkpoint the root seed of a branch that starts from it.

The server restores the changed snapshot, so later checkpoints and joins have the new seed too.
"""

import base64
import hashlib
import json
from typing import Any

STATE = "branch name"
"""A member has a state of this name, which no generator can have, once a branch has begun."""


def reseeded(snapshot: bytes, name: bytes, seed: int) -> bytes | None:
    """Returns the snapshot with that root seed, or None if it is to be restored as it is.

    That is so if it has the seed, if the branch has begun already, or if it is damaged.
    """
    try:
        document = json.loads(snapshot)
        # A new checksum must not hide damage from the server, which knows best how to report it.
        if document.pop("sha256") != _checksum(document):
            return None
        contents = document["contents"]
        begun = [it["states"].get(STATE, {}).get("base64") for it in contents.get("members", ())]
        if contents["root_seed"] == str(seed) or base64.b64encode(name).decode() in begun:
            return None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    contents["root_seed"] = str(seed)
    return json.dumps({"sha256": _checksum(document), **document}).encode()


def _checksum(document: Any) -> str:
    """Hashes the canonical form of RFC 8785. A snapshot's only numbers are small integers."""
    text = json.dumps(_sorted(document), separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda it: it.encode("utf-16-be"))
        return {key: _sorted(value[key]) for key in keys}
    return [_sorted(it) for it in value] if isinstance(value, list) else value
