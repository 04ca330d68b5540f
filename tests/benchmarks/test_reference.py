"""The quick rows of `make reference`, with the seeds and tolerance of the whole."""

import pytest

from benchmarks.reference import FORM, compare, reference_rows
from tests.support import FORMS

ROWS = {" ".join(row[name] for name in ("task", *FORM)): row for row in reference_rows()}


def test_the_table_has_every_form_on_every_task():
    tasks = ("chain", "river_swim", "six_arms", "taxi")
    assert set(ROWS) == {" ".join([task, *form.values()]) for task in tasks for form in FORMS}


@pytest.mark.parametrize(
    "name",
    [
        "chain gaussian optimistic posterior",
        "chain gaussian posterior mean",
        "chain particles posterior optimistic",
        "river_swim gaussian posterior posterior",
        "river_swim particles posterior posterior",
        "six_arms gaussian optimistic optimistic",
        "six_arms particles optimistic mean",
        "taxi gaussian optimistic optimistic",
    ],
)
def test_a_row_is_met(name):
    measured, expected, tolerance = compare(ROWS[name])
    assert measured == pytest.approx(expected, abs=tolerance)
