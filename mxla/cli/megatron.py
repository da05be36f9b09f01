"""`mxla megatron`."""

import collections
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from mxla.cli.options import AsJson
from mxla.errors import InputError

if TYPE_CHECKING:
    from mxla.megatron.translation import MegatronJob, Translation


def megatron(
    flags: Annotated[list[str], Argument(metavar="MEGATRON_FLAGS...", show_default=False)],
    check: Annotated[
        bool, Option("--check", help="Print each flag's verdict and the model, and do not train.")
    ] = False,
    gpus: Annotated[int | None, Option(min=1, max=2**24, metavar="N", help="For a check. Default: the fewest.")] = None,
    as_json: AsJson = False,
    write_config: Annotated[
        Path | None, Option(metavar="FILE", help="Write the job as YAML, and do not train.")
    ] = None,
    entry: Annotated[
        Literal["gpt", "mamba", "bert", "t5"] | None,
        Option(help="Megatron's script. Default: gpt or mamba, as the flags tell."),
    ] = None,
) -> None:
    """Train with the flags of Megatron's pretrain_gpt.py, pretrain_mamba.py, pretrain_bert.py or pretrain_t5.py."""
    from mxla.api.megatron import run
    from mxla.megatron import checking
    from mxla.megatron.translation import Translation
    from mxla.monitoring.progress import showing_log

    if (as_json and not check) or (gpus and not (check or write_config)):
        raise InputError("--json and --gpus are for --check. A job that trains takes all the devices that it finds.")
    translation, job = Translation(flags, entry), None
    with showing_log():
        if not (check or write_config):
            return run(translation)
        try:
            job = checking.checked(translation, gpus, read_tokenizer=not check)
        finally:
            if check:
                _show(translation, job, job and checking.parameters(job.config), as_json=as_json)
        if write_config:
            checking.write_config(job.config, write_config.expanduser())


def _show(translation: "Translation", job: "MegatronJob | None", parameters: int | None, *, as_json: bool) -> None:
    if as_json:
        verdicts = {flag: verdict for flag, (verdict, _) in translation.verdicts.items()}
        settings = job and job.config.model_dump(mode="json")
        print(json.dumps({"flags": verdicts, "config": settings, "parameters": parameters}))
        return
    groups = collections.defaultdict(list)
    for flag, verdict in translation.verdicts.items():
        groups[verdict].append(flag)
    for (name, why), own in sorted(groups.items()):
        print(f"{name.replace('_', ' ')}{': ' * bool(why)}{why}\n    {' '.join(own)}")
    if job:
        config, model = job.config, job.config.model.model_dump(mode="json", exclude_defaults=True)
        print(f"\nmodel: {json.dumps(model)}")
        print(f"parameters: {parameters:,}" if parameters else "parameters: unknown without the tokenizer's size")
        print(f"{config.train.steps:,} steps of {config.train.batch_size:,} sequences, on {job.gpus:,} GPUs")
