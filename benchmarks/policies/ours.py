"""What our policies draw, by name, and how near their pixels are to the definitions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import input_pipeline as ip
from benchmarks.policies.definitions import in_big_vision, in_pillow
from input_pipeline.native.binding import Edit
from input_pipeline.transforms.edits import MOVES, Row, apply_edits, blur_row
from input_pipeline.transforms.policies import MenuStep
from input_pipeline.transforms.rng import Rng

POLICIES: dict[str, Any] = {
    "timm": ip.rand_augment(),
    "torchvision": ip.rand_augment(space="torchvision"),
    "big_vision": ip.rand_augment(magnitude=10, space="big_vision"),
    "trivial_augment": ip.trivial_augment(),
}
LEVELS = 2


class Operation(NamedTuple):
    name: str
    amount: float = 0
    method: str = "NEAREST"
    fill: int = 0


def named(row: Sequence[float]) -> Operation:
    kind, (a, b, c, d, _, f, fill) = Edit(int(row[0])), map(float, row[1:])
    if kind in MOVES:
        amounts = {"Rotate": b and d and math.degrees(math.atan2(d, a)), "ShearX": b, "ShearY": d}
        amounts |= {"TranslateX": round(c, 2), "TranslateY": round(f, 2)}
        found = next((each for each in amounts.items() if each[1]), ("Identity", 0))
        return Operation(found[0], found[1], kind.name.removeprefix("MOVE_"), int(fill))
    special = {
        Edit.NOTHING: Operation("Identity"),
        Edit.POSTERIZE: Operation("Posterize", 9 - int(a).bit_length()),
        Edit.SOLARIZE: Operation("Solarize" if a else "Invert", a),
        Edit.SCALE_ABOUT: Operation("Contrast" if b else "Brightness", a),
        Edit.FILL: Operation("Cutout", c, fill=int(row[5])),
    }
    return special.get(kind) or Operation(kind.name.title().replace("_", ""), a)


def drawn(policy: Any, count: int, side: int) -> list[Operation]:
    """For that many examples of a real loader."""
    source = ip.from_arrays({"label": np.zeros(count, np.int32)})
    keys = np.asarray(ip.Loader(source, count).raw(0)[1].keys)
    table = policy.edits((count, side, side, 3), Rng(keys, f"{policy.kind}/0"))
    return list(map(named, table.reshape(-1, table.shape[-1]).tolist()))


class _Listed(MenuStep):
    """Gives each example of a batch its own row."""

    rows: tuple[Row, ...]

    def menu(self, height: int, width: int) -> list[Row]:
        return list(self.rows)

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return np.array(self.rows, np.float32)[:, None]


def cases(space: str, height: int, width: int, each: int) -> list[tuple[Row, Operation]]:
    """Up to `each` of every operation, from its least amount to its greatest."""
    if space == "others":
        pairs = [(row, named(row)) for row in ip.solarize().menu(height, width)]
        pairs += [(blur_row(x), Operation("Blur", x)) for x in (0.1, 0.5, 1, 1.5, 2, 3, 8)]
    else:
        rows = np.array(POLICIES[space].menu(height, width), np.float32)  # as they are drawn
        pairs = [(row, named(row)) for row in set(map(tuple, rows.tolist()))]
    groups: dict[tuple[str, str], list[tuple[Row, Operation]]] = {}
    for row, operation in sorted(pairs, key=lambda pair: pair[1]):
        groups.setdefault((operation.name, operation.method), []).append((row, operation))
    places = {
        key: np.unique(np.linspace(0, len(x) - 1, each).round().astype(int)) for key, x in groups.items()
    }
    return [group[n] for key, group in groups.items() for n in places[key]]


@functools.partial(jax.jit, static_argnames="kinds")
def _under_jit(images: jax.Array, table: jax.Array, kinds: frozenset[Edit]) -> jax.Array:
    return apply_edits(images, table, kinds)


def shares_near(space: str, photo: np.ndarray, each: int) -> dict[tuple[str, Operation], float]:
    """On the host and under `jit`: the share of pixels with no channel over LEVELS from the definition."""
    rows, operations = zip(*cases(space, photo.shape[0], photo.shape[1], each), strict=True)
    images, step = np.repeat(photo[None], len(rows), axis=0), _Listed(rows)
    one = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    loader = ip.Loader(ip.from_arrays({"image": images}), len(rows), transform=step, sharding=one)
    table, kinds = np.array(rows, np.float32)[:, None], frozenset(Edit(int(row[0])) for row in rows)
    found = {"host": np.asarray(loader[0]["image"]), "jit": np.asarray(_under_jit(images, table, kinds))}
    definition = in_big_vision if space == "big_vision" else in_pillow
    pixels = photo[..., 0] if photo.shape[2] == 1 else photo
    wanted = np.array([definition(pixels, *each) for each in operations], np.int16).reshape(images.shape)
    near = {
        place: (np.abs(x - wanted) <= LEVELS).all(axis=-1).mean(axis=(1, 2)) for place, x in found.items()
    }
    return {(place, x): share for place in near for x, share in zip(operations, near[place], strict=True)}
