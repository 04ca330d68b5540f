"""Seeded random programs, with nested loops and branches, through the generator and through XLA.

They compute with int32, whose wrapping sums and products are exact in any order.
"""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.engines import running

# In registers, unrolled from memory, and in loops.
SHAPES = [(2, 3), (4, 4), (3, 7), (6, 6), (9, 5), (2, 35)]


def new_table(choose, tables, numbers):
    x, y, i, j = choose(tables), choose(tables), choose(numbers), choose(numbers)
    rows, columns = x.shape
    return choose(
        [
            lambda: x + y,
            lambda: x * 3 ^ y >> 1,
            lambda: jnp.where(x > y, x, i),
            lambda: jnp.where(i > j, x, y),
            lambda: x[::-1],
            lambda: x.T.reshape(x.shape),
            lambda: jnp.roll(x, 1, 1),
            lambda: x + y[i % rows],
            lambda: x - y.max(1, keepdims=True),
            lambda: x.at[i % rows, j % columns].add(i),
            lambda: x.at[i % (rows + 1)].set(y[j % rows]),
            lambda: x.at[y[:, 0] % rows, y[:, 1] % columns].add(y[:, 2]),
            lambda: lax.dynamic_update_slice(x, y[1:, 1:], (i % 3, j % 3)),
            lambda: x[y[:, 0] % rows],
            lambda: jnp.cumsum(x, choose([0, 1])),
            lambda: jnp.sort(x, choose([0, 1])),
            lambda: x @ y.T @ x,
            lambda: jnp.full_like(x, i),
            lambda: x,
        ]
    )()


def new_number(choose, tables, numbers):
    x, i, j = choose(tables), choose(numbers), choose(numbers)
    return choose(
        [
            lambda: x[i % len(x), j % x.shape[1]],
            lambda: x[i, j],
            lambda: x.sum(),
            lambda: x[i % len(x)].argmax(),
            lambda: i * 5 + j,
            lambda: lax.div(i, j),
            lambda: jnp.int32(2),
        ]
    )()


def block(seed, depth, tables, numbers):
    """Two tables and a number. The same seed gives the same program whenever JAX traces it."""
    generator, tables, numbers = random.Random(seed), list(tables), list(numbers)

    def choose(options):
        # Mostly the newest, so that little of the program is dead.
        is_value = not callable(options[0])
        return generator.choice(options[-3:] if is_value and generator.random() < 0.7 else options)

    def inner(*carry, seed):
        return block(seed, depth - 1, [*tables, *carry[:2]], [*numbers, *carry[2:]])

    for _ in range(generator.randint(1, 5)):
        kind, first = generator.random(), generator.getrandbits(30)
        if kind < 0.55 or (kind >= 0.7 and not depth):
            tables.append(new_table(choose, tables, numbers))
            continue
        if kind < 0.7:
            numbers.append(new_number(choose, tables, numbers))
            continue
        carry, test = (choose(tables), choose(tables), choose(numbers)), choose(numbers)
        if kind < 0.85:
            arms = [
                lambda *x, k=first + k: inner(*x, seed=k) for k in range(generator.randint(2, 3))
            ]
            *made, number = lax.switch(test % 3, arms, *carry)
        else:
            turns = test % 4 if generator.random() < 0.7 else 2
            *made, number = lax.fori_loop(
                0, turns, lambda k, x, s=first: inner(*x, k, seed=s), carry
            )
        tables += made
        numbers.append(number)
    return tables[-1], choose(tables), numbers[-1]


def check(seed):
    shape, generator = SHAPES[seed % len(SHAPES)], np.random.default_rng(seed)
    shapes = [(running.RUNS, *x) for x in (shape, shape, ())]
    batch = tuple(generator.integers(-20, 20, x, np.int32) for x in shapes)
    shared = (generator.integers(-20, 20, shape, np.int32), np.int32(seed % 5))

    def program(table, number, *state):
        def step(k, x):
            return block(seed, 2, [jnp.asarray(table), *x[:2]], [number, k, x[2]])

        return lax.fori_loop(0, 3, step, state)

    running.assert_as_xla(program, *batch, shared=shared, targets=running.EACH_WIDTH)


@pytest.mark.parametrize("seed", range(36))
def test_a_random_program_gives_what_xla_gives(seed):
    check(seed)
