from itertools import pairwise

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

generators = st.integers(0, 2**16).map(np.random.default_rng)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def blocks(steps):
    """The bounds of two or more blocks that make up `steps` steps."""
    return st.sets(st.integers(1, steps - 1), min_size=1, max_size=5).map(
        lambda cuts: list(pairwise([0, *sorted(cuts), steps]))
    )
