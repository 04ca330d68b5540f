import re

import pytest


@pytest.mark.parametrize(
    ("task", "start_value", "best_return"),
    [
        ("chain", 354.7681, 354.5728),
        ("river_swim", 59_900.907, 59_337.091),
        ("six_arms", 298_492.462, 219_619.405),
        ("taxi", 11.005444, 15.0),
    ],
)
def test_it_prints_the_known_optima(task, start_value, best_return, command):
    figures = re.findall(r"(?:v\*\(start\)|best return) +(\S+)", command(f"solve {task}"))
    printed = [float(figure.replace(",", "")) for figure in figures]
    assert printed == pytest.approx([start_value, best_return], rel=2e-7)


def test_without_foresight_the_river_is_worth_its_first_rewards(command):
    rows = re.findall(r"^(\d) +(\S+) +(\d)", command("solve river_swim --discount 0"), re.M)
    assert (rows[0], rows[5]) == (("0", "5.000000", "0"), ("5", "3,000.000000", "1"))


def test_a_long_list_is_cut_unless_all_states_are_asked_for(command):
    assert "244 more states" in command("solve taxi")
    assert len(re.findall(r"^\d+ ", command("solve taxi --all-states"), re.M)) == 264
