"""The deep agents on the Atari emulator. The names in `__all__` are the public interface."""

from wqljax.deep.atari.presets import Preset, preset
from wqljax.deep.atari.training import evaluate, train
from wqljax.deep.atari.video import record_video
from wqljax.deep.envs.atari import Game

__all__ = ["Game", "Preset", "evaluate", "preset", "record_video", "train"]
