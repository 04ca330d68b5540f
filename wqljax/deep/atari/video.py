"""A video of one game, beside the agent's Q-posterior of each action."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from wqljax.checks import check_choice, check_count
from wqljax.core.particles import Particles
from wqljax.deep import trainer
from wqljax.deep.atari.training import EPSILON, checked_game
from wqljax.deep.envs import make_task
from wqljax.deep.envs.atari import (
    FRAMES_PER_STEP,
    SCREEN_SHAPE,
    Game,
    action_names,
    library,
    open_emulators,
)
from wqljax.deep.host_loop import greedy_player
from wqljax.deep.host_run import HostStream, as_observations, generator
from wqljax.deep.policy import Policy, check_evaluation
from wqljax.experiments.runner import fixed_numerics

VIDEO_SECONDS, MOST_SECONDS = 60, 1_800
_STEPS_PER_SECOND = 60 // FRAMES_PER_STEP
# The codec and pixel format, by the file's ending.
_FORMATS = {".mp4": ("h264", "yuv420p"), ".gif": ("gif", "pal8")}
_WIDTH, _HEIGHT, _MARGIN, _ZOOM = 800, 480, 20, 2
_CHOSEN, _OTHER = "#D55E00", "#0072B2"


class Recording(NamedTuple):
    """Each array has the steps first."""

    actions: np.ndarray
    # Before the step.
    scores: np.ndarray
    # [steps, actions, points]
    points: np.ndarray
    meaning: str
    final_score: float


def record_video(
    policy: Policy,
    game: Game,
    path: str | os.PathLike[str],
    *,
    seconds: int = VIDEO_SECONDS,
    epsilon: float = EPSILON,
    seed: int = 0,
) -> float:
    """Film one game at its true speed, until it ends or for `seconds`. Returns the score by then.

    `path` ends in .mp4 or .gif. A file that is there is replaced, once the new one is whole.
    """
    file = Path(path).expanduser()
    check_choice("video format", file.suffix.lower(), _FORMATS)
    steps = _STEPS_PER_SECOND * check_count("the video's seconds", seconds, 1, MOST_SECONDS)
    seed = check_evaluation(policy, make_task(checked_game(game)), epsilon, seed)
    random, twin = (generator(int(policy.seed), HostStream.AFTER_TRAINING, seed) for _ in range(2))
    if not trainer.is_finite(policy.state.params):
        raise ValueError("the policy's values are NaN, so there is nothing to film")
    library("av")
    names = action_names(game.name)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as drafts:
        with fixed_numerics():
            recording = record(policy, game, steps, epsilon, random)
        title = f"{game.name} after {FRAMES_PER_STEP * policy.step:,} frames of training"
        screens = replay_in_colour(game, recording.actions, twin)
        draft = Path(drafts, file.name)
        _encode(_pictures(recording, screens, names, title), draft)
        draft.replace(file)
    return recording.final_score


def record(
    policy: Policy, game: Game, steps: int, epsilon: float, random: np.random.Generator
) -> Recording:
    player = greedy_player(policy.agent, policy.state, epsilon, random)
    actions, scores, points = [], [0.0], []
    with open_emulators(game, 1, random) as emulators:
        stacks, _ = emulators.reset()
        for _ in range(steps):
            actions.append(player(stacks, None))
            emulators.send(actions[-1])
            q = _posteriors(policy.agent, policy.state, stacks)
            if isinstance(q, Particles):
                shown, meaning = np.asarray(q.values), "a dot for each head"
            else:
                mean, std = np.asarray(q.mean), np.asarray(q.std)
                shown, meaning = np.stack([mean - std, mean, mean + std], -1), "mean ± 1 std"
            points.append(shown[0])
            step = emulators.receive()
            stacks = step.observation
            scores.append(scores[-1] + float(step.reward[0]))
            if step.ended[0]:
                break
    return Recording(
        np.concatenate(actions), np.array(scores[:-1]), np.array(points), meaning, scores[-1]
    )


def replay_in_colour(
    game: Game, actions: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """The screen before each action. A second emulator replays them, as each has one frame size."""
    with open_emulators(game, 1, random, colour=True) as emulators:
        screens, _ = emulators.reset()
        for action in actions:
            yield screens[0]
            emulators.send(action[None])
            screens = emulators.receive().observation


@jax.jit
def _posteriors(agent: Any, state: Any, stacks: Any) -> Any:
    return trainer.posteriors(agent, state, as_observations(stacks, state.spec))


def _pictures(
    recording: Recording, screens: Iterable[np.ndarray], names: list[str], title: str
) -> Iterator[np.ndarray]:
    figure = Figure(figsize=(_WIDTH / 100, _HEIGHT / 100), dpi=100)
    canvas, axes = FigureCanvasAgg(figure), figure.add_axes((0.6, 0.12, 0.37, 0.79))
    rows = np.broadcast_to(np.arange(len(names))[:, None], recording.points.shape[1:])
    # One scale for the whole video, so that a moving dot is a changing value.
    axes.update_datalim([(recording.points.min(), 0), (recording.points.max(), 0)])
    axes.autoscale_view()
    axes.set(xlabel=f"Q-value: {recording.meaning}", ylim=(len(names) - 0.5, -0.5))
    axes.set_yticks(range(len(names)), names, fontsize="small")
    axes.spines[["top", "right"]].set_visible(False)
    figure.text(_MARGIN / _WIDTH, 0.945, title)
    dots: dict[str, Any] = {"marker": "o", "markersize": 4, "linestyle": "none", "animated": True}
    (others,) = axes.plot([], [], color=_OTHER, **dots)
    (chosen,) = axes.plot([], [], color=_CHOSEN, **dots)
    caption = figure.text(0.97, 0.945, "", ha="right", color=_CHOSEN, animated=True)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)

    height, width = (_ZOOM * side for side in SCREEN_SHAPE)
    for screen, action, score, points in zip(screens, *recording[:3], strict=True):
        others.set_data(points.ravel(), rows.ravel())
        chosen.set_data(points[action], rows[action])
        caption.set_text(f"plays {names[action]}, score {score:,.0f}")
        canvas.restore_region(background)
        for artist in (others, chosen, caption):
            figure.draw_artist(artist)
        picture = np.array(canvas.buffer_rgba())[..., :3]
        window = np.s_[-_MARGIN - height : -_MARGIN, _MARGIN : _MARGIN + width]
        picture[window] = screen.repeat(_ZOOM, 0).repeat(_ZOOM, 1)
        yield np.ascontiguousarray(picture)


def _encode(pictures: Iterable[np.ndarray], file: Path) -> None:
    av, (codec, pixels) = library("av"), _FORMATS[file.suffix.lower()]
    # As an open file, since FFmpeg would read a name with a colon as an address.
    with file.open("wb") as target, av.open(target, "w", file.suffix.lower()[1:]) as container:
        stream = container.add_stream(codec, rate=_STEPS_PER_SECOND)
        stream.width, stream.height, stream.pix_fmt = _WIDTH, _HEIGHT, pixels
        if pixels == "pal8":
            frames = (av.VideoFrame.from_ndarray(_with_palette(x), pixels) for x in pictures)
        else:
            frames = (av.VideoFrame.from_ndarray(x, "rgb24") for x in pictures)
        # None flushes the encoder.
        for frame in itertools.chain(frames, [None]):
            container.mux(stream.encode(frame))


def _with_palette(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices, and 256 ARGB colours. FFmpeg's own dithering makes text unreadable."""
    image = Image.fromarray(picture).quantize(method=Image.Quantize.FASTOCTREE)
    colours, palette = np.reshape(image.getpalette() or [], (-1, 3)), np.full((256, 4), 255, "u1")
    palette[: len(colours), 1:] = colours
    return np.asarray(image), palette
