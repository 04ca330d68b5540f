"""Step several Gymnasium environments together, and check all that they return."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from wqljax.environments.faults import (
    FaultyEnvironmentError,
    InvalidValueError,
    checked_mask,
    checked_reward,
    observation_checker,
)
from wqljax.environments.spaces import MASK_KEY


class Step(NamedTuple):
    """One step of all the environments. Each field has an entry for each of them."""

    # What to act on next: after a reset, the first observation of the new episode.
    observations: Sequence[Any]
    # What the action led to, before any reset.
    final_observations: Sequence[Any]
    rewards: np.ndarray
    terminated: np.ndarray
    # Terminated or truncated.
    ended: np.ndarray
    # Booleans [envs, actions] at each of the two observations, or None without masks.
    masks: np.ndarray | None
    final_masks: np.ndarray | None
    # None, but for a vector environment with next-step autoreset. That resets in the step after an
    # episode ends, and ignores its action. Such a step is no transition, and is marked here.
    resetting: np.ndarray | None = None


class _Seen(NamedTuple):
    observation: Any
    mask: np.ndarray | None


def mask_in(observation: Any, info: Any) -> Any:
    """The action mask as the environment gave it, or None."""
    if isinstance(observation, dict) and MASK_KEY in observation:
        return observation[MASK_KEY]
    return info.get(MASK_KEY)


class Envs:
    """Actions are numbered from 0. Any fault raises `FaultyEnvironmentError`."""

    def __init__(self, source: Any, seeds: Sequence[int]) -> None:
        self._name, self._masked, self._seeds = source.name, source.masked, list(map(int, seeds))
        self._check = observation_checker(source.observation_space)
        self._num_actions = int(source.action_space.n)
        self._first_action = int(source.action_space.start)

    def reseed(self, seeds: Sequence[int]) -> None:
        """Give the seeds of the next `reset`."""
        self._seeds = list(map(int, seeds))

    def reset(self) -> tuple[Sequence[Any], np.ndarray | None]:
        """Seed the environments. Returns the first observations, and their action masks."""
        raise NotImplementedError

    def step(self, actions: Any) -> Step:
        raise NotImplementedError

    def _seen(self, observation: Any, info: Any, terminated: bool = False) -> _Seen:
        if not isinstance(info, dict):
            raise InvalidValueError(f"the info {info!r:.80}, which is not a dict")
        observation = self._check(observation)
        mask = mask_in(observation, info)
        if self._masked:
            return _Seen(observation, checked_mask(mask, self._num_actions, terminated))
        if mask is not None:
            raise InvalidValueError(
                "an action_mask, though its first reset gave none. Return one from every reset "
                "and every step"
            )
        return _Seen(observation, None)

    def _stacked(self, seen: Sequence[_Seen]) -> tuple[Sequence[Any], np.ndarray | None]:
        observations, masks = zip(*seen, strict=True)
        return observations, np.array(masks) if self._masked else None

    def _step(self, rows: list[tuple[_Seen, _Seen, float, bool, bool]]) -> Step:
        after, final, rewards, terminated, ended = zip(*rows, strict=True)
        observations, masks = self._stacked(after)
        finals, final_masks = self._stacked(final) if any(ended) else (observations, masks)
        flags = np.array(terminated), np.array(ended)
        return Step(observations, finals, np.array(rewards), *flags, masks, final_masks)

    def _fail(self, method: str, error: BaseException, copy: int | None) -> NoReturn:
        which = f" (copy {copy})" if copy is not None and len(self._seeds) > 1 else ""
        fault = fault_of(f"{self._name}{which}", method, error)
        fault.copy = copy
        raise fault from (None if isinstance(error, InvalidValueError) else error)


class Copies(Envs):
    """Plain environments, which are stepped in turn."""

    def __init__(self, source: Any, seeds: Sequence[int], envs: Sequence[Any]) -> None:
        super().__init__(source, seeds)
        self._envs = envs

    def reset(self) -> tuple[Sequence[Any], np.ndarray | None]:
        seen = []
        for copy, (env, seed) in enumerate(zip(self._envs, self._seeds, strict=True)):
            try:
                seen.append(self._seen(*seeded_reset(env, seed)))
            except Exception as error:
                self._fail("reset", error, copy)
        return self._stacked(seen)

    def step(self, actions: Any) -> Step:
        rows = []
        for copy, action in enumerate(np.asarray(actions).tolist()):
            env, method = self._envs[copy], "step"
            try:
                outcome = five_values(env.step(action + self._first_action))
                observation, reward, terminated, truncated, info = outcome
                reward, terminated = checked_reward(reward), bool(terminated)
                after = final = self._seen(observation, info, terminated)
                if ended := terminated or bool(truncated):
                    # This also tells an `Autoreset` wrapper that no reset is due.
                    method = "reset"
                    after = self._seen(*two_values(env.reset()))
            except Exception as error:
                self._fail(method, error, copy)
            rows.append((after, final, reward, terminated, ended))
        return self._step(rows)


class Vector(Envs):
    """A `VectorEnv`, in any of its autoreset modes."""

    def __init__(self, source: Any, seeds: Sequence[int], env: Any) -> None:
        from gymnasium.vector.utils import batch_space

        super().__init__(source, seeds)
        self._env, self._mode = env, autoreset_mode(env)
        self._space = batch_space(source.observation_space, env.num_envs)
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self) -> tuple[Sequence[Any], np.ndarray | None]:
        copy, seen, self._ended = None, [], np.zeros_like(self._ended)
        try:
            for copy, row in enumerate(self._rows(*vector_reset(self._env, self._seeds))):  # noqa: B007
                seen.append(self._seen(*row))
        except (Exception, KeyboardInterrupt) as error:
            self._fail("reset", error, copy)
        return self._stacked(seen)

    def step(self, actions: Any) -> Step:
        copy, method, rows = None, "step", []
        try:
            outcome = five_values(self._env.step(np.asarray(actions, int) + self._first_action))
            observations, rewards, terminations, truncations, infos = outcome
            for copy, (observation, info) in enumerate(self._rows(observations, infos)):
                terminated = bool(terminations[copy])
                ended = terminated or bool(truncations[copy])
                if ended and self._mode == "SameStep":
                    if info.get("final_obs") is None:
                        raise InvalidValueError("no info['final_obs'] as an episode ended")
                    final = self._seen(info["final_obs"], info.get("final_info", {}), terminated)
                    after = self._seen(observation, info)
                else:
                    after = final = self._seen(observation, info, terminated)
                rows.append((after, final, checked_reward(rewards[copy]), terminated, ended))
            if self._mode == "Disabled" and (are_over := np.array([x[-1] for x in rows])).any():
                copy, method = None, "reset"
                first = self._rows(*self._env.reset(options={"reset_mask": are_over.copy()}))
                for copy in np.flatnonzero(are_over).tolist():
                    rows[copy] = (self._seen(*first[copy]), *rows[copy][1:])
        except (Exception, KeyboardInterrupt) as error:
            self._fail(method, error, copy)
        step = self._step(rows)
        if self._mode != "NextStep":
            return step
        resetting, self._ended = self._ended, step.ended
        if (step.ended & resetting).any():
            problem = "an episode's end in the step that next-step autoreset keeps for the reset"
            self._fail("step", InvalidValueError(problem), None)
        return step._replace(rewards=np.where(resetting, 0, step.rewards), resetting=resetting)

    def _fail(self, method: str, error: BaseException, copy: int | None) -> NoReturn:
        # Ctrl-C also ends the workers of an AsyncVectorEnv, which drops their pipes and raises it
        # again. As a fault, it leads to a save.
        lost_workers = None in getattr(self._env.unwrapped, "parent_pipes", ())
        if isinstance(error, KeyboardInterrupt) and not lost_workers:
            raise error
        super()._fail(method, error, copy)

    def _rows(self, observations: Any, infos: Any) -> list[tuple[Any, dict[str, Any]]]:
        from gymnasium.vector.utils import iterate

        rows = list(iterate(self._space, observations))
        if len(rows) != len(self._ended):
            raise InvalidValueError(f"{len(rows)} observations for {len(self._ended)} environments")
        return [(observation, info_of(infos, at)) for at, observation in enumerate(rows)]


def fault_of(name: str, method: str, error: BaseException) -> FaultyEnvironmentError:
    if isinstance(error, InvalidValueError):
        return FaultyEnvironmentError(f"the {method} of {name} returned {error}")
    return FaultyEnvironmentError(f"the {method} of {name} raised {type(error).__name__}: {error}")


def info_of(infos: Any, copy: int) -> dict[str, Any]:
    """One environment's part of a vector's info, as far as it is needed. `_key` says who has it."""
    if isinstance(infos, list):
        # From the wrapper DictInfoToList.
        return infos[copy]
    keys = [key for key in (MASK_KEY, "final_obs", "final_info") if key in infos]
    return {
        key: info_of(infos[key], copy) if key == "final_info" else infos[key][copy]
        for key in keys
        if f"_{key}" not in infos or infos[f"_{key}"][copy]
    }


def autoreset_mode(env: Any) -> str:
    """The value of its `AutoresetMode`."""
    from gymnasium.vector import AutoresetMode

    # Sync and Async write the mode into the metadata of their environments' class, where the next
    # vector of that class overwrites it. So their own attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        warnings.warn(
            f"{type(env.unwrapped).__name__} has no metadata['autoreset_mode'], so it is taken to "
            "have Gymnasium's default, NEXT_STEP",
            stacklevel=2,
        )
    return str(AutoresetMode(mode or AutoresetMode.NEXT_STEP).value)


def seeded_reset(env: Any, seed: int) -> tuple[Any, Any]:
    _seed_other_generators(env, seed)
    return two_values(env.reset(seed=seed))


def vector_reset(env: Any, seeds: Sequence[int]) -> tuple[Any, Any]:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    if isinstance(env.unwrapped, SyncVectorEnv):
        for each, seed in zip(env.unwrapped.envs, seeds, strict=True):
            _seed_other_generators(each, seed)
    takes_list = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return two_values(env.reset(seed=list(seeds) if takes_list else seeds[0]))


def two_values(outcome: Any) -> tuple[Any, Any]:
    if not (
        isinstance(outcome, tuple | list)
        and len(outcome) == 2
        and isinstance(outcome[1], dict | list)
    ):
        raise InvalidValueError(f"{outcome!r:.80}, and not Gymnasium's (observation, info)")
    return outcome[0], outcome[1]


def five_values(outcome: Any) -> Any:
    if isinstance(outcome, tuple | list) and len(outcome) == 5:
        return outcome
    is_old = isinstance(outcome, tuple | list) and len(outcome) == 4
    raise InvalidValueError(
        ("four values, as in the old gym API" if is_old else f"{outcome!r:.80}")
        + ", and not Gymnasium's (observation, reward, terminated, truncated, info)"
    )


def _seed_other_generators(env: Any, seed: int) -> None:
    """Copies would otherwise share their spaces' draws, and all draws if `reset` drops its seed."""
    random = np.random.default_rng([seed, 1])
    env.unwrapped.np_random = random
    for space in (env.unwrapped.action_space, env.unwrapped.observation_space, env.action_space):
        space.seed(int(random.integers(2**31)))
