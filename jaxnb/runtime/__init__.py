"""Performance optimizations. `jaxnb.core.ensemble` is the reference implementation."""

from jaxnb.backend.execution import force
from jaxnb.backend.threads import limit_threads

__all__ = ["force", "limit_threads"]
