"""Loads the user's reward functions, calls them as TRL does, and turns their results into advantages."""

import asyncio
import concurrent.futures
import copy
import functools
import importlib
import importlib.util
import inspect
import math
import numbers
import os
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config
from mxla.config.post_training import GrpoConfig
from mxla.errors import InputError, Stopped

if TYPE_CHECKING:
    from mxla.training.rollouts.prompts import Prompt

_SHOWN_CHARACTERS = 500
# What a function may take besides the data's columns.
_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class RolloutError(InputError):
    """A step has no rewards. The model is sound, so the trainer saves it before it stops."""


class Rewarded(NamedTuple):
    """A step's rewards. NaN stands for a function's None."""

    summed: np.ndarray
    by_function: np.ndarray
    metrics: dict[str, list[float]]  # What the functions gave to `log_metric`.
    extras: dict[str, list[str]]  # And to `log_extra`, with an entry for each completion.


def _load(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    if not place:
        raise InputError(f"grpo.reward={name} names no function: write file.py:function or module:function.")
    try:
        is_file = place.endswith(".py")
        names = _run_file(os.path.expanduser(place)) if is_file else vars(importlib.import_module(place))
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"grpo.reward={name} cannot be loaded: {type(error).__name__}: {error}") from error
    if not callable(names.get(attribute)):
        raise InputError(f"grpo.reward={name}: {place} has no function {attribute}.")
    return names[attribute]


def _run_file(path: str) -> dict[str, Any]:
    """Runs a file once for each version of it, since it may load a model."""
    status = os.stat(path)
    return _run_version(os.path.abspath(path), status.st_mtime_ns, status.st_size)


@functools.lru_cache(16)
def _run_version(path: str, *version: int) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"mxla_reward_{zlib.crc32(path.encode())}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(path))  # So that it can import the modules beside it.
    spec.loader.exec_module(module)
    return vars(module)


def named_columns(config: Config) -> set[str]:
    """Returns the names of all reward functions' parameters. It refuses a function that cannot be loaded."""
    if not config.grpo.reward:
        raise InputError("train.objective=grpo needs a reward: set grpo.reward=file.py:function.")
    return {parameter for name in config.grpo.reward for parameter in inspect.signature(_load(name)).parameters}


def check_columns(config: Config, columns: Sequence[str]) -> None:
    """Refuses a reward function that needs an argument which is none of the data's `columns`."""
    for name in config.grpo.reward:
        for parameter in inspect.signature(_load(name)).parameters.values():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if (
                parameter.default is parameter.empty
                and not is_variadic
                and parameter.name not in (*_ARGUMENTS, *columns)
            ):
                raise InputError(
                    f"grpo.reward={name} needs `{parameter.name}`, but the data's other columns are {columns[:30]}. "
                    f"A reward may take those, and {', '.join(_ARGUMENTS)}."
                )


