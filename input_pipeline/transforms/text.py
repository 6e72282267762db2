"""Defines `tokenize`, which brings an example's captions into the batch as token ids.

Text never reaches a device, so the host makes the tokens as it reads the examples. See execution/text.py.
"""

import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from input_pipeline.hashing import Value
from input_pipeline.schema import Field, Rows, TensorField, unknown_name, whole_number
from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.functions import turn_to_call
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError, ChainState

NO_CAPTION = -1  # This stands for the empty text, where the index of a caption is expected.

_END_RULES = ("none", "yes", "sticky")
_CAPTION_CHOICES = ("random", "first", "all")
_TOKEN_LIMIT = 2**31


class tokenize(BatchStep):
    """Adds "tokens", int32 of shape (B, length), and "token_mask", which is False where they are padding.

    If an example has several captions, each visit draws one. If it has none, the empty string is
    tokenized. Two steps on one field draw the same caption, and with the same `drop` they drop the same ones.

    For example, SigLIP's text is `tokenize(tokenizer, 64, end="sticky", end_token=1, pad_token=1)`.

    Args:
        tokenizer: Any function from a string to a list of integers, such as the `encode` method of a
            SentencePiece or transformers tokenizer. It is never called by two threads at once.
        length: The length that the tokens are cut or padded to.
        field: The field that holds the text.
        end: The rule for the end token, by its name in big_vision. "none" adds no token. "yes" adds one,
            which a text that is cut loses. "sticky" adds one, and puts it last in a text that is cut.
        end_token: The id of the end token. It is not added again if the tokenizer has added it.
        pad_token: The id that fills the rest.
        drop: The probability that a visit has the empty text instead, as classifier-free guidance needs.
        captions: Which of several captions to take: "random", "first" or "all". With "all", both fields have
            the shape (B, K, length), where K is the most that any example has, and "caption_mask", of shape
            (B, K), marks the captions that exist and are not blank.
        vocabulary_size: If given, a token of this value or more is an error.
        prefix: Goes before the name of each new field, to tell two steps' fields apart.
    """

    tokenizer: Callable[[str], Sequence[int]]
    length: int = 64
    _: KW_ONLY
    field: str = "caption"
    end: str = "none"
    end_token: int | None = None
    pad_token: int = 0
    drop: float = 0.0
    captions: str = "random"
    vocabulary_size: int | None = None
    prefix: str = ""
    takes_numpy = keeps_range = True

    def check(self) -> None:
        if not callable(self.tokenizer):
            raise ValueError(
                f"tokenizer must be a function from a string to a list of integers, not {self.tokenizer!r}."
            )
        whole_number("length", self.length, least=1)
        if self.vocabulary_size is not None:
            whole_number("vocabulary_size", self.vocabulary_size, least=1, below=_TOKEN_LIMIT + 1)
        whole_number("pad_token", self.pad_token, below=self._token_limit)
        if self.end not in _END_RULES:
            raise unknown_name("rule for the end token:", self.end, _END_RULES)
        if (self.end == "none") != (self.end_token is None):
            raise ValueError(
                "An end token needs both its id and a rule, as in end='sticky', end_token=1. With 'sticky', "
                "a text that is cut keeps the token, and with 'yes' it does not."
            )
        if self.end_token is not None:
            whole_number("end_token", self.end_token, below=self._token_limit)
        if not (isinstance(self.drop, numbers.Real) and 0 <= self.drop <= 1):
            raise ValueError(f"drop must be a probability on 0 to 1, not {self.drop!r}.")
        if self.captions not in _CAPTION_CHOICES:
            raise unknown_name("choice of captions:", self.captions, _CAPTION_CHOICES)
        if self.drop and self.captions == "all":
            raise ValueError("captions='all' is for evaluation, which drops nothing. Leave drop out.")

    def _compared(self) -> tuple[Any, ...]:
        # A callable object may have no hash.
        is_hashable = isinstance(self.tokenizer, Value) or inspect.ismethod(self.tokenizer)
        return self.tokenizer if is_hashable else id(self.tokenizer), *super()._compared()[1:]

    @property
    def _token_limit(self) -> int:
        return self.vocabulary_size or _TOKEN_LIMIT

    @property
    def tokens_name(self) -> str:
        return f"{self.prefix}tokens"

    def fields(self, most_captions: int) -> dict[str, Field]:
        """Returns the fields that the step adds, if no example has more than `most_captions`."""
        slots = (most_captions,) if self.captions == "all" else ()
        fields: dict[str, Field] = {
            self.tokens_name: TensorField((*slots, self.length), np.dtype(np.int32)),
            f"{self.prefix}token_mask": TensorField((*slots, self.length), np.dtype(bool)),
        }
        if slots:
            fields[f"{self.prefix}caption_mask"] = TensorField(slots, np.dtype(bool))
        return fields

    def choose(self, counts: Any, keys: Any) -> Any:
        """Draws the index of each row's caption, or NO_CAPTION. It works in NumPy and in JAX."""
        rng = Rng(keys, f"{self.kind}/{self.field}")  # The step's place is left out, so that steps agree.
        xp = rng.xp
        chosen = rng.integers("caption", xp.maximum(counts, 1)) if self.captions == "random" else 0
        is_empty = counts == 0
        if self.drop:
            is_empty |= rng.uniform("drop") < np.float32(self.drop)
        return xp.where(is_empty, NO_CAPTION, chosen)

    def encode(self, texts: Sequence[str]) -> Rows:
        """Tokenizes strings outside a loader, such as prompts, exactly as a batch's captions are.

        Returns:
            "tokens" and "token_mask", under the step's `prefix`, each of shape (len(texts), length).

        Raises:
            ValueError: If the tokenizer gives anything but a list of tokens that are in range.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"Give a list of strings to tokenize, not {texts!r:.60}.")
        tokens = np.full((len(texts), self.length), self.pad_token, np.int32)
        lengths = np.zeros(len(texts), np.int32)
        with turn_to_call():
            for row, text in enumerate(texts):
                ids = self._ids_of(text)
                tokens[row, : len(ids)], lengths[row] = ids, len(ids)
        mask = np.arange(self.length) < lengths[:, None]
        return {self.tokens_name: tokens, f"{self.prefix}token_mask": mask}

    def _ids_of(self, text: str) -> list[int]:
        """Returns one text's tokens after the rule for the end token, cut to the length."""
        try:
            result = self.tokenizer(text)
        except Exception as error:
            error.add_note(f"while tokenizing {text!r:.200}")
            raise
        ids = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(ids, list | tuple | bytes) or not all(map(_is_integer_type, set(map(type, ids)))):
            raise ChainError(
                f"The tokenizer must return a list of integers, but for {text!r:.60} it gave {result!r:.60}. "
                "For a tokenizer of transformers or SentencePiece, pass its method encode."
            )
        ids = list(ids)
        if ids and not 0 <= min(ids) <= max(ids) < self._token_limit:
            raise ChainError(
                f"For {text!r:.60}, the tokenizer gave ids from {min(ids)} to {max(ids)}, but they must lie "
                f"from 0 to {self._token_limit - 1}. Fix the tokenizer, or the size of the vocabulary."
            )
        if self.end_token is None:
            return ids[: self.length]
        if ids[-1:] == [self.end_token]:
            ids.pop()
        room = self.length - 1 if self.end == "sticky" else self.length
        return [*ids[:room], self.end_token][: self.length]

    def check_input(self, batch: Batch, state: ChainState) -> None:
        if self.tokens_name not in batch:
            raise ChainError(
                f"The batch has no {self.tokens_name!r}. Only a loader has the text, so tokenize must be in "
                "its transform. The loader makes the tokens first, so a function of yours that comes before "
                "tokenize must return the fields that it is given, as in {**example, 'image': image}."
            )

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        """Returns the batch as it is, because the host has added the tokens."""
        return batch


def _is_integer_type(kind: type) -> bool:
    return kind is int or issubclass(kind, np.integer)


def captions_in(value: Any) -> tuple[str, ...]:
    """Returns the captions in one example's value, which is a text or a list of texts.

    Raises:
        ValueError: If it is something else, or is bytes that are not UTF-8.
    """
    if isinstance(value, str):
        return (str(value),)
    if isinstance(value, bytes | memoryview):
        return (bytes(value).decode(),)
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(caption for each in value for caption in captions_in(each))
    raise ValueError(f"it is {value!r:.60}, which is not text")
