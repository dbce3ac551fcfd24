"""Settings of the process itself."""

import resource
from contextlib import suppress


def allow_many_connections() -> None:
    """Each rollout in flight may hold a socket or two, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard == resource.RLIM_INFINITY else hard), hard))
