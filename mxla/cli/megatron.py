"""`mxla megatron`: runs or checks a Megatron-LM command line.

It translates the flags into an mxla config, so that an existing launch script needs only another program name. A
`Translation` is the parsed command line. Its `verdicts` say of each flag whether it is "honoured", has "no_effect" or
is "unsupported", and why. A `MegatronJob` is the resulting config on some number of GPUs.
"""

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
    flags: Annotated[
        list[str],
        Argument(metavar="MEGATRON_FLAGS...", help="The flags of a Megatron-LM script.", show_default=False),
    ],
    check: Annotated[
        bool, Option("--check", help="Print how each flag is handled and the resulting model, without training.")
    ] = False,
    gpus: Annotated[
        int | None,
        Option(
            min=1,
            max=2**24,
            metavar="N",
            help="Number of GPUs to assume for --check or --write-config.  [default: the fewest that the flags allow]",
        ),
    ] = None,
    as_json: AsJson = False,
    write_config: Annotated[
        Path | None, Option(metavar="FILE", help="Write the job as an mxla YAML config, without training.")
    ] = None,
    entry: Annotated[
        Literal["gpt", "mamba", "bert", "t5"] | None,
        Option(help="The Megatron script that the flags are for.  [default: gpt or mamba, judging by the flags]"),
    ] = None,
) -> None:
    """Train with the flags of Megatron's pretrain_gpt.py, pretrain_mamba.py, pretrain_bert.py or pretrain_t5.py."""
    # Imported here, so that `mxla --help` and the other commands start quickly.
    from mxla.api.megatron import run
    from mxla.megatron import checking
    from mxla.megatron.translation import Translation
    from mxla.monitoring.progress import showing_log

    trains = not (check or write_config)
    if (as_json and not check) or (gpus and trains):
        raise InputError("--json and --gpus are for --check. A job that trains takes all the devices that it finds.")
    translation = Translation(flags, entry)
    with showing_log():
        if trains:
            run(translation)
            return
        job = None
        try:
            # --check must work without the tokenizer's files, but --write-config alone reads them to learn its size.
            job = checking.checked(translation, gpus, read_tokenizer=not check)
        finally:
            if check:  # The flags are listed even if the job is refused.
                parameters = checking.parameters(job.config) if job else None
                if as_json:
                    _print_json(translation, job, parameters)
                else:
                    _print_text(translation, job, parameters)
        if write_config:
            checking.write_config(job.config, write_config.expanduser())


def _print_json(translation: "Translation", job: "MegatronJob | None", parameters: int | None) -> None:
    """Prints the result of `--check --json`. `job` is None if the flags were refused."""
    verdicts = {flag: verdict for flag, (verdict, _) in translation.verdicts.items()}
    settings = job.config.model_dump(mode="json") if job else None
    print(json.dumps({"flags": verdicts, "config": settings, "parameters": parameters}))


def _print_text(translation: "Translation", job: "MegatronJob | None", parameters: int | None) -> None:
    """Prints the result of `--check`: the flags, grouped by how they are handled, and the job unless it was refused."""
    groups = collections.defaultdict(list)
    for flag, (verdict, reason) in translation.verdicts.items():
        groups[verdict, reason].append(flag)
    for (verdict, reason), flags in sorted(groups.items()):
        heading = verdict.replace("_", " ")
        if reason:
            heading += f": {reason}"
        print(f"{heading}\n    {' '.join(flags)}")
    if job:
        config = job.config
        model = config.model.model_dump(mode="json", exclude_defaults=True)
        print(f"\nmodel: {json.dumps(model)}")
        print(f"parameters: {parameters:,}" if parameters else "parameters: unknown without the tokenizer's size")
        print(f"{config.train.steps:,} steps of {config.train.batch_size:,} sequences, on {job.gpus:,} GPUs")
