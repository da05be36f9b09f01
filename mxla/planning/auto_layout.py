"""The planner's part in a run: it can choose the layout, and names one that fits when the run's does not."""

import contextlib
import logging
from collections.abc import Collection, Iterator

from mxla.cluster.devices import find_devices, memory_limit
from mxla.cluster.gpus import GPUS, HOST_GIB, row_of
from mxla.config import Config
from mxla.errors import InputError
from mxla.planning.planner import as_overrides, with_vocabulary
from mxla.planning.search import CHOSEN, Search
from mxla.training.memory_check import DoesNotFitError

_log = logging.getLogger(__name__)


def _search(config: Config, held: Collection[str]) -> tuple[Search, int]:
    """A CPU's devices are planned as H100s, so that a command can be tried without any."""
    devices = find_devices()
    gpu = GPUS["H100"] if devices[0].platform == "cpu" else row_of(devices[0].device_kind)
    if gpu is None:
        raise InputError(
            f"The planner knows {', '.join(GPUS)}, and not {devices[0].device_kind}: set the layout by hand."
        )
    return Search(with_vocabulary(config), gpu.within(memory_limit(find_devices(local=True))), held), len(devices)


def with_planned_layout(config: Config, held: Collection[str]) -> Config:
    search, count = _search(config, held)
    best = search.ranked(count)[0]
    if not best.fits:
        fewest = search.fewest_gpus(count)
        raise InputError(
            f"No layout of {count} x {search.gpu.name} fits: the smallest needs an estimated "
            f"{sum(best.memory.values()):.3g} GiB of {search.gpu.budget_gib:.3g}"
            + f", and {best.host:.0f} of the host's {HOST_GIB} for each GPU" * bool(best.host)
            + ". "
            + f"Use {fewest} GPUs. " * bool(fewest)
            + "`mxla plan` shows what other settings would save."
        )
    _log.info("layout: %s, in an estimated %.3g GiB", " ".join(as_overrides(best.settings)), sum(best.memory.values()))
    return config.override(best.settings)


@contextlib.contextmanager
def advising(config: Config) -> Iterator[None]:
    """Warns at once of a run that is unlikely to fit. Only the compiled step, which comes later, can refuse it."""
    knows_length = not config.checkpoint.start_from or "seq_len" in config.train.model_fields_set
    if knows_length and memory_limit(find_devices(local=True)) < float("inf"):
        with contextlib.suppress(InputError):  # The trainer has its own words for a layout that cannot be.
            search, count = _search(config, CHOSEN)
            if (needed := sum(search.ranked(count)[0].memory.values())) > search.gpu.budget_gib:
                text = f"the step needs an estimated {needed:.3g} GiB of {search.gpu.budget_gib:.3g}"
                _log.warning("%s, and may not fit.%s", text, _advice(config))
    try:
        yield
    except DoesNotFitError as error:
        raise InputError(f"{error}{_advice(error.config)}") from None


def _advice(config: Config) -> str:
    with contextlib.suppress(InputError):
        search, count = _search(config, ())
        if (best := search.ranked(count)[0]).fits:
            settings, memory = " ".join(as_overrides(best.settings)), sum(best.memory.values())
            return f" The planner's choice, at an estimated {memory:.3g} GiB, is: {settings}"
        if fewest := search.fewest_gpus(count):
            return f" The planner finds no layout for fewer than {fewest} of these GPUs."
    return ""
