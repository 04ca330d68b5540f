import os

import pytest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rnu chain", "did you mean 'run'?"),
        ("run", "required: TASK"),
        ("run sixarms", "did you mean 'six_arms'?"),
        ("solve riverswim", "did you mean 'river_swim'?"),
        ("run chain taxi", "unexpected argument 'taxi'"),
        ("run chain --seed 3", "did you mean '--seeds'?"),
        ("run chain --continuous", "did you mean '--continuing'?"),
        ("run chain --delta 0.3", "goes in --set NAME=VALUE"),
        ("run chain --agent wqll", "did you mean 'wql'?"),
        ("run chain --agent wql wql", "the same agent twice"),
        ("run chain --agent absent:Agent", "cannot import 'absent'"),
        ("run chain --agent ./mine.py:Agent", "MODULE:CLASS"),
        ("run chain --agent examples.q_learning:Qlearning", "did you mean 'QLearning'?"),
        ("run chain --agent fractions:Fraction", "Fraction is not an agent"),
        ("run chain --agent argparse:Action", "missing 2 required positional arguments"),
        ("run chain --agent examples.q_learning:QLearning --prior paper", "q_min and q_max"),
        ("run chain --seeds 0", "seeds must be at least 1"),
        ("run chain --seeds 1,2,3", "invalid count value: '1,2,3'"),
        ("run chain --seeds 1e9", "seeds must be at most 10,000,000"),
        ("run chain --steps 2.5", "invalid count value"),
        ("run chain --steps inf", "invalid count value"),
        ("run chain --steps 2500", "do not fill whole epochs of 1000"),
        ("run chain --discount 1", "discount must lie in [0, 1), got 1"),
        ("solve chain --discount nan", "discount must be one finite number, got nan"),
        ("run chain --prior derive", "did you mean 'derived'?"),
        ("run chain --set q_min=500", "is above q_max"),
        ("run chain --set delta=1", "delta must lie in (0, 1), got 1"),
        ("run chain --set delta=high", "delta must be one finite number, got 'high'"),
        ("run chain --set delta=0.1,0.2", "use --grid"),
        ("run chain --set estimator=maen", "did you mean 'mean'?"),
        ("run chain --set delta=0.1 --grid delta=0.2", "both --set and --grid"),
        ("run chain --grid detla=0.1", "did you mean 'delta'?"),
        ("run chain --grid delta=", "grid axis 'delta' is empty"),
        ("run chain --grid delta", "expects NAME=VALUE"),
        ("run chain --grid delta=0.1 delta=0.2", "names 'delta' twice"),
        ("run chain --agent delayed_ql --set delta=0.2", "unknown DelayedQ hyperparameter 'delta'"),
        ("run chain --agent wql psrl --set delta=0.2", "not of psrl; write wql.delta=VALUE"),
        ("run chain --agent wql mbie_eb --grid bonus=1,2", "not of wql; run mbie_eb alone"),
        ("run chain --agent wql mbie_eb --grid mbie_eb.bonus=1,2", "run mbie_eb alone"),
        ("run chain --agent wql ql --set ql.m=3", "unknown QLearning hyperparameter 'm'"),
        ("run chain --agent wql --set ql.epsilon=0.1", "which --agent does not name"),
        ("run chain --agent boltzmann_ql --set epsilon=0.1", "epsilon does not belong"),
        ("run chain --agent psrl --prior paper", "q_min and q_max"),
        ("run chain --agent wql ql --set q_max=300", "ql: q_max does not belong"),
        ("run chain --track-states 5", "a tracked state must be at most 4"),
        ("plot here --kind heat", "did you mean 'heatmap'?"),
        ("plot here --state 1", "--state does not belong to --kind curves"),
        ("plot here there --kind heatmap", "one folder at a time"),
        ("plot nowhere", "no results at nowhere/results.nc"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(line, message, command, compilations):
    assert message in command(line, status=2)
    assert not compilations
    assert os.listdir() == []