class Rewards:
    """The functions of `grpo.reward`. Rank 0 alone calls them, so that all ranks agree even on a random reward."""

    def __init__(self, config: Config, group: ProcessGroup) -> None:
        grpo = config.grpo
        self._functions = list(map(_load, grpo.reward))
        short = [name.rpartition(":")[2] for name in grpo.reward]
        self.names = [name if short.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(short, 1)]
        self._weights = np.array(grpo.reward_weights or [1.0] * len(short))
        self._steps = config.train.steps
        self._group = group

    def __call__(
        self, prompts: Sequence["Prompt"], texts: Sequence[str], ids: Sequence[list[int]], step: int
    ) -> Rewarded:
        """Calls every function.

        `prompts` has an entry for each completion, all with the same columns. A failure raises `RolloutError` on every
        rank.
        """
        arguments = {name: [prompt.columns[name] for prompt in prompts] for name in prompts[0].columns}
        arguments["prompts"] = [prompt.content for prompt in prompts]
        arguments["completions"] = [
            [{"role": "assistant", "content": text}] if isinstance(prompt.content, list) else text
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        arguments["completion_ids"] = list(ids)
        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[str]] = {}
        others = {
            "trainer_state": types.SimpleNamespace(global_step=step, max_steps=self._steps),
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: extras.update({str(column): list(map(str, values))}),
        }
        causes: list[BaseException | None] = [None]

        def compute() -> tuple | str:
            try:
                by_function = [
                    _checked(name, functools.partial(_call, function, others), arguments, prompts)
                    for name, function in zip(self.names, self._functions, strict=True)
                ]
                return by_function, metrics, extras
            except RolloutError as error:
                causes.append(error.__cause__)
                return str(error)

        result = self._group.reduce_and_broadcast("the rewards", None, lambda _: compute())
        if isinstance(result, str):
            raise RolloutError(result) from causes[-1]
        by_function = np.array(result[0], np.float64)
        summed = np.nansum(self._weights[:, None] * by_function, axis=0)
        return Rewarded(np.where(np.isnan(by_function).all(axis=0), np.nan, summed), by_function, *result[1:])


def _call(function: Callable[..., Any], others: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """Calls a function with those of the arguments that it takes. It gets copies, which it may change."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    offered = arguments | others
    result = function(**{name: copy.deepcopy(x) for name, x in offered.items() if takes_all or name in parameters})
    if not inspect.iscoroutine(result):
        return result
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a running loop.
        return thread.submit(asyncio.run, result).result()


def _checked(
    name: str, call: Callable[[dict[str, Any]], Any], arguments: dict[str, Any], prompts: Sequence["Prompt"]
) -> list[float]:
    """Returns one function's rewards, or raises a `RolloutError` that shows the prompt."""

    def failure(problem: str, index: int | None) -> RolloutError:
        prompt = prompts[index or 0]
        text = f"The reward {name} {problem}\n{'The step begins with' if index is None else 'For'} the prompt at "
        text += f"{prompt.where}: {prompt.content!r:.{_SHOWN_CHARACTERS}}"
        if index is not None:
            text += f"\nThe completion: {arguments['completions'][index]!r:.{_SHOWN_CHARACTERS}}"
        return RolloutError(text)

    def fails_alone(index: int) -> bool:
        try:
            call({key: values[index : index + 1] for key, values in arguments.items()})
        except Stopped:
            raise
        except (Exception, SystemExit):
            return True
        return False

    try:
        result = call(arguments)
    except Stopped:
        raise
    except (Exception, SystemExit) as error:  # A reward that runs a completion's code may even meet `exit()`.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename == __file__ else f" in {frame.filename}, line {frame.lineno}"
        index = next(filter(fails_alone, range(len(prompts))), None)
        raise failure(f"raised {type(error).__name__}{place}: {error}", index) from error
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(prompts):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.80}"
        raise failure(f"returned {found}, and not one for each of the {len(prompts)} completions.", None)
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for index, value in enumerate(values):
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise failure(f"returned {value!r:.80}. A reward is a finite number, or None if it does not apply.", index)
    return [math.nan if value is None else float(value) for value in values]


def advantages(rewards: np.ndarray, grpo: GrpoConfig) -> np.ndarray:
    """Returns each reward less its group's mean, scaled by `grpo.scale_rewards`. A NaN gets 0, and counts nowhere."""
    groups = np.ma.masked_invalid(rewards.reshape(-1, grpo.group_size))
    centred = groups - groups.mean(axis=1, keepdims=True)
    if grpo.scale_rewards != "none":
        centred /= groups.std(axis=1 if grpo.scale_rewards == "group" else None, ddof=1, keepdims=True) + 1e-4
    # Rounding in the mean of equal rewards would leave advantages that Adam scales up to a whole step.
    is_flat = (groups.max(axis=1) == groups.min(axis=1)).filled(True)
    return np.where(is_flat[:, None], 0, centred.filled(0)).ravel()
