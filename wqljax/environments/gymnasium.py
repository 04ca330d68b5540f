"""Gymnasium environments with discrete actions: recognise, identify and open them."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wqljax.environments import gymnasium_records as records
from wqljax.environments import gymnasium_steps as steps
from wqljax.environments.gymnasium_copies import all_layers, check_copies, copy_of, layers
from wqljax.environments.gymnasium_steps import Envs
from wqljax.environments.spaces import MASK_KEY, count_actions
from wqljax.experiments.identity import MADE_BY, differences, in_brief

PREFIX = "gymnasium:"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """An environment of which any number of independent copies can be made."""

    name: str
    # JSON data that identifies it.
    record: dict[str, Any]
    # Those of one environment, also for a vector of them.
    observation_space: Any
    action_space: Any
    masked: bool
    # None if no time limit is declared, though the environment may keep one itself.
    max_episode_steps: int | None
    # None unless it is a vector environment.
    num_envs: int | None
    # Whether it draws every step in a window.
    has_window: bool
    make: Callable[[], Any]

    @contextlib.contextmanager
    def open(self, seeds: Sequence[int]) -> Iterator[Envs]:
        """A new environment for each seed. A vector environment takes `num_envs` seeds."""
        with contextlib.ExitStack() as stack:

            def new() -> Any:
                try:
                    env = self.make()
                except Exception as error:
                    raise steps.fault_of(self.name, "making", error) from error
                stack.callback(_close, env, self.name)
                return env

            if self.num_envs is None:
                yield steps.Copies(self, seeds, [new() for _ in seeds])
            else:
                yield steps.Vector(self, seeds, new())


def find(env: Any, options: Any = None) -> Source | None:
    """None unless `env` is a Gymnasium environment, its id, or a function that makes one.

    `options` is a dict of keywords for `gymnasium.make` or for the function.
    """
    if isinstance(env, str):
        keywords = _keywords(options)
        make = functools.partial(_make_by_id, env.removeprefix(PREFIX), keywords)
        source = _source(make, make(), _made_by(PREFIX + env.removeprefix(PREFIX), keywords))
        # These are the attributes in which it differs from another of the same id.
        return _without_what_varies(source, make()) if source.record["attributes"] else source
    if _is_gymnasium(env):
        if options is not None:
            raise TypeError(
                f"{env} is already made, so it takes no env_params. Give options with an id or a "
                "function"
            )
        return _from_instance(env)
    if callable(env) and (inspect.isclass(env) or not hasattr(env, "step")):
        return _from_function(env, options)
    if hasattr(env, "step") and not callable(getattr(env, "action_space", callable)):
        raise TypeError(
            f"{type(env).__name__} is not a subclass of gymnasium.Env. If it was written for the "
            "old gym, whose step returns four values, convert it with the package shimmy"
        )
    return None


def is_record(record: Any) -> bool:
    """Whether a task's record is that of a Gymnasium environment."""
    return isinstance(record, dict) and record.get("library") == "gymnasium"


def _close(env: Any, name: str) -> None:
    """A simulator that has failed may fail to close too, which must not hide its first error."""
    try:
        env.close()
    except Exception as error:
        warnings.warn(str(steps.fault_of(name, "close", error)), stacklevel=2)


def _is_gymnasium(env: Any) -> bool:
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium is not None and isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)


def _keywords(options: Any) -> dict[str, Any]:
    if not isinstance(options, dict | None):
        raise TypeError(f"a Gymnasium environment's options must be a dict, got {options!r:.80}")
    return dict(options or {})


def _make_by_id(name: str, options: dict[str, Any]) -> Any:
    try:
        import gymnasium
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"to make {name!r}, run `pip install gymnasium`") from error
    try:
        # Its checker only warns, of things that are errors here.
        return gymnasium.make(name, **{"disable_env_checker": True} | options)
    except gymnasium.error.Error as error:
        is_unknown = isinstance(error, gymnasium.error.UnregisteredEnv)
        advice = " For an environment of gymnax, pass what gymnax.make returns." * is_unknown
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}{advice}") from error


def _made_by(env: str, options: dict[str, Any]) -> dict[str, str] | None:
    """None unless the options are literals, which can be read back."""
    try:
        ast.literal_eval(repr(options))
    except (ValueError, SyntaxError):
        return None
    return {"env": env, "options": repr(options)}


