import linecache

import pytest

from wqljax.experiments.identity import describe_for_resuming

SCRIPT = """
import flax.linen as nn
SLOPE, TITLE = 0.1, "curves"
def squash(x):
    return nn.tanh(x) * SLOPE
class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return squash(nn.Dense(4)(x))
def plot():
    return TITLE
"""


@pytest.mark.parametrize("in_a_file", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("Dense(4)", "Dense(5)", True),
        ("tanh", "relu", True),
        ("0.1", "0.2", True),
        ("curves", "returns", False),
        ("return TITLE", "return None", False),
        ("import flax", "# A comment.\nimport flax", False),
    ],
)
def test_only_an_edit_to_what_a_class_does_changes_its_record(
    old, new, matters, in_a_file, tmp_path
):
    def record(text):
        file, names = tmp_path / "script.py", {"__name__": "__main__"}
        if in_a_file:
            file.write_text(text)
            linecache.clearcache()
        exec(compile(text, file if in_a_file else "<stdin>", "exec"), names)
        return describe_for_resuming(names["Torso"]())

    assert (record(SCRIPT) != record(SCRIPT.replace(old, new))) == matters
