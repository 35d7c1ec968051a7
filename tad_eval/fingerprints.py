"""Content hashes, which identify clips, question sets, checkpoints and cache entries."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash

_JSON_ENCODER = json.JSONEncoder(sort_keys=True)


def hash_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_files_sha256(*files: Path) -> str:
    """Use this where collisions may be deliberate, since xxHash is not collision-resistant."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def hash_tensor(tensor: Any) -> str:
    import torch

    return hash_bytes(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().tobytes())


def hash_json(value: object) -> str:
    return hash_bytes(_JSON_ENCODER.encode(value).encode())
