"""An alias of `nestc_runtime.core.hashing`, which the first release's docs name."""

from nestc_runtime.core.hashing import bucket

__all__ = ["bucket"]
