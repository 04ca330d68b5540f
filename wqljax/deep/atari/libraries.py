"""The optional libraries that Atari needs, and what ale-py knows about each game."""

import importlib
from types import ModuleType

_HOW_TO_INSTALL = {
    "envpool": "Atari needs envpool: in a clone of wqljax, run pip install '.[atari]' (740 MB, "
    "ROMs included). Or pip install '.[ale]', which is far smaller, and choose the emulator 'ale'",
    "ale_py": "this needs ale-py: in a clone of wqljax, run pip install '.[ale]'",
    "av": "a video needs PyAV: in a clone of wqljax, run pip install '.[ale]'",
}
_FOR_SEVERAL_PLAYERS = {"combat", "joust", "maze_craze", "warlords"}


def library(name: str) -> ModuleType:
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(_HOW_TO_INSTALL[package]) from None


def ale_roms() -> dict[str, str]:
    """ale-py's names, by envpool's: "ms_pacman" is "MsPacman-v5"."""
    roms = set(library("ale_py.roms").get_all_rom_ids()) - _FOR_SEVERAL_PLAYERS
    return {f"{''.join(map(str.capitalize, rom.split('_')))}-v5": rom for rom in roms}


def action_names(game: str) -> list[str]:
    """Both emulators offer a game's minimal set of actions, in this order."""
    ale = library("ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    console = ale.ALEInterface()
    console.loadROM(library("ale_py.roms").get_rom_path(ale_roms()[game]))
    return [action.name.lower() for action in console.getMinimalActionSet()]
