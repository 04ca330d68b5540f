"""The runner on a program that has nothing to do with agents, and whose answers are plain sums."""

import pytest

from tests.experiments.toy import assert_counted, counting
from wqljax.engines import processors
from wqljax.experiments import runner
from wqljax.experiments.batching import group_variants
from wqljax.experiments.experiment import RunOptions


@pytest.mark.parametrize("engine", ["kernel", "vmap"])
@pytest.mark.parametrize("width", [1, 4, 64])
def test_every_epoch_of_every_run_is_made_once_and_lands_in_its_place(width, engine):
    strides, seeds, epochs, heard = [3, -1, 7], [50, 10, 20, 40, 30], 300, []
    experiment = counting(seeds, strides, epochs, engine=engine)
    outcome = runner.run(
        experiment,
        RunOptions(batch_width=width),
        lambda *given: heard.append(len(given[2]) * len(given[3])),
    )
    assert_counted(outcome, strides, seeds, epochs)
    assert sum(heard) == 15 * epochs


@pytest.mark.parametrize(
    ("runs", "size", "width"),
    [(1, 1, 1), (5, 1, 3), (512, 1, 256), (514, 1, 129), (512, 2**21 - 16, 4), (8, 2**28, 1)],
)
def test_batches_are_even_and_fit_in_32_megabytes_on_each_of_two_cpus(runs, size, width):
    assert counting(range(runs), [1], 1, size=size).jobs()[0].best_width(10**6) == width


def test_an_accelerators_batch_fits_in_half_a_gigabyte(monkeypatch):
    monkeypatch.setattr(processors, "on_cpu", lambda: False)
    assert counting(range(512), [1], 1, size=2**25 - 16).jobs()[0].best_width(10**6) == 4


def test_numbers_share_a_group_and_choices_do_not():
    settings = [
        {"rate": 1, "mode": "a"},
        {"rate": 2, "mode": "b"},
        {"rate": 0.5, "mode": "a"},
        {"rate": None, "mode": "a"},
        {"rate": True, "mode": "a"},
    ]
    groups = group_variants(settings)
    assert [group.positions.tolist() for group in groups] == [[0, 2], [1], [3], [4]]
    assert groups[0].numbers[0].tolist() == [1, 0.5]
    assert groups[1].skeleton.fill([9]) == {"rate": 9, "mode": "b"}


def test_a_whole_number_past_32_bits_does_not_wrap():
    assert group_variants([2**40, 1])[0].numbers[0].tolist() == [2**40, 1]
