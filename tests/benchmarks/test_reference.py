"""The quick rows of `make reference`, with the seeds and tolerance of the whole."""

import pytest

from benchmarks.reference import compare, describe, reference_rows
from tests.support import VARIANTS

ROWS = {f"{row['task']} {describe(row)}": row for row in reference_rows()}


def test_the_table_has_every_agent_on_every_task():
    tasks = ("chain", "river_swim", "six_arms", "taxi")
    agents = [" ".join(form.values()) for form in VARIANTS]
    agents += ["double_boltzmann_ql", "bql", "delayed_ql", "mbie_eb"]
    assert set(ROWS) == {f"{task} {agent}" for task in tasks for agent in agents} - {"taxi mbie_eb"}


@pytest.mark.parametrize(
    "name",
    [
        "chain gaussian optimistic posterior",
        "chain gaussian posterior mean",
        "chain particles posterior optimistic",
        pytest.param("river_swim gaussian posterior posterior", marks=pytest.mark.backend),
        "river_swim particles posterior posterior",
        pytest.param("six_arms gaussian optimistic optimistic", marks=pytest.mark.backend),
        "six_arms particles optimistic mean",
        "taxi gaussian optimistic optimistic",
        "chain bql",
        "chain mbie_eb",
        "river_swim delayed_ql",
        "taxi double_boltzmann_ql",
    ],
)
def test_a_row_is_met(name):
    measured, expected, tolerance = compare(ROWS[name])
    assert measured == pytest.approx(expected, abs=tolerance)
