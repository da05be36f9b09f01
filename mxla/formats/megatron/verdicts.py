"""What mxla does with each kind of Megatron flag: honour it, refuse it or ignore it.

flags.tsv, beside this file, lists all of Megatron's flags, and its column `kind` holds the keys of these tables.
`flags.py` uses them to judge a command line for `mxla megatron`, and the reasons are shown to the user. Other code
names some kinds as strings: `saved.py`, for one, chooses by kind which flags it takes from a checkpoint's `args`.
"""

# Flags that mxla follows. Each kind has its heading in the docs.
HONOURED = {
    "model": "The model",
    "routing": "The training of routers",
    "data": "Data and tokenizers",
    "masked": "With `--entry bert` or `t5`",
    "training": "Batches, schedules and the optimizer",
    "precision": "Precision and memory",
    "layout": "Parallelism",
    "run": "Checkpoints, evaluation and logs",
}
# Flags that would change the result, and are refused unless they have their default. Each kind has its reason.
UNSUPPORTED = {
    "architecture": "mxla's models do not have this.",
    "method": "mxla's trainer does not work this way.",
    "numbers": "mxla does not compute in this form.",
    "samples": "mxla does not make samples or tokens this way.",
    "task": "This asks for another task than pretraining a language model.",
    "retired": "Megatron itself has retired this flag.",
}
# Flags that are accepted and ignored. Each kind has its reason. They are no attributes of the parsed `args`, so a flag
# needs another kind before code can read it.
NO_EFFECT = {
    "idle": "It has none in Megatron either, without another script or a flag that is unsupported here.",
    "graphs": "XLA launches the whole step as CUDA graphs.",
    "inference": "It concerns inference, which is `mxla serve`.",
    "storage": "mxla saves its own checkpoints, whole and in the background. Dropout has no state to save.",
    "reading": "Token files are mapped, indices go to MXLA_CACHE_DIR, padding has no loss, and no test split is read.",
    "logging": "The run folder always has mxla's own metrics, timers and names of slow ranks.",
    "faults": "mxla always has its watchdog, saves on SIGTERM and checks its checkpoints.",
    "float32": "Softmaxes and losses are in float32, and so are sums of gradients but for --grad-reduce-in-bf16.",
    "memory": "It only manages memory, which XLA plans for the whole step.",
    "kernels": "XLA always fuses, and mxla takes the fastest kernel that it finds correct.",
    "collectives": "XLA places and overlaps the collectives, and the optimizer's state is always sharded.",
}
