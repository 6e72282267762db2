"""An order that keeps neighbours together, so that a bucket or a slow disk is read in long runs."""

import numpy as np

from input_pipeline import hashing
from input_pipeline.orders.order import Drawn, Order, Stream, permute
from input_pipeline.schema import Info, whole_number

# Changing any of these changes what every seed means.
_BLOCK_BYTES, _PHOTO_BYTES = 4 << 20, 128 << 10
_FEWEST_ROWS, _MOST_ROWS, _BLOCKS_WANTED = 16, 1024, 2048
_FEWEST_LANES, _USUAL_LANES, _BLOCKS_PER_LANE, _ROWS_PER_LANE = 32, 256, 8, 4


class blocks(Order):
    """Each epoch deals shuffled blocks of `rows` neighbours to lanes, and a batch takes from every lane.

    Each example still comes once an epoch. The order depends on the batch size, but not on the topology.
    By default a block is about 4 MB, or less in a small source.
    """

    rows: int | None = None

    depends_on_batch_size = True

    def check(self) -> None:
        if self.rows is not None:
            whole_number("rows", self.rows, least=1, below=2**31)

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        size, batch = len(stream.source), stream.batch_size
        rows = self.rows or _rows_in_block(size, stream.source.info)
        lanes = min(size // (rows * _BLOCKS_PER_LANE), max(_USUAL_LANES, batch // _ROWS_PER_LANE))
        lanes = 1 << max(lanes, _FEWEST_LANES).bit_length() - 1  # so that hosts share none
        epochs, places = positions // size, _places(positions, size, batch, lanes)
        key = hashing.fold_wide(hashing.named_key(f"order/blocks/{stream.seed}"), epochs)
        block, row = np.divmod(places, rows)
        whole = block < size // rows  # a last, short block stays last
        block[whole] = permute(block[whole], max(size // rows, 1), (key[0][whole], key[1][whole]))
        shift = hashing.fold(key, np.uint32(0))[0]  # it moves the cuts, and so which rows come last
        return (block * rows + row + shift) % size, epochs


def _rows_in_block(size: int, info: Info) -> int:
    """It goes by what is the same wherever the source lies, so not by the bytes that are stored."""
    fields = [info.fields["image"]] if "image" in info.fields else info.fields.values()
    row_bytes = _PHOTO_BYTES if info.encoded else sum(field.nbytes for field in fields)
    return max(min(size // _BLOCKS_WANTED, _BLOCK_BYTES // max(row_bytes, 1), _MOST_ROWS), _FEWEST_ROWS)


def _places(positions: np.ndarray, size: int, batch: int, lanes: int) -> np.ndarray:
    """Each position's place in its epoch, if the lanes' positions are laid end to end.

    A lane has some neighbouring rows of every batch. In a small batch, several lanes take turns at one row.
    """
    groups, turns = min(lanes, batch), -(-lanes // batch)
    group, start = positions % batch * groups // batch, positions - positions % size
    low, high = -(-group * batch // groups), -(-(group + 1) * batch // groups)

    def count(stop: np.ndarray, low: np.ndarray | int, high: np.ndarray) -> np.ndarray:
        """The epoch's positions before `stop` that are in the batch's rows from `low` to `high`."""
        stops, starts = (x // batch * (high - low) + np.clip(x % batch, low, high) for x in (stop, start))
        return stops - starts

    index, lane = np.divmod(count(positions, low, high), turns)
    length, longer = np.divmod(count(start + size, low, high), turns)
    return count(start + size, 0, low) + lane * length + np.minimum(lane, longer) + index
