"""The hashes by which config.json identifies rewards and answers."""

import hashlib
import json


def hash_json(value: object) -> str:
    """Return the SHA-256 of `value` as JSON. Table cells that JSON lacks count as their text."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
