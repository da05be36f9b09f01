"""One model on its devices: its weights, its caches and its compiled steps. It packs rows into batches and runs them.

A *row* is the tokens of one request. A decode batch has many rows of one token, or of a few with draft tokens, and a
prefill batch has a single row. Array names end in their dimensions: B rows, S tokens in a row, P entries of a block
table, N slots and M words of a mask.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from mxla.inference.adjustments import counts_and_biases, mask_words
from mxla.inference.running import RunningRequest
from mxla.inference.scheduler import Fork, ScheduledRow
from mxla.inference.step import LAST_SAMPLED, CompiledStep, DecodeBatch, DecodeState, DecodeStep, StepOutput
from mxla.inference.step_cache import StepCache
from mxla.runtime.blocks import Arrays

type Row = ScheduledRow[RunningRequest]


class Launched(NamedTuple):
    """A batch that the devices have been given."""

    rows: Sequence[Row]
    step: CompiledStep
    output: jax.Array
    places: int  # How many tokens it samples for each row.

    def read(self) -> StepOutput:
        return self.step.read(self.output)


class Runner:
    """Runs batches of the given `shapes`, which are (rows, tokens per row), smallest first.

    It empties the dictionary `weights` as it rearranges them, so that the model is not held twice.
    """

    def __init__(self, decode_step: DecodeStep, weights: Arrays, shapes: list[tuple[int, int]]) -> None:
        self.decode_step = decode_step
        self.shapes = shapes
        self.compiled: dict[tuple[int, int], CompiledStep] = {}
        self.cache: StepCache | None = None
        self._limits = limits = decode_step.limits
        self._model = decode_step.sharded_model
        self._masks_NM = np.zeros((limits.slots, mask_words(limits.vocabulary)), np.uint32)
        self._send_masks()
        self.load(weights)

    def load(self, weights: Arrays) -> None:
        """Takes these weights, and starts with empty caches."""
        self.weights = self.decode_step.arrange_weights(weights)
        with jax.set_mesh(self._model.mesh):
            self.state = self.decode_step.init_state()
        self._tables_of: dict[int, tuple[RunningRequest, int]] = {}  # By slot: whose they are, and of which admission.

    def unload(self) -> None:
        del self.weights, self.state

    def warm_up(self) -> Iterator[None]:
        """Compiles and runs each batch shape, and yields after it. Those in the `cache` load on first use."""
        for shape in self.shapes:
            if not (self.cache and self.cache.has(shape)):
                self._launch([], DecodeBatch.empty(*shape, self._limits)).output.block_until_ready()
            yield
        nowhere = self._limits.slots
        self._update(self.decode_step.copy, *self._pairs((0, nowhere), None))
        tables = (np.zeros(self._limits.vocabulary, dtype) for dtype in (np.int32, np.float32))
        self._update(self.decode_step.set_tables, np.int32(nowhere), *tables)

    def prepare(self, rows: Sequence[Row]) -> None:
        """Sends the masks, counts and biases that these rows need, and that their slots do not have yet."""
        has_new_mask = False
        for row in rows:
            running = row.sequence
            adjustments = running.adjustments
            if not (row.samples and (adjustments.has_tables_B or adjustments.masked_until_B)):
                continue
            is_new = self._tables_of.get(row.slot) != (running, running.admissions)
            self._tables_of[row.slot] = running, running.admissions
            if is_new and adjustments.has_tables_B:
                tables = counts_and_biases(running.request, running.tokens, self._limits.vocabulary)
                self._update(self.decode_step.set_tables, np.int32(row.slot), *tables)
            if running.mask is not None and (is_new or running.matcher):
                self._masks_NM[row.slot] = running.mask
                has_new_mask = True
        if has_new_mask:
            self._send_masks()

    def fork(self, fork: Fork[RunningRequest]) -> None:
        """Makes a fork's copies, a page at a time."""
        for pages in fork.pages or (None,):
            self._update(self.decode_step.copy, *self._pairs(fork.slots, pages))

    def launch(self, rows: Sequence[Row], *, adjusts: bool = True) -> Launched:
        """Starts a batch, after compiling its shape if that is new. On a GPU it returns at once.

        Call `prepare` first, unless `adjusts` is false. The rows are then sampled without their `Adjustments`.
        """
        longest = max(row.size + len(row.drafts) for row in rows)
        # Only a prefill shape scores a prompt, and only it samples after a row's last token alone.
        shapes = self._limits.prefill_shapes if any(row.size > 1 or not row.samples for row in rows) else self.shapes
        shape = next(shape for shape in shapes if shape[0] >= len(rows) and shape[1] >= longest)
        batch = DecodeBatch.empty(*shape, self._limits)
        fed: list[int] = []
        following: list[int] = []
        for index, row in enumerate(rows):
            tokens = row.sequence.tokens
            stop = row.start + row.size
            count = row.size + len(row.drafts)
            padding = [0] * (shape[1] - count)
            # The slice is empty if the token to feed is still on the device.
            fed += ([*tokens[row.start : stop], *row.drafts] or [LAST_SAMPLED]) + padding
            known = tokens[row.start + 1 : stop + 1]
            following += known + [LAST_SAMPLED] * (count - len(known)) + padding
            batch.block_table_BP[index, : len(row.pages)] = row.pages
        # Filled by column, since the GPU may be waiting.
        batch.tokens_BS.flat[: len(fed)] = fed
        batch.next_tokens_BS.flat[: len(following)] = following
        columns = [batch.start_B, batch.count_B, batch.length_B, batch.samples_B, batch.slot_B, *batch.sampling_params]
        columns += batch.adjustments if adjusts else ()
        by_row = [
            (row.start, row.size + len(row.drafts), row.length, row.samples, row.slot, *row.sequence.parameters)
            for row in rows
        ]
        for column_B, values in zip(columns, zip(*by_row, strict=True), strict=False):
            column_B[: len(rows)] = values
        batch.wants_top_logprobs[...] = adjusts and any(row.sequence.request.alternatives > 0 for row in rows)
        batch.wants_prompt_logprobs[...] = adjusts and any(row.sequence.request.scores_prompt for row in rows)
        return self._launch(rows, batch)

    def _launch(self, rows: Sequence[Row], batch: DecodeBatch) -> Launched:
        shape = batch.tokens_BS.shape
        if shape not in self.compiled:
            compile_step = functools.partial(self.decode_step.compile, self.weights, *shape)
            self.compiled[shape] = self.cache.get(shape, compile_step) if self.cache else compile_step()
        step = self.compiled[shape]
        output, self.state = step.launch(self.weights, self.state, self._masks_on_device, batch)
        self._wait_on_a_cpu(output)
        return Launched(rows, step, output, len(step.output_like.sampled.token_B) // shape[0])

    def _update(self, program: Callable[..., DecodeState], *inputs: Any) -> None:
        with jax.set_mesh(self._model.mesh):
            self.state = program(self.state, *inputs)
        self._wait_on_a_cpu(self.state.last_sampled_N)

    def _wait_on_a_cpu(self, result: jax.Array) -> None:
        """Simulated devices share a few threads, and could deadlock if two programs ran at once."""
        if not self.decode_step.kernels.target.gpu:
            result.block_until_ready()

    def _pairs(self, slots: tuple[int, int], pages: tuple[int, int] | None) -> tuple[np.ndarray, np.ndarray]:
        return np.array(slots, np.int32), np.array(pages or (0, self._limits.pages + 1), np.int32)

    def _send_masks(self) -> None:
        masks_NM = self._masks_NM.copy()  # A step that is in flight may still read the last array.
        replicated = self._model.sharding(PartitionSpec())
        self._masks_on_device = jax.make_array_from_callback(masks_NM.shape, replicated, masks_NM.__getitem__)
