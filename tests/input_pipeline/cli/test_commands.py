"""python -m input_pipeline"""

import shutil

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.__main__ import main
from input_pipeline.cli import bench, show
from tests.helpers import python, write_files, write_idx
from tests.photos import encoded, scene, write_masks, write_photos


@pytest.fixture(autouse=True)
def data(isolated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / "default")
    write_photos(
        tmp_path / "photos",
        [f"{s}/{c}/{n}.jpg" for s in ("train", "val") for c in ("cat", "dog") for n in range(3)],
    )


@pytest.mark.slow
def test_help_has_examples():
    result = python("-m", "input_pipeline", "--help")
    assert result.returncode == 0 and "examples:\n  python -m input_pipeline" in result.stdout


@pytest.mark.parametrize("command", ["prepare", "info", "show", "check", "bench", "cache"])
def test_each_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: python -m input_pipeline {command}" in capsys.readouterr().out


def test_prepare_info_and_the_cache(capsys, tmp_path):
    main(["prepare", "mnist"])
    main(["info", "photos"])
    main(["cache"])
    printed = capsys.readouterr().out
    for part in (
        "mnist test: 21 examples",
        "image uint8 (any, any, 3)",
        "cat: 3, dog: 3",
        "kB on disk",
        "stores/mnist/",
    ):
        assert part in printed
    (tmp_path / "cache/mine.txt").touch()
    main(["cache", "clear", "mnist"])
    assert {file.parents[1].name for file in tmp_path.rglob("manifest.json")} == {"photos"}
    main(["cache", "clear", "--all"])
    assert not list(tmp_path.rglob("*.bin")) and (tmp_path / "cache/mine.txt").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "mnist --step 2",
        "photos --split val",
        "mnist --recipe lra --step 9",
        "photos --recipe classification",
        "mnist --recipe denoising",
    ],
)
def test_show_draws_a_sheet(arguments):
    main(["show", *arguments.split(), "--batch-size", "8", "--out", "sheet.png"])
    sheet = Image.open("sheet.png")
    assert sheet.width > 500 and len(sheet.getcolors(1 << 20)) > 100


def test_check_lists_every_fault(capsys, tmp_path):
    main(["check", "photos"])
    assert "No faults in train (6), validation (6)" in capsys.readouterr().out
    shutil.rmtree("photos/val/dog")
    twins = {"train/cat/a.png": encoded(scene(), "PNG"), "val/cat/b.bmp": encoded(scene(), "BMP")}
    write_files(tmp_path / "photos", {**twins, "train/dog/bad.jpg": b"no"})
    with pytest.raises(SystemExit, match="3 fault"):
        main(["check", "photos"])
    printed = capsys.readouterr().out
    assert "bad.jpg: it is not an image" in printed and "another split has: dog" in printed
    assert f"a.png = {tmp_path}/photos/val/cat/b.bmp" in printed


def with_boxes(boxes, keypoints):
    fields = {"boxes": [boxes], "box_labels": [[1] * len(boxes)], "keypoints": [keypoints]}
    return ip.from_arrays({"image": np.zeros((1, 96, 96, 3), np.uint8), **fields})


def test_check_lists_odd_boxes_and_keypoints(capsys):
    boxes = [[1, 1, 9, 9], [1, 1, 9, 9], [5, 5, 5, 9], [90, 90, 99, 95]]
    with_boxes(boxes, [[[2, 2, 2]]] * 3 + [[[97, 92, 2]]]).save("odd")
    with pytest.raises(SystemExit, match="4 fault"):
        main(["check", "odd"])
    printed = capsys.readouterr().out
    for finding, box in {
        "no area": 2,
        "pixel outside their image": 3,
        "class": 1,
        "keypoint outside their image": 3,
    }.items():
        assert f"{finding}:\n  example[0]: {list(map(float, boxes[box]))}" in printed


def test_show_outlines_boxes_and_marks_keypoints():
    with_boxes([[10, 20, 80, 90]], [[[50, 60, 2], [0, 0, 0]]]).save("one")
    main(["show", "one", "--out", "sheet.png"])
    tile, colour = np.asarray(Image.open("sheet.png"))[4:100, 4:100], ip.support.class_colours()[1]
    assert (tile[[20, 89, 50, 50, 60], [70, 70, 10, 79, 50]] == colour).all()
    assert not tile[:20].any() and not tile[40:55, 11:79].any()


def test_check_finds_one_changed_byte_in_a_store(capsys):
    file = min(ip.load("mnist").info.store.glob("*.bin"))
    file.write_bytes(b"\x07" + file.read_bytes()[1:])
    with pytest.raises(SystemExit, match="1 fault"):
        main(["check", "mnist", "--split", "train"])
    assert f"damaged: {file.name}" in capsys.readouterr().out


