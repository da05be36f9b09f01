"""RETRO's entry in the table of families: its neighbours as an input, and their retrieval during generation.

RETRO (Borgeaud et al., 2022) cuts its text into *chunks* of `model.retro.chunk` tokens, and cross-attends to each
chunk's *neighbours*, which are similar chunks from a database. A `ModelFamily` tells training and generation what
differs from a plain decoder.
"""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.store.neighbours import require_tokenizer
from mxla.data.store.stream import TokenFile
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.family import ExtraInputs, InputSpec, ModelFamily, Prompt
from mxla.models.retro.samples import RetroSampleBuilder, neighbour_tokens, require_chunk

if TYPE_CHECKING:
    from mxla.runtime.blocks import Architecture
    from mxla.sharding.layout import Layout


class Retro(ModelFamily):
    """A decoder that is given `neighbours`: for each chunk of its tokens, similar chunks from a database."""

    samples = RetroSampleBuilder  # Makes the training samples.
    retrieves = True  # Generation searches the database.
    token_inputs = ("neighbours",)  # The extra inputs that hold ids of the vocabulary.

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        assert model.retro is not None
        self._retro = model.retro

    def architecture(self, layout: "Layout") -> "Architecture":
        """Returns the model's blocks. They are imported here, so that the rest of the class does not need Flax."""
        from mxla.models.retro.architecture import retro

        return retro(self.model, layout)

    @property
    def length_multiple(self) -> int:
        """The number by which the sequence length must divide."""
        return self._retro.chunk

    def input_specs(self, length: int) -> dict[str, InputSpec]:
        """Describes `neighbours` for a row of `length` tokens, as [chunk, neighbour, token].

        A neighbour is two chunks long, since it comes with the chunk that follows it. Outside training the number of
        neighbours may vary. That is `free_dimension`, which counts the batch as dimension 0.
        """
        chunk_size = self._retro.chunk
        shape = (length // chunk_size, self._retro.neighbours, 2 * chunk_size)
        return {"neighbours": InputSpec(shape, required=True, free_dimension=2)}

    def extra_inputs(self, batch: Mapping[str, Any], *, training_shapes: bool) -> dict[str, Any]:
        """Returns the batch's `neighbours`, after checking their shape and that its rows are whole chunks.

        With `training_shapes`, the number of neighbours must be that of training.
        """
        length = batch["tokens"].shape[1]
        if length % self._retro.chunk:
            raise InputError(f"The {length} tokens of a row must be whole chunks of {self._retro.chunk}: pad them.")
        return super().extra_inputs(batch, training_shapes=training_shapes)

    def condition_on(self, prompt: Prompt, config: Config, tokenizer: Tokenizer) -> tuple[list[int], ExtraInputs]:
        """Prepares generation: returns the prompt's ids, and a function that retrieves the neighbours of the text.

        The function takes the tokens so far and their padded length. It searches the database at `data.paths` for each
        complete chunk. Anything but one database with the model's chunk length and tokenizer raises `InputError`.
        """
        retro = self._retro
        if len(config.data.paths) != 1:
            raise InputError("RETRO retrieves from one database: name it as data.paths=PREFIX.")
        path = config.data.paths[0]
        database = prompt.open_database(path)
        # The database must have been built with the model's chunk size and tokenizer.
        require_chunk(database.retrieval, retro, path)
        require_tokenizer(database.prefix, tokenizer, config.data.tokenizer)
        token_file = TokenFile(path, database.indexed, tokenizer.end, self.model.vocabulary)

        @functools.cache
        def neighbour_spans(chunk_ids: tuple[int, ...]) -> np.ndarray:
            """Returns each neighbour's span: its (start, stop) in the database's tokens."""
            spans_by_query = database.search([tokenizer.decode(chunk_ids)], retro.neighbours)
            return spans_by_query[0]

        def neighbours_of(tokens: list[int], length: int) -> dict[str, np.ndarray]:
            # A chunk that is not complete yet keeps empty spans.
            spans = np.zeros((1, length // retro.chunk, retro.neighbours, 2), np.int64)
            for index in range(len(tokens) // retro.chunk):
                start = index * retro.chunk
                spans[0, index] = neighbour_spans(tuple(tokens[start : start + retro.chunk]))
            return {"neighbours": neighbour_tokens(token_file, spans, retro.chunk)}

        return prompt.ids, neighbours_of
