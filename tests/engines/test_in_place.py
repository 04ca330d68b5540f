"""A table is overwritten only when nothing needs its old entries, and then it is not copied."""

import numpy as np
import pytest
from jax import lax

from tests.engines.running import RUNS, assert_as_xla, by_kernel, traced, whole_floats
from wqljax.engines.kernel import build, translate

ROWS = 40
AT = np.random.default_rng(0).integers(ROWS, size=RUNS, dtype=np.int32)


def the_old_table_is_read_where_the_new_one_says(a, b, i):
    new = a.at[i].add(1)
    return new, b + a[new[i, 0].astype(int) * 0 + i]


def both_versions_are_kept(a, b, i):
    return a.at[i].set(b[0]), a


def two_writes_start_from_one_table(a, b, i):
    return a.at[i].add(1), a.at[i // 2].add(2)


def a_view_outlives_the_write(a, b, i):
    view, new = a[::-1], a.at[i].add(5)
    return new, b + view * (new[i, 0] > 0)


def a_table_moves_within_itself(a, b, i):
    return lax.dynamic_update_slice(a, a[:-3], (i % 4, 0)), b[::-1] + 1


def tables_swap(a, b, i):
    return b, a.at[i].add(1)


def each_table_is_made_from_both(a, b, i):
    return a + b, a - b


def the_indices_come_from_the_table(a, b, i):
    return a.at[abs(a[:, 0]).astype(int) % ROWS, 0].add(a[:, 0] % 2), b


def one_arm_writes_what_is_read_afterwards(a, b, i):
    new = lax.cond(i % 2 == 0, lambda: a.at[i].add(1), lambda: a)
    return new, b + new - a


def the_arms_return_each_others_tables(a, b, i):
    return lax.switch(i % 4, [lambda: (b, a), lambda: (a, a), lambda: (a.at[i].add(1), b)])


def a_loop_writes_what_it_also_captures(a, b, i):
    return lax.fori_loop(0, i % 3, lambda k, x: x.at[k].add(a[k - 1]), a), b


def a_loop_carries_one_table_twice(a, b, i):
    return lax.fori_loop(0, i % 3, lambda k, x: (x[0].at[k].add(1), x[1].at[k].add(2)), (a, a))


def a_loops_test_writes(a, b, i):
    def goes_on(carry):
        return carry[1] + carry[0].at[i].add(99)[i // 2, 0] * 0 < 2

    return lax.while_loop(goes_on, lambda x: (x[0] + 1, x[1] + 1), (a, 0))[0], b


HAZARDS = [
    the_old_table_is_read_where_the_new_one_says,
    both_versions_are_kept,
    two_writes_start_from_one_table,
    a_view_outlives_the_write,
    a_table_moves_within_itself,
    tables_swap,
    each_table_is_made_from_both,
    the_indices_come_from_the_table,
    one_arm_writes_what_is_read_afterwards,
    the_arms_return_each_others_tables,
    a_loop_writes_what_it_also_captures,
    a_loop_carries_one_table_twice,
    a_loops_test_writes,
]
TABLES = whole_floats(0, ROWS, 2), whole_floats(1, ROWS, 2)


def repeated(step):
    return lambda a, b, i: lax.fori_loop(0, 3, lambda k, x: step(*x, (i + k) % ROWS), (a, b))


@pytest.mark.parametrize("step", HAZARDS)
def test_a_write_that_is_not_safe_in_place_gets_a_copy(step):
    assert_as_xla(repeated(step), *TABLES, AT, rtol=0)


@pytest.mark.parametrize("step", HAZARDS[:4])
def test_those_tests_catch_a_generator_that_always_writes_in_place(step, monkeypatch, own_caches):
    def claim(self, value, operation):
        return translate.stored(self._live[value])

    monkeypatch.setattr(translate._Frame, "_claim", claim)
    with pytest.raises(AssertionError):
        assert_as_xla(repeated(step), *TABLES, AT, rtol=0)


def a_read_follows_the_write_in_the_source(a, b, i):
    return a.at[i].add(1), b.at[i].set(a[i - 1])


def a_branch_writes(a, b, i):
    return lax.cond(i % 2 == 0, lambda: (a.at[i].add(1), b), lambda: (a, b.at[0].set(a[i])))


def an_inner_loop_writes(a, b, i):
    return lax.fori_loop(0, i % 3, lambda k, x: x.at[k].add(b[k]), a), b


def eligibility_traces(a, b, i):
    traces = (b / 2).at[i].add(1)
    return a + a[i, 0] % 2 * traces, traces


@pytest.mark.parametrize(
    "step",
    [
        a_read_follows_the_write_in_the_source,
        a_branch_writes,
        an_inner_loop_writes,
        eligibility_traces,
    ],
)
def test_a_safe_write_needs_no_memory_beyond_the_tables(step):
    assert_as_xla(repeated(step), *TABLES, AT, rtol=0)
    program = traced(repeated(step), (*TABLES, AT))
    planned = build.scheduled(program, build.lowered(program))
    assert (planned.results, planned.scratch) == ([0, 1], [])


def test_only_the_state_is_ever_overwritten():
    table = TABLES[0][0].copy()
    program = traced(lambda table, i: table.at[i].set(99.0), (AT,), (table,))
    found = by_kernel(program, (AT,), (table,))
    np.testing.assert_array_equal(table, TABLES[0][0])
    np.testing.assert_array_equal((found == 99).all(2), AT[:, None] == np.arange(ROWS))