def _from_instance(env: Any) -> Source:
    check_copies(env)
    return _source(functools.partial(copy_of, env), copy_of(env), None)


def _from_function(function: Any, options: Any) -> Source | None:
    def accepts(*args: Any, **keywords: Any) -> bool:
        try:
            inspect.signature(function).bind(*args, **keywords)
        except (TypeError, ValueError):
            return False
        return True

    name = getattr(function, "__qualname__", "the function")
    if not isinstance(options, dict) and not accepts():
        # Such as gymnax's `lambda key: env`.
        return None
    keywords = options if isinstance(options, dict) else {}
    make = functools.partial(function, **keywords)
    if not _is_gymnasium(first := make()):
        if accepts(None) or inspect.isclass(function):
            return None
        raise TypeError(f"expected {name} to return a Gymnasium environment, got {first!r:.80}")
    _keywords(options)
    second = make()
    if set(map(id, all_layers(first))) & set(map(id, all_layers(second))):
        # As with `lambda: env`, whose runs would all share that object.
        return _from_instance(first)
    module = getattr(function, "__module__", "__main__")
    can_import = module != "__main__" and getattr(sys.modules.get(module), name, None) is function
    source = _source(make, first, _made_by(f"{module}:{name}", keywords) if can_import else None)
    return _without_what_varies(source, second)


def _without_what_varies(source: Source, second: Any) -> Source:
    """The record must be the same in every call, or no run could be resumed."""

    def common(one: Any, other: Any) -> Any:
        if not differences(one, other):
            return one
        if isinstance(one, dict) and isinstance(other, dict) and "sha256" not in one:
            return {key: common(x, other[key]) for key, x in one.items() if key in other}
        if (
            isinstance(one, list)
            and all(isinstance(x, dict) for x in one)
            and len(one) == len(other)
        ):
            return list(map(common, one, other))
        return "varies"

    other = _source(source.make, second, source.record[MADE_BY]).record
    if changes := differences(source.record, other, source.name):
        warnings.warn(
            f"{source.name} is different each time that it is made ({in_brief(changes)}), so "
            "training and evaluation may not see the same task, and a seed may not repeat a run. "
            "Draw what varies in `reset`, from `self.np_random`",
            stacklevel=2,
        )
    return dataclasses.replace(source, record=common(source.record, other))


def _source(make: Callable[[], Any], env: Any, made_by: dict[str, str] | None) -> Source:
    """`env` is one that `make` gave. It is tried out, and closed."""
    from gymnasium.vector import VectorEnv

    with contextlib.closing(env):
        name = _name(env)
        observation_space, action_space = records.single_spaces(env)
        count_actions(action_space, name)
        _warn_of_running_statistics(env)
        is_vector = isinstance(env, VectorEnv)
        found = _inspect_vector(env, name) if is_vector else _inspect(env, name)
        record = {"library": "gymnasium", "name": found.name} | found.record
        return Source(
            name=found.name,
            record=record | {MADE_BY: made_by or _made_by_id(env, found.record)},
            observation_space=observation_space,
            action_space=action_space,
            masked=found.masked,
            max_episode_steps=found.max_episode_steps,
            num_envs=env.num_envs if is_vector else None,
            has_window=env.render_mode == "human",
            make=make,
        )


def _name(env: Any) -> str:
    base = env.unwrapped
    return str(base.spec.id if base.spec else type(base).__name__)


class _Found(NamedTuple):
    name: str
    record: dict[str, Any]
    masked: bool
    max_episode_steps: int | None
    # Whether a reset overwrites the last step's observation or mask.
    reuses_arrays: bool = False


