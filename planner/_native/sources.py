"""The fingerprint that ties compiled modules to the sources they were built from."""

import hashlib
from pathlib import Path


def digest_sources(checkout: Path) -> str:
    digest = hashlib.sha256()
    for pattern in ("_ext/**/*.[ch]pp", "_ext/**/*.p[xy][dx]", "planner/**/*.h"):
        for path in sorted(checkout.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
