"""An order that keeps neighbours together, so that a bucket or a slow disk is read in long runs."""

import numpy as np

from input_pipeline import hashing
from input_pipeline.orders.order import Drawn, Order, Stream, fold_wide, permute
from input_pipeline.schema import Info, whole_number

# Changing any of these changes what every seed means.
_BLOCK_BYTES, _PHOTO_BYTES = 4 << 20, 128 << 10
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS, _BLOCKS_WANTED = 16, 1024, 2048
_MIN_LANES, _USUAL_LANES, _BLOCKS_PER_LANE, _ROWS_PER_LANE = 32, 256, 8, 4


class blocks(Order):
    """Shuffles blocks of neighbouring examples, so that a bucket or a slow disk is read in long runs.

    Each example still appears once per epoch. Each epoch shuffles the blocks, lays them end to end, and cuts
    that sequence into lanes. A batch takes the next few examples from every lane. So a host fetches long
    runs, and fetches only its own rows. There are 256 lanes for most sources, and as few as 32 for small
    ones. A batch of more than 1,024 rows gets up to a quarter as many lanes as it has rows. The number is
    always a power of two.

    The order depends on the batch size. It does not depend on the number of hosts or devices, the cache, or
    where the data is stored. `Loader.on_device` does not accept it.

    Classes mix well even in a store that is sorted by class. But several consecutive steps draw from the same
    blocks, so shuffle near-duplicates, such as the frames of a video, before you save them.

    Reads are long only if neighbours in the source are also neighbours in the store. Slices, boolean masks
    and `concat` preserve that. `split` and `folds` shuffle their parts, so save those parts first.

    Args:
        rows: The number of examples in a block. By default a block holds about 4 MiB, where an encoded image
            counts as 128 KiB. It is smaller if the source would have fewer than 2,048 blocks, and always has
            from 16 to 1,024 examples.
    """

    rows: int | None = None

    depends_on_batch_size = True

    def check(self) -> None:
        if self.rows is not None:
            whole_number("rows", self.rows, least=1, below=2**31)

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        size, batch_size = len(stream.source), stream.batch_size
        rows = self.rows or _default_block_rows(size, stream.source.info)
        lanes = min(size // (rows * _BLOCKS_PER_LANE), max(_USUAL_LANES, batch_size // _ROWS_PER_LANE))
        lanes = 1 << (max(lanes, _MIN_LANES).bit_length() - 1)  # With a power of two, hosts share no lane.
        epochs = positions // size
        key = fold_wide(hashing.named_key(f"order/blocks/{stream.seed}"), epochs)
        block, row = np.divmod(_index_in_epoch(positions, size, batch_size, lanes), rows)
        is_full = block < size // rows  # A short block at the end stays there.
        block[is_full] = permute(block[is_full], max(size // rows, 1), (key[0][is_full], key[1][is_full]))
        shift = hashing.fold(key, np.uint32(0))[0]  # This moves the cuts, and so changes the last rows.
        return (block * rows + row + shift) % size, epochs


def _default_block_rows(size: int, info: Info) -> int:
    """Chooses the block size from the fields. The stored bytes would depend on where the source is kept."""
    fields = [info.fields["image"]] if "image" in info.fields else info.fields.values()
    row_bytes = _PHOTO_BYTES if info.encoded else sum(field.nbytes for field in fields)
    rows = min(size // _BLOCKS_WANTED, _BLOCK_BYTES // max(row_bytes, 1), _MAX_BLOCK_ROWS)
    return max(rows, _MIN_BLOCK_ROWS)


def _index_in_epoch(positions: np.ndarray, size: int, batch_size: int, lanes: int) -> np.ndarray:
    """Returns each position's index in its epoch, when the lanes' positions are laid end to end.

    A lane owns the same group of neighbouring rows in every batch. If a batch has fewer rows than there are
    lanes, several lanes take turns at one row. Each lane is exactly as long as the number of the epoch's
    positions that it owns, so no examples are left over.
    """
    groups = min(lanes, batch_size)
    lanes_per_group = -(-lanes // batch_size)
    group = positions % batch_size * groups // batch_size
    low, high = -(-group * batch_size // groups), -(-(group + 1) * batch_size // groups)
    start = positions - positions % size

    def count(stop: np.ndarray, low: np.ndarray | int, high: np.ndarray) -> np.ndarray:
        """Counts the epoch's positions before `stop` that fall in a batch's rows from `low` to `high`."""
        whole_batches = stop // batch_size - start // batch_size
        rest = np.clip(stop % batch_size, low, high) - np.clip(start % batch_size, low, high)
        return whole_batches * (high - low) + rest

    index, lane = np.divmod(count(positions, low, high), lanes_per_group)
    lane_length, longer_lanes = np.divmod(count(start + size, low, high), lanes_per_group)
    return count(start + size, 0, low) + lane * lane_length + np.minimum(lane, longer_lanes) + index
