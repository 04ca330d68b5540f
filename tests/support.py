"""What several test files share."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import wqljax as wq

ROOT = Path(__file__).parent.parent
STORED_V1 = ROOT / "tests" / "data" / "results_v1.nc"

FORMS = [
    {"family": family, "exploration": exploration, "estimator": estimator}
    for family, exploration, estimator in itertools.product(
        ("gaussian", "particles"), ("optimistic", "posterior"), ("mean", "optimistic", "posterior")
    )
]


def each_of(forms):
    return pytest.mark.parametrize("form", forms, ids=lambda form: "-".join(form.values()))


def random_task(seed=0, horizon=7):
    """Four states, the last terminal, three actions, and rewards of both signs."""
    random = np.random.default_rng(seed)
    return wq.FiniteMDP.from_arrays(
        random.dirichlet([3, 3, 3, 1], (4, 3)),
        random.uniform(-1, 2, (4, 3, 4)),
        initial=[0.25, 0.75, 0, 0],
        terminal=[False, False, False, True],
        discount=0.9,
        horizon=horizon,
    )