def _inspect(env: Any, name: str) -> _Found:
    """Reset it, take a step and reset it again, which shows the attributes that episodes change."""
    import gymnasium

    observation, info = _first_reset(env, name)
    before, mask = records.attributes_of(env), steps.mask_in(observation, info)
    action = int(env.action_space.start) + (0 if mask is None else int(np.argmax(mask)))
    with _trying(name, "step"):
        last, *_, last_info = steps.five_values(env.step(action))
    first, first_info = _first_reset(env, name)
    reuses_arrays = any(
        np.shares_memory(x, y)
        for x in _arrays([last, dict(last_info).get(MASK_KEY)])
        for y in _arrays([first, first_info.get(MASK_KEY)])
    )
    attributes = [
        {key: x for key, x in old.items() if key in new and str(new[key]) == str(x)}
        for old, new in zip(before, records.attributes_of(env), strict=True)
    ]
    if (spec := env.unwrapped.spec) is not None and spec.entry_point is not None:
        # The id and its options stand for the attributes that they give.
        options = {key: x for key, x in spec.kwargs.items() if key != "render_mode"}
        bare = dataclasses.replace(spec, kwargs={})
        with contextlib.closing(gymnasium.make(bare, **options)) as fresh:
            _first_reset(fresh, name)
            usual = records.attributes_of(fresh)[-1]
        attributes[-1] = {k: x for k, x in attributes[-1].items() if str(usual.get(k)) != str(x)}
    limits = [
        x._max_episode_steps for x in layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit)
    ]
    record = records.record_of(env, attributes)
    return _Found(name, record, mask is not None, min(limits, default=None), reuses_arrays)


def _inspect_vector(env: Any, name: str) -> _Found:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
    from gymnasium.vector.utils import iterate

    base, inner = env.unwrapped, []
    with _trying(name, "reset"):
        observations, infos = steps.vector_reset(env, range(env.num_envs))
        first = next(iter(iterate(env.observation_space, observations)))
        masked = steps.mask_in(first, steps.info_of(infos, 0)) is not None
    mode = steps.autoreset_mode(env)
    record = records.record_of(env, records.attributes_of(env))
    with contextlib.ExitStack() as stack:
        if isinstance(base, SyncVectorEnv):
            inner = base.envs
        if isinstance(base, AsyncVectorEnv):
            inner = [stack.enter_context(contextlib.closing(make())) for make in base.env_fns]
        found = [_inspect(x, _name(x)) for x in inner]
    if mode == "SameStep" and any(x.reuses_arrays for x in found):
        raise ValueError(
            f"{found[0].name} writes its observations or masks into one array, so with SAME_STEP "
            "autoreset the reset overwrites the final ones. Return copies, or choose another mode"
        )
    each = [x.record for x in found]
    record |= {"num_envs": env.num_envs, "autoreset_mode": mode}
    record["envs"] = each if any(differences(each[0], x) for x in each) else each[:1]
    limits: Any = [x.max_episode_steps for x in found] or [getattr(base, "max_episode_steps", None)]
    limit = None if None in limits else max(limits)
    return _Found(found[0].name if found else name, record, masked, limit)


def _first_reset(env: Any, name: str) -> tuple[Any, Any]:
    with _trying(name, "reset"):
        return steps.seeded_reset(env, 0)


@contextlib.contextmanager
def _trying(name: str, method: str) -> Iterator[None]:
    """The global generators are seeded meanwhile, since an environment may draw from them."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    try:
        yield
    except Exception as error:
        fault = steps.fault_of(name, method, error)
        fault.locate("seed 0, step 0, in a trial before any run")
        raise fault from error
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in _arrays(part)]
    return [value] if isinstance(value, np.ndarray) else []


def _made_by_id(env: Any, record: dict[str, Any]) -> dict[str, str] | None:
    """For an environment that is just as `gymnasium.make` gave it."""
    if not record["id"] or record["attributes"] or record["wrappers"] or "envs" in record:
        return None
    base = env.unwrapped
    # The module of its class may be what registers it.
    module = type(base).__module__
    where = "" if module.partition(".")[0] in ("gymnasium", "__main__") else f"{module}:"
    options = records.options_of(base) | {"max_episode_steps": record["max_episode_steps"] or -1}
    return _made_by(f"{PREFIX}{where}{record['id']}", options)


def _warn_of_running_statistics(env: Any) -> None:
    for kind in {type(x).__name__ for x in all_layers(env) if getattr(x, "update_running_mean", 0)}:
        warnings.warn(
            f"{kind} keeps running statistics, which start afresh in every evaluation and after a "
            "resume, so these see another scale than training did. Prefer a fixed scale",
            stacklevel=2,
        )
