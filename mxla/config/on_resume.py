"""The marker with which each setting states what a resume does with it.

It goes into the setting's type, as in `seed: Annotated[Natural, OnResume.FIXED]`. There is no default: a test fails
for a setting without one. A marker on a section holds for all of that section's settings.

A *resume* is a run's restart from its own checkpoint, which also stores the settings that it was saved with.

This module only names the rules. `_is_forbidden` in `training/resume.py` refuses changes, and `_is_inherited` in
`training/inheritance.py` says what is inherited. A new rule needs a case in both.
"""

from enum import Enum


class OnResume(Enum):
    """What happens to a setting when a run resumes from its own checkpoint. The values are the manual's labels.

    A rule answers two questions. May the value differ from the checkpoint's? And if the user leaves the setting out,
    does it take the checkpoint's value ("inherited"), or that of the preset or the default?
    """

    FREE = "free"
    """It may change. The change is logged, and takes effect."""
    FIXED = "fixed"
    """A change is refused. This is for the model, and for what decides which sample comes next."""
    INHERITED = "inherited"
    """If it is left out, it takes the checkpoint's value. It may change."""
    INHERITED_AND_FIXED = "inherited, fixed"
    """If it is left out, it takes the checkpoint's value. A change is refused."""
    SAME_DATA = "same data"
    """It may change if the training data stays the same. The checkpoint has a fingerprint of the data to tell."""

    # The rules below hold only under a condition.

    FIXED_IF_GIVEN = "fixed if given"
    """It may be left out, since it acts only when a run begins. Any other change is refused."""
    FIXED_AND_INHERITED_WITH_LORA = "fixed; inherited if a `lora` setting is given"
    """A change is refused. It is inherited only if the user asks for LoRA, so that it never turns LoRA on."""
    INHERITED_AND_FIXED_IN_MEGATRON_ORDER = "inherited; fixed with `order=megatron`"
    """It is inherited. A change is refused under `data.order=megatron`, where it would reorder all samples."""
    INHERITED_AND_FIXED_IF_TRUNCATING = "inherited; fixed to or from `truncate`"
    """It is inherited. A change to or from `truncate` is refused, since that changes the samples."""
    INHERITED_IF_FINE_TUNING_DEFAULT = "free; a fine-tune's 1 is inherited"
    """It may change. This is the rule of `train.micro_batch_size`, which is inherited in one case only: the run is a
    fine-tune with one sequence in a microbatch, which is a fine-tune's default for long sequences."""
