import re
from pathlib import Path

import numpy as np

import wqljax as wq
from tests.support import STORED_V1, made_up_results

BY_AGENT = ("agent", "seed", "epoch")


def test_one_result_is_drawn_beside_its_file_and_several_in_the_working_folder(command):
    for folder in "ab":
        wq.save_results(made_up_results([[10, 20], [20, 30]]), folder)
    assert "0.500 ± 3.177" in command("plot a")
    command("plot a b/results.nc --variable regret")
    assert sorted(map(str, Path().rglob("*.png"))) == ["a/curves.png", "regret.png"]


def test_a_stored_release_is_drawn(command):
    printed = command(f"plot '{STORED_V1}' --variable greedy_return --out old.pdf")
    assert re.search(r"particles, bandit, delta=0.2 +0.900 ± 0.000", printed)
    assert Path("old.pdf").read_bytes().startswith(b"%PDF")


def test_labels_stay_text_in_the_table(command):
    labels = ["[bold]x[/bold]", "[/]", ":smile:"]
    wq.save_results(made_up_results(np.ones((3, 2, 2)), BY_AGENT, agent=labels), "a")
    printed = command("plot a")
    assert all(f"\n{label} " in printed for label in labels)


def test_a_large_grid_shows_its_lowest_regrets_and_says_so(command):
    returns = np.arange(30).reshape(3, 10, 1, 1) * np.ones((2, 2))
    results = made_up_results(returns, ("x", "y", "seed", "epoch"))
    # A run that diverged has no regret at all, which is not the lowest.
    results["regret"][0, 0] = np.nan
    wq.save_results(results, "a")
    assert "the 12 of 30 configurations with the lowest regret" in command("plot a --out a.svg")
    drawn = re.findall(r"x=(\d), y=(\d)", Path("a.svg").read_text())
    assert sorted(int(x + y) for x, y in drawn) == list(range(18, 30))


def test_the_plot_never_replaces_the_results(command):
    file = wq.save_results(made_up_results([[1.0]]), "a")
    assert "picture format '.nc'" in command(f"plot a --out {file}", status=2)
    assert wq.load_results(file).online_return.item() == 1
