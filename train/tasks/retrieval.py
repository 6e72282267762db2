"""Measures how well captions find their images, and images their captions."""

from typing import NamedTuple

import numpy as np

_RANKS = (1, 5, 10)
_SCORES_AT_ONCE = 1 << 22


class Embeddings(NamedTuple):
    """The unit vectors of a split's distinct images, and of all their captions.

    Attributes:
        images: A row for each image.
        texts: A row for each caption.
        owners: The row in `images` of each caption's image.
    """

    images: np.ndarray
    texts: np.ndarray
    owners: np.ndarray


def merge_repeats(
    images: np.ndarray, image_hashes: np.ndarray, texts: np.ndarray, caption_mask: np.ndarray
) -> Embeddings:
    """Makes one image of the examples that have equal hashes, and gives it all of their captions.

    Args:
        images: The examples' vectors, of shape (N, size).
        image_hashes: Their hashes, of shape (N, 2).
        texts: Their captions' vectors, of shape (N, K, size).
        caption_mask: Which of those captions exist, of shape (N, K).
    """
    _, firsts, owners = np.unique(image_hashes, axis=0, return_index=True, return_inverse=True)
    return Embeddings(images[firsts], texts[caption_mask], owners.ravel()[np.nonzero(caption_mask)[0]])


def recalls(embeddings: Embeddings) -> dict[str, float]:
    """Returns recall at 1, 5 and 10 in both directions. From an image, any of its captions is a hit.

    An image without captions can be found by mistake, but is never a query. With no captions, there are
    no recalls.
    """
    images, texts, owners = embeddings
    if not len(texts):
        return {}
    captioned = np.unique(owners)
    ranks = {
        "text_to_image": _ranks(texts, owners, images, np.arange(len(images))),
        "image_to_text": _ranks(images[captioned], captioned, texts, owners),
    }
    return {f"{way}_recall_at_{k}": float((each < k).mean()) for way, each in ranks.items() for k in _RANKS}


def _ranks(queries: np.ndarray, wanted: np.ndarray, candidates: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns, for each query, how many candidates rank above its best correct candidate.

    A candidate is correct if its entry in `owners` equals the query's entry in `wanted`. Equal scores keep
    the candidates' order, and NaN counts as the lowest. So a model that gives every pair the same score does
    no better than chance.
    """
    ranks = []
    step = max(1, _SCORES_AT_ONCE // len(candidates))
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        scores = np.nan_to_num(queries[rows] @ candidates.T, nan=-2)
        best = np.where(owners == wanted[rows, None], scores, -np.inf).argmax(axis=1)[:, None]
        best_scores = np.take_along_axis(scores, best, axis=1)
        is_earlier_tie = (scores == best_scores) & (np.arange(len(candidates)) < best)
        ranks.append(((scores > best_scores) | is_earlier_tie).sum(axis=1))
    return np.concatenate(ranks)
