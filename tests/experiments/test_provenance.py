import json

import numpy as np

import wqljax as wq
from wqljax.experiments.provenance import describe


def test_built_in_classes_are_named_without_their_inner_module():
    assert describe(wq.Gaussian([1.0, 2.0], 0.5)) == {
        "type": "wqljax.Gaussian",
        "settings": {"mean": [1, 2], "std": [0.5, 0.5]},
    }


def test_large_arrays_are_short_to_record_and_still_told_apart():
    zeros = np.zeros(1_000_000)
    changed = zeros.copy()
    changed[500_000] = 1
    assert describe(zeros) == describe(zeros.copy()) != describe(changed)
    assert len(json.dumps(describe(zeros))) < 200
