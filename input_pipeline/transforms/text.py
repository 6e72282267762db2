"""Defines `tokenize`, which brings an example's captions into the batch as token ids.

Text never reaches a device, so the host makes the tokens as it reads the examples. See execution/text.py.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from input_pipeline.hashing import Value
from input_pipeline.schema import Field, Rows, TensorField, unknown_name, whole_number
from input_pipeline.transforms.base import Batch, BatchStep, check_probability
from input_pipeline.transforms.functions import holding_function_lock
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError, ChainState

NO_CAPTION = -1  # This stands for the empty text, where the index of a caption is expected.

_END_RULES = ("none", "yes", "sticky")
_CAPTION_CHOICES = ("random", "first", "all")
_TOKEN_LIMIT = 2**31


class tokenize(BatchStep):
    """Converts each example's caption to token ids, and adds them to the batch.

    The new fields are `"tokens"`, which is int32 of shape `(B, length)`, and `"token_mask"`, which is False
    on padding. If an example has several captions, each visit draws one of them uniformly. If it has none,
    the empty string is tokenized. Two steps on the same field, such as those for two text encoders, draw the
    same caption. If they have the same `drop`, they also drop the same captions.

    **The end token.** The rules have the names that big_vision gives them. This table shows the tokens for
    `length=3`, `end_token=1` and `pad_token=0`, where `w` is a word's token.

    | `end` | One word | Three words | Use it for |
    |---|---|---|---|
    | `"none"` | `w 0 0` | `w w w` | A tokenizer that needs no end token |
    | `"yes"` | `w 1 0` | `w w w` | Generating text, where a truncated text has not ended |
    | `"sticky"` | `w 1 0` | `w w 1` | Models that pool at the end token, such as SigLIP and CLIP |

    **Every caption.** With `captions="all"`, both fields have the shape `(B, K, length)`, where `K` is the
    most captions that any example has. The loader reads all the captions once, when it is made, to find `K`.
    A third field, `"caption_mask"`, has the shape `(B, K)`. It is False for unused slots, blank captions and
    padding rows.

    **Its place in a chain.** The host makes the tokens as it reads the examples, and `Loader.on_device`
    tokenizes every caption once. So the step may be anywhere in a loader's chain, with two exceptions. It
    cannot be inside `maybe`, `one_of` or `views`, or between the geometric steps that bring encoded images to
    one size. To edit captions, put a `map_numpy` before it.

    Args:
        tokenizer: A function from a string to a list of integers, such as `recipes.word_tokenizer()`, or the
            `encode` method of a SentencePiece or `transformers` tokenizer. It is never called by two threads
            at once.
        length: The length to which the tokens are truncated or padded.
        field: The field that holds the text. Bytes are read as UTF-8.
        end: The rule for the end token: `"none"`, `"yes"` or `"sticky"`.
        end_token: The id of the end token, which `"yes"` and `"sticky"` need. It is not added again if the
            tokenizer has already added it.
        pad_token: The id of the padding.
        drop: The probability that a visit gets the empty string instead of its caption, for classifier-free
            guidance. It cannot be used with `captions="all"`.
        captions: Which of an example's captions to use: `"random"`, `"first"` or `"all"`.
        vocabulary_size: If given, an id of this value or more raises `ValueError`, instead of causing a NaN
            in the model.
        prefix: A prefix for the names of the new fields, so that a chain can have several of these steps.

    Example:
        text = ip.tokenize(ip.recipes.word_tokenizer(), length=16, end="sticky", end_token=1)
        batch = ip.Loader(source, 8, transform=ip.chain(ip.normalize(), text))[0]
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
        check_probability("drop", self.drop)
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
        """Tokenizes strings outside a loader, such as prompts, by the same rules as a batch's captions.

        Args:
            texts: A list of strings.

        Returns:
            A dict of `"tokens"` and `"token_mask"`, with the step's `prefix` before each name. Both are NumPy
            arrays of shape `(len(texts), length)`.

        Raises:
            ValueError: If `texts` is not a list of strings, or the tokenizer does not return a list of valid
                ids.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"Give a list of strings to tokenize, not {texts!r:.60}.")
        tokens = np.full((len(texts), self.length), self.pad_token, np.int32)
        lengths = np.zeros(len(texts), np.int32)
        with holding_function_lock():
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
    """Returns one example's captions as a tuple of strings.

    Args:
        value: The example's value in a text field: a string, UTF-8 bytes, or a list of those.

    Raises:
        ValueError: If the value is anything else.
    """
    if isinstance(value, str):
        return (str(value),)
    if isinstance(value, bytes | memoryview):
        return (bytes(value).decode(),)
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(caption for each in value for caption in captions_in(each))
    raise ValueError(f"it is {value!r:.60}, which is not text")
