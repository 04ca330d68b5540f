"""A host's environments with observations in an agent's `encoding`, as `spec.encode` has it."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from wqljax.deep.envs.base import FrameStack, HostEnvs, HostTask, TimeStep
from wqljax.deep.spec import ENCODING_REQUIREMENTS


def encoded(task: HostTask, encoding: str) -> HostTask:
    if encoding == "raw" or task.spec.discrete:
        return task
    size = math.prod(task.spec.observation_shape)
    frames = (
        FrameStack((math.ceil(size / 8),), "u1") if encoding == "binary" else FrameStack((), "<i4")
    )
    fields: Any = {x.name: getattr(task, x.name) for x in dataclasses.fields(HostTask)}
    return EncodedTask(**fields | {"frames": frames}, raw=task, encoding=encoding)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodedTask(HostTask):
    raw: HostTask
    encoding: str

    @contextlib.contextmanager
    def open(self, count: int, random: np.random.Generator) -> Iterator[HostEnvs]:
        with self.raw.open(count, random) as envs:
            yield EncodedEnvs(self, envs)


class EncodedEnvs:
    def __init__(self, task: EncodedTask, envs: HostEnvs) -> None:
        self._task, self._envs, self.send = task, envs, envs.send

    def reset(self) -> tuple[np.ndarray, np.ndarray | None]:
        stacks, masks = self._envs.reset()
        return self._encode(stacks), masks

    def receive(self) -> TimeStep:
        step = self._envs.receive()
        after, final = map(self._encode, (step.observation, step.final_observation))
        return step._replace(observation=after, final_observation=final)

    def _encode(self, stacks: np.ndarray) -> np.ndarray:
        flat, encoding = stacks.reshape(len(stacks), 1, -1), self._task.encoding
        is_on = flat == 1
        ones = is_on.sum(-1)
        if ones.sum() != np.count_nonzero(flat) or (encoding == "one_hot" and ones.max() > 1):
            raise ValueError(
                f"with encoding={encoding!r} an observation must hold "
                f"{ENCODING_REQUIREMENTS[encoding]}, and one of {self._task.name}'s did not"
            )
        if encoding == "binary":
            return np.packbits(is_on, axis=-1)
        return np.where(ones, is_on.argmax(-1), flat.shape[-1]).astype(np.int32)
