import hashlib
import io

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests.helpers import write_files, write_tar

LEVEL = "lra_release/lra_release/pathfinder32/curv_contour_length_14/"


def png(value, side=32):
    file = io.BytesIO()
    Image.new("L", (side, side), value).save(file, "PNG")
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def release(encode=lambda lines: "".join(f"{line}\n" for line in lines).encode()):
    """Two folders of ten images. Image k of folder n is filled with 10 n + k + 1."""
    files = {}
    for n in range(2):
        files[f"metadata/{n}.npy"] = encode(
            [f"imgs/{n} sample_{k}.png {k} {k % 2} 1.0 14 4" for k in range(10)]
        )
        files |= {f"imgs/{n}/sample_{k}.png": png(10 * n + k + 1) for k in range(10)}
    return files


def key_digest(value):
    n, k = divmod(value - 1, 10)
    return hashlib.md5(f"hardimgs/{n}_sample_{k}.png_{k + 1}".encode()).hexdigest()


ORDER = sorted(range(1, 21), key=key_digest)


def values(source):
    return source.column("image")[:, 0, 0, 0].tolist()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "encode",
    [
        lambda lines: "\n".join(lines).encode() + b"\n\n",
        lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
        lambda lines: npy(np.array([line.split() for line in lines])),
        lambda lines: npy(np.array([line.split() for line in lines], "S")),
    ],
)
def test_every_form_loads_in_the_benchmarks_order(tmp_path, encode, packed):
    if packed:
        write_tar(tmp_path / "lra_release.gz", release(encode), prefix=LEVEL)
    else:
        write_files(tmp_path / LEVEL, release(encode))
    source = ip.load("pathfinder32", "hard", data_dir=tmp_path)
    assert values(source) == ORDER and source.column("label").tolist() == [(v - 1) % 2 for v in ORDER]
    assert not source.info.generated


def test_an_empty_image_is_left_out_after_slicing_and_counted(tmp_path, caplog):
    empty = "imgs/{}/sample_{}.png".format(*divmod(ORDER[3] - 1, 10))
    write_files(tmp_path / LEVEL, release() | {empty: b""})
    data = ip.recipes.lra("pathfinder32", batch_size=8, data_dir=tmp_path)
    assert values(data.train.source) == ORDER[:3] + ORDER[4:16]
    assert [values(data.eval(split).source) for split in ("validation", "test")] == [ORDER[16:18], ORDER[18:]]
    assert data.info.skipped == {3: f"{empty}: the file is empty"} and "left out 1 file" in caplog.text


def test_a_changed_image_rebuilds_the_store(tmp_path):
    write_files(tmp_path / LEVEL, release())
    ip.load("pathfinder32", "hard", data_dir=tmp_path)
    write_files(tmp_path / LEVEL, {"imgs/1/sample_0.png": png(200)})
    assert 200 in values(ip.load("pathfinder32", "hard", data_dir=tmp_path))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("metadata/1.npy", b"imgs/1 sample_0.png 0 1\nimgs/1 sample_1.png\n", r"1\.npy, line 2: expected"),
        ("metadata/1.npy", b"imgs/1 sample_0.png 0 7", r"1\.npy, line 1: expected"),
        ("metadata/1.npy", b"../.. sample_0.png 0 1", r"1\.npy, line 1: expected"),
        ("metadata/1.npy", b"\nimgs/1 gone.png 0 1", r"1\.npy, line 2: imgs/1/gone\.png"),
        ("metadata/1.npy", b"", r"1\.npy is empty.*Restore it, or delete it"),
        ("metadata/1.npy", npy(np.array([[object()]])), r"1\.npy is not a whole table"),
        ("metadata/1.npy", npy(np.full((9, 4), "x"))[:-9], r"1\.npy is not a whole table"),
        ("imgs/0/sample_4.png", b"junk", r"0\.npy, line 5: imgs/0/sample_4\.png: not an image"),
        ("imgs/0/sample_4.png", png(1, side=64), "64 x 64, not 32 x 32"),
    ],
)
def test_a_fault_is_reported_with_its_file_and_line(tmp_path, name, data, message):
    write_files(tmp_path / LEVEL, release() | {name: data})
    with pytest.raises(ip.DataError, match=message):
        ip.load("pathfinder32", "hard", data_dir=tmp_path)


def test_a_missing_release_says_how_to_get_or_generate_it():
    with pytest.raises(ip.DataError, match=r"lra_release\.gz.*ip\.pathfinder\(128, level='hard'\)"):
        ip.recipes.lra("pathfinder128")


def test_the_published_generators_images_load(real_data):
    source = ip.load("pathfinder32", "hard[:80%]", data_dir=real_data)
    assert len(source) == 800 and source.column("label").mean() == pytest.approx(0.5, abs=0.06)


def test_s5s_splits_are_torchs_permutation_of_the_lines_as_numbered(tmp_path):
    files = release()
    files["metadata/10.npy"], files["metadata/2.npy"] = (
        files.pop("metadata/1.npy"),
        files.pop("metadata/0.npy"),
    )
    write_files(tmp_path / LEVEL, files)
    data = ip.recipes.lra("pathfinder32_s5", data_dir=tmp_path, batch_size=8)
    found = [[value - 1 for value in values(data.eval(x).source)] for x in ("train", "validation", "test")]
    # What torch.randperm(20) gives with the seed 42.
    permutation = [2, 14, 18, 15, 1, 10, 0, 4, 6, 11, 8, 3, 7, 17, 13, 12, 19, 5, 16, 9]
    assert found == [permutation[:16], permutation[16:18], permutation[18:]]
    with pytest.raises(ValueError, match="hard level alone"):
        ip.recipes.lra("pathfinder32_s5", level="easy", data_dir=tmp_path)
