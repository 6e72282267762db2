"""Two tokenizers for `tokenize`: SigLIP's, and one that needs no vocabulary.

Neither adds an end token. Each is a value, so it pickles, and a workdir can save a transform that has it.
"""

import functools
import os
import re
import string
import unicodedata
from pathlib import Path
from typing import Any

import xxhash

from input_pipeline.hashing import Value
from input_pipeline.io.packages import require
from input_pipeline.schema import DataError, whole_number

SIGLIP = "google/siglip-base-patch16-224"
END_TOKEN = 1  # Both tokenizers leave this id for the end of a text.

_FIRST_WORD = 2
_VOCABULARY_FILE = "spiece.model"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_UNSPACED = r"\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}{re.escape(string.punctuation)}]+|\S")


class word_tokenizer(Value):
    """A tokenizer for `tokenize` that hashes each word and punctuation mark, in lower case, to an id.

    It needs no vocabulary, no download and no pass over the data, so it suits a small model that is trained
    from scratch. Two words may share an id, but that is rare if there are far more ids than words. Each
    Chinese or Japanese character counts as a word. It adds no end token.

    Args:
        vocabulary_size: The ids are from 2 to `vocabulary_size - 1`. The ids 0 and 1 are left free for
            padding and the end token.
    """

    vocabulary_size: int = 16384

    def check(self) -> None:
        whole_number("vocabulary_size", self.vocabulary_size, least=_FIRST_WORD + 1)

    def __call__(self, text: str) -> list[int]:
        words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
        hashes = (xxhash.xxh3_64_intdigest(word.encode(errors="surrogatepass")) for word in words)
        return [_FIRST_WORD + each % (self.vocabulary_size - _FIRST_WORD) for each in hashes]


class siglip_tokenizer(Value):
    """A tokenizer for `tokenize` that matches SigLIP's in `transformers`.

    It converts the text to lower case, removes punctuation, and applies SentencePiece. It adds no end token,
    so to get SigLIP's tokens, pass `end="sticky", end_token=1, pad_token=1` to `tokenize`.

    Args:
        vocabulary: A model's name on the Hugging Face hub, a folder that holds its `spiece.model`, or a
            SentencePiece file. The default is `google/siglip-base-patch16-224`. It is read or downloaded when
            it is first needed.

    Raises:
        DataError: At first use, if the vocabulary cannot be read, or if its end token is not 1.
    """

    vocabulary: str = SIGLIP

    def check(self) -> None:
        object.__setattr__(self, "vocabulary", os.fspath(self.vocabulary))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocabulary,)

    def __call__(self, text: str) -> list[int]:
        return self._processor.encode(" ".join(text.lower().translate(_NO_PUNCTUATION).split()))

    @property
    def vocabulary_size(self) -> int:
        """The number of ids in the vocabulary."""
        return self._processor.vocab_size()

    @property
    def digest(self) -> str:
        """A hash of the vocabulary."""
        return xxhash.xxh3_128_hexdigest(self._processor.serialized_model_proto())

    @functools.cached_property
    def _processor(self) -> Any:
        sentencepiece, file = require("sentencepiece"), _vocabulary_file(self.vocabulary)
        try:
            processor = sentencepiece.SentencePieceProcessor(model_file=str(file))
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"{file} cannot be read as a SentencePiece model ({error}). Give SigLIP's {_VOCABULARY_FILE}."
            ) from None
        if processor.eos_id() != END_TOKEN:
            raise DataError(
                f"The end token of {file} is {processor.eos_id()}, but SigLIP's is {END_TOKEN}. For another "
                "vocabulary, give tokenize the encode method of a SentencePieceProcessor."
            )
        return processor


def _vocabulary_file(vocabulary: str) -> Path:
    path = Path(vocabulary).expanduser()
    if path.exists():
        return path / _VOCABULARY_FILE if path.is_dir() else path
    hub = require("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(vocabulary, _VOCABULARY_FILE))
    except Exception as error:  # The hub's client raises its own errors, and those of its HTTP library.
        raise DataError(
            f"{vocabulary} is not a file or a folder, and its {_VOCABULARY_FILE} could not be downloaded "
            f"from the Hugging Face hub ({type(error).__name__}). Check the name, or give the file's path."
        ) from error
