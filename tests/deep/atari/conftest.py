import pytest

import wqljax as wq
from tests.deep.atari.toy import Toy
from wqljax.deep.envs.atari import EMULATORS


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(EMULATORS, "toy", Toy)
    return wq.deep.atari.Game("Toy", emulator="toy")
