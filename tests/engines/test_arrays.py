"""Operations on whole arrays against XLA, at sizes that are unrolled and at sizes that loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p

from tests.engines.running import (
    EACH_WIDTH,
    RUNS,
    assert_as_xla,
    at_both_widths,
    indices,
    traced,
    whole_floats,
)
from wqljax.engines.kernel import build

each_size = pytest.mark.parametrize("shape", [(2, 3), (5, 4), (13, 7)], ids=str)


@each_size
def test_views(shape):
    def function(x):
        rows, columns = shape
        return [
            x.T,
            jnp.diagonal(x),
            lax.empty(shape, x.dtype).at[:].set(x),
            x.reshape(columns, rows)[::-1, 1:],
            (x + 1).T.reshape(-1)[1::2],
            lax.broadcast_in_dim(x, (columns, 2, rows), (2, 0)),
            lax.broadcast_in_dim(x, (1, columns, rows), (2, 1)),
            x[:, :1] * x[0] + jnp.arange(columns),
            jnp.concatenate([x, x[:0], 2 * x[:1]]),
            jnp.stack([x, -x], -1),
            lax.pad(x, x[0, 0], [(1, 2, 1), (-1, 3, 0)]),
            lax.pad(x[:0], 7.0, [(2, 1, 0), (0, 0, 0)]),
            jnp.tile(x, (2, 2)) + np.arange(4.0 * x.size).reshape(2 * rows, -1),
            jnp.where(np.arange(x.size).reshape(shape) % 3 == 0, x, jnp.tril(x)),
            x.astype(jnp.bfloat16) * np.arange(x.size).astype(jnp.bfloat16).reshape(shape),
            x[0, 0].astype(jnp.bfloat16) + np.array([np.inf, -0.5, 1e-3], jnp.bfloat16),
            x[0, 0].astype(jnp.bfloat16) + np.arange(-60, 60).astype(jnp.bfloat16),
            (x[0, 0] > 0) ^ (np.arange(150) % 7 == 0),
        ]

    assert_as_xla(function, whole_floats(0, *shape))


@each_size
@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", "bfloat16"])
def test_reads_out_of_range(shape, dtype):
    def function(table, x, i, many):
        return [
            [y[i[0]], y[i[0], i[1]], lax.dynamic_slice(y, i.astype(jnp.uint32), (2, 2))]
            + [y.at[many].get(mode=mode) for mode in ("clip", "fill")]
            + [y[many, many[::-1]], y[:, many], y[i[0].astype(jnp.int8)]]
            + [jnp.take_along_axis(y, many[: len(y), None] % 9, 1, mode="clip")]
            for y in (table, x)
        ]

    x = whole_floats(0, *shape).astype(jnp.dtype(dtype))
    batch = x, indices(1, shape[1], 2), indices(2, shape[0], 13)
    assert_as_xla(function, *batch, shared=(jnp.array(x[3]),), targets=EACH_WIDTH)


@each_size
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_writes_out_of_range(shape, dtype):
    def function(x, i, many):
        values = jnp.arange(len(many), dtype=dtype)
        return [
            x.at[i[0], i[1]].set(50),
            x.at[i[0]].add(x[0]),
            x.at[:, i[1]].multiply(3),
            x.at[many, many[::-1]].add(values),
            x.at[many].max(values[:, None], mode="clip"),
            lax.dynamic_update_slice(x, x[1:, :2] + 1, i),
            jax.vmap(lambda row, k: row.at[k].min(-4))(x, many[: len(x)]),
            jnp.bincount(many, length=5),
        ]

    x = whole_floats(0, *shape).astype(dtype)
    batch = x, indices(1, shape[1], 2), indices(2, shape[0], 13)
    assert_as_xla(function, *batch, targets=EACH_WIDTH)


STENCILS = {
    "gather": lambda v: jnp.maximum(v[np.arange(50) // 2], v[np.arange(50)[::-1]]) + 1,
    "pad": lambda v: jnp.pad(v, 1)[2:] - jnp.pad(v, 1)[:-2],
    "reverse": lambda v: v[::-1][::-1][::-1][::-1][::-1] ^ 5,
}


@pytest.mark.parametrize("name", STENCILS)
@pytest.mark.parametrize(
    "read", [lambda v, i: v[i], lambda v, i: v[:25] + v[25:]], ids=["one", "all"]
)
def test_code_grows_only_in_step_with_a_python_loop(name, read):
    def function(v, i):
        for _ in range(60):
            v = STENCILS[name](v)
        return read(v, i)

    batch = whole_floats(0, 50).astype(np.int32), indices(1, 50)
    program = traced(function, batch)
    assert len(build.scheduled(program, build.lowered(program)).live) < 60 * 200
    with jax.disable_jit():
        expected = function(*(jnp.asarray(x[0]) for x in batch))
    np.testing.assert_array_equal(at_both_widths(function, *batch)[0], expected)


def with_nans(x):
    random = np.random.default_rng(0)
    specials = random.choice(np.float32([np.nan, np.inf, -np.inf]), x.shape)
    return np.where(random.random(x.shape) < 0.04, specials, x)


@each_size
def test_reductions(shape):
    def function(x):
        reductions = [jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any, jnp.all]
        found = [f(x, axis) for f in reductions for axis in (0, 1, None)]
        running = [
            f(x, axis, back)
            for f in (lax.cumsum, lax.cummax)
            for axis, back in ((0, False), (1, True))
        ]
        windows = [
            lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 1), "SAME"),
            lax.reduce_window(
                x, -jnp.inf, lax.max, (1, 2), (1, 1), [(0, 1), (1, 1)], (2, 1), (1, 2)
            ),
        ]
        return found, running, windows, x[:0].sum(0), jnp.sign(x).prod(1), jnp.cumsum(x > 0)

    assert_as_xla(function, with_nans(whole_floats(0, *shape)), rtol=0)


def test_a_long_sum_keeps_its_small_terms():
    x = np.full((RUNS, 50_000), 0.1, np.float32)
    total, running, product = at_both_widths(
        lambda x: (x.sum(), x.cumsum()[-1], x @ jnp.ones(len(x))), x
    )
    np.testing.assert_allclose([total, running, product], 5_000, rtol=1e-7)


@each_size
def test_matrix_products(shape):
    def function(x, y):
        return [
            x @ y.T,
            x.T @ y[:, 0],
            x[0] @ y[1],
            jnp.einsum("ab,ab->a", x, y),
            jnp.einsum("ab,ab", x, y),
            jnp.einsum("abc,adc->dab", jnp.stack([x, y]), jnp.stack([y, y + 1])),
            x.astype(jnp.int32) @ y.T.astype(jnp.int32),
            (x > 0) @ (y > 5).T,
        ]

    assert_as_xla(function, whole_floats(0, *shape), whole_floats(1, *shape), rtol=0)


@each_size
def test_sorts_are_stable_and_put_nan_last(shape):
    def function(x):
        by_two = lax.sort((x[:, 0], -x[:, 1], jnp.arange(len(x))), num_keys=2)
        found = [jnp.sort(x, 0), jnp.argsort(x, 1), jnp.argsort(x.ravel(), descending=True), by_two]
        return found, lax.top_k(x, 2), jnp.searchsorted(jnp.sort(x[0]), x[:, 1]), jnp.median(x)

    assert_as_xla(function, with_nans(whole_floats(0, *shape, bound=3)), rtol=0)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_cholesky_factors_and_triangular_solves(size):
    def function(x, b):
        matrix = x @ x.swapaxes(1, 2) + 30 * jnp.eye(size)
        solves = [
            lax.linalg.triangular_solve(
                matrix,
                b if left else b.swapaxes(1, 2),
                left_side=left,
                lower=lower,
                transpose_a=turned,
            )
            for left, lower, turned in itertools.product([False, True], repeat=3)
        ]
        unit = lax.linalg.triangular_solve(x[0] / 9, b[0], left_side=True, unit_diagonal=True)
        return jnp.linalg.cholesky(matrix), jnp.linalg.cholesky(-matrix[0]), solves, unit

    assert_as_xla(
        function, whole_floats(0, 2, size, size), whole_floats(1, 2, size, 2), rtol=1e-3, atol=1e-4
    )


def test_the_hash_of_random_draws_broadcasts_its_arguments():
    def function(x):
        each = [
            (x[0, 0], x[1, 1], x[0], x[1]),
            (x[:, :1], x[:, 1:2], x[:1], x[1:2]),
            (x, x, x[0, 0], x[2, 2]),
        ]
        return [threefry2x32_p.bind(*words) for words in (*each, (x[0, 0], x[0, 1], x[:0], x[:0]))]

    assert_as_xla(function, whole_floats(0, 13, 3).view(np.uint32))


DRAWS = {
    "bits": lambda key: [jax.random.bits(key, (3,), dtype) for dtype in ("uint8", "uint32")],
    "keys": lambda key: jax.random.key_data(jax.random.split(jax.random.fold_in(key, 3), 40)),
    "uniform": lambda key: [jax.random.uniform(key, shape) for shape in ((), (2, 3), (9, 11))],
    "integers": lambda key: [jax.random.randint(key, (5,), -3, 1_000), jax.random.bernoulli(key)],
    "orders": lambda key: [jax.random.permutation(key, 40), jax.random.choice(key, 9, (3,), False)],
    "choices": lambda key: [
        jax.random.categorical(key, jnp.arange(4.0)),
        jax.random.choice(key, 3, (4,), p=jnp.array([0.5, 0.25, 0.25])),
    ],
    "transformed": lambda key: [
        getattr(jax.random, name)(key, (2,))
        for name in ("normal", "exponential", "gumbel", "laplace", "logistic", "cauchy")
    ],
    "truncated_normal": lambda key: jax.random.truncated_normal(key, -1, 2, (2,)),
    "multivariate_normal": lambda key: jax.random.multivariate_normal(
        key, jnp.ones(3), 1 + jnp.eye(3)
    ),
    "gamma": lambda key: jax.random.gamma(key, jnp.array([0.3, 5.0])),
    "dirichlet": lambda key: jax.random.dirichlet(key, jnp.linspace(0.5, 9, 40)),
    "beta_and_t": lambda key: [jax.random.beta(key, 2.0, 3.0), jax.random.t(key, 4.0)],
    "counts": lambda key: [
        [jax.random.poisson(key, rate) for rate in (0.5, 40.0)],
        jax.random.binomial(key, jnp.array([5, 200]), 0.3),
        jax.random.geometric(key, 0.2),
    ],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_jax_random(name):
    def function(seed):
        return DRAWS[name](jax.random.key(seed))

    is_exact = name in ("bits", "keys", "uniform", "integers", "orders", "choices", "counts")
    tolerances = {} if is_exact else {"rtol": 1e-4, "atol": 1e-6}
    assert_as_xla(function, np.arange(RUNS, dtype=np.uint32), **tolerances)
