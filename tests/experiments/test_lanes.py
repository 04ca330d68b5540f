"""Runs in a vector's lanes do what `vmap` does, with the bits of a run alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from wqljax.core.policies import greedy_policy
from wqljax.experiments.lanes.batches import over_runs
from wqljax.experiments.lanes.normals import erf_inv
from wqljax.experiments.lanes.survey import suits_lanes
from wqljax.indexing import entry, with_entry

# Two sets of lanes, with some to spare.
RUNS = 70


def reads_and_writes_a_row(table, at, x):
    return with_entry(table, entry(table, at // 2) * 0.3 + x, at)


def updates_as_users_do(table, at, x):
    table = table.at[at, at % 3].add(x * table[at - 1].max()).at[at - 2].set(table[0] * 0.7)
    return table.at[at].max(x).at[1, 2].multiply(0.9).at[at + 1, 0].min(-x)


def writes_out_of_range(table, at, x):
    return table.at[5 * at - 40, 1].set(x).at[7 * at].add(x, mode="clip")


def branches(table, at, x):
    def long(row):
        for _ in range(9):
            row = row * 0.9 + x
        return row

    row = lax.switch(at % 3, [long, lambda row: row[::-1], lambda row: row * 0], entry(table, at))
    return with_entry(table, row, at)


def divides(table, at, x):
    row = entry(table, at)
    first = row[0] / jnp.sqrt(1 + x * x) + row[1] / (table.shape[0] + jnp.sin(1.0))
    return with_entry(table, (row + first) / (3 + abs(x)), at) / (1.5 + abs(x))


def draws(table, at, x):
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), at), (3,))
    return table.at[at].set(noise * x + jnp.exp(-abs(table[at])))


def loops_a_number_of_times_of_its_own(table, at, x):
    return lax.fori_loop(0, at, lambda row, table: table.at[row].add(x), table)


def scatters_two_rows(table, at, x):
    return table.at[jnp.stack([at, 0])].add(x)


IN_LANES = [
    reads_and_writes_a_row,
    updates_as_users_do,
    writes_out_of_range,
    branches,
    divides,
    draws,
]
IN_TURN = [loops_a_number_of_times_of_its_own, scatters_two_rows]


# Few rows are chosen among, and many are indexed.
@pytest.mark.parametrize("rows", [5, 12])
@pytest.mark.parametrize("step", IN_LANES + IN_TURN)
def test_lanes_agree_with_vmap_and_exactly_with_lone_runs(step, rows):
    def run(steps, own):
        table, first, x = own
        x /= steps
        return lax.fori_loop(0, steps, lambda k, table: step(table, (first + k) % rows, x), table)

    random = np.random.default_rng(0)
    tables, x = (np.float32(random.normal(size=shape)) for shape in ((RUNS, rows, 3), RUNS))
    batch = (tables, random.integers(0, rows, RUNS, np.int32), x)
    each = jax.jit(lambda batch, steps, zero: over_runs(run, steps, batch, zero))

    together = each(batch, 7, np.float32(-0.0))
    assert_allclose(together, jax.vmap(run, (None, 0))(7, batch), rtol=1e-5, atol=1e-5)
    assert_array_equal(each([x[-3:] for x in batch], 7, np.float32(-0.0)), together[-3:])
    traced = jax.make_jaxpr(run)(7, [x[0] for x in batch])
    assert suits_lanes(traced.jaxpr, [False, True, True, True]) == (step in IN_LANES)


def in_lanes(run, batch):
    return jax.jit(lambda batch, zero: over_runs(run, None, batch, zero))(batch, np.float32(-0.0))


def test_an_index_may_have_a_type_too_narrow_for_the_tables_length():
    def run(_, own):
        table, at = own
        row = lax.dynamic_slice(table, [at], [1])
        return lax.dynamic_update_slice(table.at[at + 1].add(row[0]), -row, [at])

    tables, at = np.tile(np.arange(300, dtype=np.float32), (8, 1)), np.uint8(30 * np.arange(8))
    expected = tables.copy()
    expected[range(8), at], expected[range(8), at + 1] = -1.0 * at, 2.0 * at + 1
    assert_array_equal(in_lanes(run, (tables, at)), expected)


@pytest.mark.parametrize("wrap", [jax.jit, jax.custom_jvp])
def test_a_users_function_may_be_called_computed_once(wrap):
    def computed_once(x):
        return 2 * x

    function = wrap(computed_once)
    if wrap is jax.custom_jvp:
        function.defjvps(lambda tangent, *_: 2 * tangent)
    x = np.arange(8, dtype=np.float32)
    assert_array_equal(in_lanes(lambda _, x: function(x), x), 2 * x)


@pytest.mark.parametrize("rows", [5, 12])
@pytest.mark.parametrize("is_shared", [True, False])
def test_code_does_not_grow_with_a_long_row(is_shared, rows):
    def run(_, own):
        table, at = own

        def step(k, table):
            return with_entry(table, entry(table, at) + 1, k if is_shared else at + k)

        return lax.fori_loop(3, 4, step, table)

    def batch(width):
        return np.arange(8 * rows * width).reshape(8, rows, width), np.arange(8) % 2

    def lines(width):
        traced = jax.make_jaxpr(lambda batch, zero: over_runs(run, None, batch, zero))
        return str(traced(batch(width), np.float32(-0.0))).count(" = ")

    assert lines(200) == lines(100)
    expected, at = batch(100)
    expected[range(8), 3 if is_shared else at + 3] = expected[range(8), at] + 1
    assert_array_equal(in_lanes(run, batch(100)), expected)
    # An epoch's report is written so, and asking for a long one must not change a run's bits.
    traced = jax.make_jaxpr(run)(None, [x[0] for x in batch(100)])
    assert suits_lanes(traced.jaxpr, [True, True]) == is_shared


@pytest.mark.parametrize("axis", [0, 1])
def test_an_agent_may_vmap_a_policy_over_any_axis(axis):
    def run(_, scores):
        return jax.vmap(lambda row: greedy_policy(row, None), axis, axis)(scores)

    scores = np.float32(np.random.default_rng(0).normal(size=(8, 3, 3)))
    assert_array_equal(in_lanes(run, scores), scores == scores.max(2 - axis, keepdims=True))


def test_what_vmap_cannot_do_runs_in_turn():
    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    x = np.arange(8, dtype=np.float32)
    assert_array_equal(in_lanes(lambda _, x: double.bind(x), x), 2 * x)


def test_erf_inv_matches_scipy_out_to_the_last_float():
    edge = 1 - np.geomspace(6e-8, 0.1, 500)
    x = np.float32([*np.linspace(-1, 1, 2_001), *edge, *-edge, 1e-30, 1.5, np.nan])
    assert_allclose(jax.jit(erf_inv)(x), special.erfinv(np.float64(x)), rtol=1e-6)