@pytest.mark.parametrize(("target", "decodes"), [("photos", True), ("mine.py:make", False)])
def test_bench_names_the_slowest_stage(capsys, monkeypatch, tmp_path, target, decodes):
    monkeypatch.setattr(bench, "_SECONDS", 0.05)
    (tmp_path / "mine.py").write_text("import input_pipeline as ip\nmake = lambda: ip.recipes.color_mnist()")
    main(["bench", target, "--batch-size", "8"])
    _, table, (slowest, *remarks) = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    times = {line[:28].strip(): float(line[28:40]) for line in table[1:-1]}
    assert ("decode and crop" in times) is decodes and repr(max(times, key=times.get)) in slowest
    assert remarks == ["Images are decoded without the GIL."] * decodes


def test_bench_times_a_loader_with_its_own_sharding(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(bench, "_SECONDS", 0.05)
    (tmp_path / "mine.py").write_text(
        "import input_pipeline as ip\nfrom tests.helpers import ONE_DEVICE\n"
        "loader = ip.Loader(ip.load('photos'), 3, transform=ip.resize(8), sharding=ONE_DEVICE)"
    )
    main(["bench", "mine.py:loader"])
    assert "decode and crop" in capsys.readouterr().out


def test_bench_says_when_photos_go_through_python(capsys, monkeypatch, without_our_decoder):
    monkeypatch.setattr(bench, "_SECONDS", 0.05)
    main(["bench", "photos", "--batch-size", "8"])
    assert "images were decoded whole by a library" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info mnist --split trian", "Did you mean 'train'"),
        ("info mnist --split train[5:5]", "is empty"),
        ("prepare cifar10", "cifar-10-binary.tar.gz"),
        ("prepare pathfinder32", "generate"),
        ("show ./nowhere", "is not a folder"),
        ("show mnist --step 99", "--step must be"),
        ("show mnist --out no/sheet.png", "No such file"),
        ("bench none.py:loader", "No such file"),
        ("cache clear", "--all"),
    ],
)
def test_a_mistake_gets_a_message_and_a_failing_exit(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())


@pytest.mark.parametrize(
    ("flags", "tile"), [([], 160), (["--recipe", "segmentation"], 84), (["--recipe", "contrastive"], 224)]
)
def test_show_puts_masks_and_views_beside_their_images(tmp_path, flags, tile):
    folder = "photos" if "contrastive" in flags else str(write_masks(tmp_path / "streets", 8))
    main(["show", folder, "--batch-size", "8", "--out", "sheet.png", *flags])
    sheet = Image.open("sheet.png")
    first, second = (sheet.crop((x, 4, x + tile, 4 + tile)) for x in (4, 8 + tile))
    assert sheet.width == 8 * (tile + 4) + 4 and sheet.height > 2 * tile and first != second


def larger_pairs(sides):
    """Returns black images, each with a white target of twice its size and a label map of three times."""
    examples = [
        {
            "image": np.zeros((side, side, 3), np.uint8),
            "target": np.full((2 * side, 2 * side, 3), 255, np.uint8),
            "map": np.ones((3 * side, 3 * side), np.uint8),
            "box": np.zeros(4, np.float32),
            "label": number - 1,
        }
        for number, side in enumerate(sides)
    ]
    return ip.as_source(examples, roles={"target": "image", "map": "label_map", "box": "tensor"})


@pytest.mark.parametrize(("sides", "tile"), [((32, 32), 96), ((32, 40), 160)])
def test_show_and_check_take_larger_paired_fields_and_tensors(sides, tile, capsys):
    larger_pairs(sides).save("pairs")
    main(["check", "pairs"])
    assert "No faults" in capsys.readouterr().out
    main(["show", "pairs", "--out", "sheet.png"])
    sheet = Image.open("sheet.png")
    assert sheet.width == 6 * (tile + 4) + 4
    image, target, painted = (sheet.getpixel(((n + 1) * (tile + 4) - 1, tile + 3)) for n in range(3))
    assert image == (0, 0, 0) and target == (255, 255, 255) and len({*painted}) > 1


def test_show_draws_a_batch_by_kind_and_gives_minus_one_no_class_name(monkeypatch):
    captions, blank = [], Image.new("L", (1, 1))
    monkeypatch.setattr(show, "contact_sheet", lambda _, titles, columns: captions.extend(titles) or blank)
    fields = {"image": np.zeros((8, 8, 8, 3), np.uint8), "label": np.arange(8) - 1, "box": np.zeros((8, 4))}
    source = ip.from_arrays(fields | {"target": fields["image"]}, roles={"target": "image", "box": "tensor"})
    loader = ip.Loader(source, 8, transform=ip.normalize(), shuffle=False)
    monkeypatch.setattr(show, "loader_of", lambda _: loader)
    main(["show", "mine.py:loader"])
    assert captions[:4] == ["-1\nid 0", "target", "0\nid 1", "target"]
