"""The journal's clock."""

import time

SECOND = 1_000_000
# Another client's files don't say whether it is still at work, and an agent can be silent for long.
QUIET = 15 * 60 * SECOND


def now() -> int:
    """Return microseconds since the Unix epoch."""
    return time.time_ns() // 1000
