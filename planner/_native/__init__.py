"""The compiled modules, one for each binding in _ext/bindings."""

from pathlib import Path
from pkgutil import extend_path

from planner._native.sources import digest_sources

# After `pip install .`, Python started in the checkout finds this folder, which has no binaries.
__path__ = extend_path(__path__, __name__)

_CHECKOUT = Path(__file__).parents[2]
_REMEDY = "run `make build` or `pip install .` in the checkout"

try:
    from planner._native._built_from import DIGEST
except ImportError:
    raise ImportError(f"planner's C++ has not been compiled: {_REMEDY}") from None

if (_CHECKOUT / "_ext/bindings").is_dir() and digest_sources(_CHECKOUT) != DIGEST:
    raise ImportError(f"planner's C++ has changed since it was compiled: {_REMEDY}")
