"""Reads a config's group `text`, for the tasks that take captions."""

from pathlib import Path
from typing import Any

from flax import nnx

import input_pipeline as ip
from input_pipeline.support import captions_in, columns_digest
from train import models
from train.config_fields import is_import_path
from train.tasks.base import Task

_WORDS = "words"
_ENCODER_SIZES = ("width", "depth", "heads")


def tokenizer_of(task: Task) -> Any:
    """Returns the function that `config.text.tokenizer` names."""
    text = task.config.text
    if text.tokenizer == _WORDS:
        return ip.recipes.word_tokenizer(text.vocabulary_size)
    if is_import_path(text.tokenizer):
        return task.run_context.code.resolve("text.tokenizer", text.tokenizer)
    if Path(text.tokenizer).expanduser().exists():  # The run can then be loaded from any folder.
        text.tokenizer = str(Path(text.tokenizer).expanduser().resolve())
    tokenizer = ip.recipes.siglip_tokenizer(text.tokenizer)
    if tokenizer.vocabulary_size > text.vocabulary_size:
        size = tokenizer.vocabulary_size
        raise ValueError(f"{text.tokenizer} has {size} tokens. Set config.text.vocabulary_size to {size}.")
    return tokenizer


def tokenize_step(task: Task, *, drop: float = 0.0) -> ip.tokenize:
    """Returns the step that gives the task its tokens. The model never reads the padding."""
    text = task.config.text
    return ip.tokenize(
        tokenizer_of(task),
        text.length,
        field=text.field,
        end="none" if text.end_token is None else "sticky",
        end_token=text.end_token,
        drop=drop,
        vocabulary_size=text.vocabulary_size,
    )


def require_captions(task: Task, info: ip.Info) -> None:
    """Raises a ValueError unless the data has the text field that the config names."""
    name = task.config.text.field
    if name not in text_fields(info):
        others = ", ".join(text_fields(info))
        fix = f"Set config.text.field to one of {others}." if others else "See docs/guides/captions.md."
        raise ValueError(f"This run needs captions, but {info.name} has no text field {name!r}. {fix}")


def text_fields(info: ip.Info) -> list[str]:
    """Returns the names of the fields that hold text."""
    return [name for name, field in info.fields.items() if field.dtype.kind in "USTO" and name != "label"]


def first_captions(task: Task, source: ip.Source, ids: Any) -> list[str]:
    """Returns the first caption of each of these examples, or "" for one that has none."""
    values = source.column(task.config.text.field, ids).tolist()
    return [next(iter(captions_in(value)), "") for value in values]


def text_digests(task: Task) -> dict[str, str]:
    """Returns a hash of each split's captions, and of a vocabulary that is read from a file.

    A split that is streamed, or read from a user's object, is left out, as it would have to be read whole.
    """
    digests = {}
    for split in ("train", *task.data.eval_splits):
        source = task.data.eval(split).source
        if not (source.remotes or source.info.is_user_object):
            digest = columns_digest(source, [task.config.text.field])
            digests[f"the hash of the {split} captions"] = digest[:16]
    tokenizer = tokenizer_of(task)
    has_vocabulary = isinstance(tokenizer, ip.recipes.siglip_tokenizer)
    # A vocabulary's folder may change on resuming, so a run that has none must say so.
    digests["the hash of the vocabulary"] = tokenizer.digest[:16] if has_vocabulary else "none"
    return digests


def create_text_encoder(task: Task, outputs: int, rngs: nnx.Rngs) -> models.TextEncoder:
    """Returns a new encoder of the config's size, which gives `outputs` numbers for each text."""
    sizes = {name: task.config.text[name] for name in ("vocabulary_size", "length", *_ENCODER_SIZES)}
    return models.TextEncoder(outputs, **sizes, rngs=rngs)


def unused_text_fields(task: Task, *, has_encoder: bool = True) -> dict[str, str]:
    """Returns the sizes in the group `text` that have no effect, each with the reason."""
    if not has_encoder:
        return {f"text.{name}": "your own model encodes the tokens" for name in _ENCODER_SIZES}
    return {} if task.config.text.depth else {"text.heads": "text.depth is 0, so there is no attention"}
