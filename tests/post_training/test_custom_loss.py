"""`Trainer(config, loss=f)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mxla
from mxla.errors import InputError
from tests.support import assert_close, logical, recorder, small, trainer_on, uneven_batch

CONFIG = small({"model.layers": 1, "train": {"batch_size": 4, "micro_batch_size": 2}, "model.logit_softcap": 4})


def focal(logprobs, batch):
    """It is NaN wherever `divisor` is 0, which is at the masked tokens."""
    return -((1 - jnp.exp(logprobs)) ** 2) * logprobs * batch["rows"][:, None] / batch["divisor"]


def test_the_loss_and_gradients_are_those_of_plain_jax():
    batch = uneven_batch(CONFIG)
    batch |= {"rows": np.array([1.0, 2.0, -1.0, 0.5]), "divisor": 3 * batch["loss_mask"]}
    trainer = trainer_on(CONFIG, batch, optimizer=recorder(), loss=focal)
    mask = batch["loss_mask"]
    starts = np.diff(batch["documents"], prepend=-1) != 0
    positions = np.arange(20) - np.maximum.accumulate(np.where(starts, np.arange(20), 0), axis=1)

    def plain(model):
        logits = model(batch["tokens"], documents=batch["documents"], positions=positions)
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), batch["labels"][..., None], axis=2)[..., 0]
        return focal(logprobs, batch | {"divisor": 3})[mask].mean()

    loss, gradients = nnx.value_and_grad(plain)(trainer.model)
    assert trainer.evaluate([batch]) == pytest.approx(float(loss), rel=1e-5)
    assert float(trainer.step()["loss"]) == pytest.approx(float(loss), rel=1e-5)
    wanted = logical(trainer, nnx.to_pure_dict(gradients)["weights"])
    assert_close(logical(trainer, trainer.state.optimizer), wanted, 2e-5)


@pytest.mark.parametrize(
    ("loss", "second", "message"),
    [
        (
            lambda logprobs, batch: -logprobs.mean(),
            {},
            r"a loss for each token, \(2, 20\), but returned the shape \(\)",
        ),
        (lambda logprobs, batch: None, {}, "returned NoneType"),
        (focal, {"extra": np.zeros(3)}, "extra must be numbers with an entry for each row"),
        (focal, {"extra": np.array(list("abcd"))}, "extra must be numbers"),
    ],
)
def test_a_mistake_is_named(loss, second, message):
    with pytest.raises(InputError, match=message):
        trainer_on(CONFIG, uneven_batch(CONFIG) | second, loss=loss).step()


def test_a_later_batch_needs_the_first_ones_arrays():
    batch = uneven_batch(CONFIG)
    trainer = mxla.Trainer(CONFIG, batches=[batch | {"a": np.ones(4)}, batch], loss=lambda x, batch: -x)
    trainer.source.next_inputs(trainer.counters, {})
    with pytest.raises(InputError, match=r"whose rows have a float32\[\]. This one's have none"):
        trainer.step()


def test_settings_of_another_loss_are_refused():
    with pytest.raises(InputError, match="no effect on your own loss"):
        trainer_on(CONFIG.override({"train.z_loss": 0.1}), loss=focal)


def test_a_run_does_not_resume_without_its_loss(tmp_path):
    trainer_on(CONFIG, loss=focal, out=tmp_path).save()
    with pytest.raises(InputError, match="trains with a loss of your own"):
        trainer_on(CONFIG, out=tmp_path)
