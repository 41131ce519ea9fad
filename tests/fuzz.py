"""Which cases Hypothesis tries: the same in every run, or with FUZZ=30, 30 times as many new."""

import os

from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

SEARCH = int(os.environ.get("FUZZ", "0"))

if not SEARCH:
    # Hypothesis also draws the literals of whichever of our modules are imported, even when it is
    # derandomized. The cases would depend on the tests that a worker happened to run before.
    providers.is_local_module_file = lambda path: False


def fuzz(examples=100):
    return settings(
        max_examples=examples * (SEARCH or 1),
        derandomize=not SEARCH,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
