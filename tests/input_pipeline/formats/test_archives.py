import io
import re
import shutil
import tarfile
import zipfile

import pytest

import input_pipeline as ip
from input_pipeline.__main__ import main
from input_pipeline.formats import archive as archive_module
from tests.helpers import write_files, write_tar
from tests.photos import encoded, scene, write_photos

FILES = {f"{name}/{n}.jpg": encoded(scene(seed=n)) for name in ("café", "dog") for n in range(3)}


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def written(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def tar_of(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, data in FILES.items():
            (member := tarfile.TarInfo(f"./{name}")).size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    return path


def test_each_kind_gives_the_folders_store_and_is_unpacked_once(tmp_path):
    wrapped = {f"pets\\{name}": data for name, data in FILES.items()} | {"__MACOSX/pets/dog/._0.jpg": b"x"}
    write_tar(tmp_path / "b.tgz", FILES)
    paths = [
        written(tmp_path / "only/a.zip", zipped(wrapped)),
        tmp_path / "b.tgz",
        tar_of(tmp_path / "c.tar"),
    ]
    sources = list(map(ip.load, [*paths, tmp_path / "only"]))
    assert len({x.digest for x in sources}) == 1 and sources[0].info.class_names == ["café", "dog"]
    manifest = sources[0].info.store / "manifest.json"
    assert manifest.stat().st_ino == (ip.load(paths[0]).info.store / manifest.name).stat().st_ino
    assert len(ip.load(written(paths[0], zipped(dict(list(FILES.items())[1:]))))) == 5
    main(["cache", "clear", "--all"])
    assert not list((tmp_path / "cache").rglob("*.jpg"))


def test_zips_within_a_zip(tmp_path):
    inner = {
        "train.zip": zipped({"train/1.jpg": FILES["dog/0.jpg"]}),
        "test.zip": zipped({"1.jpg": FILES["dog/1.jpg"]}),
    }
    file = written(tmp_path / "a.zip", zipped(inner | {"labels.csv": b"id,breed\n1,pug\n"}))
    assert ip.load(file).info.class_names == ["pug"] and ip.load(file).paths(0).endswith("/train/1.jpg")
    assert len(ip.load(file, "test")) == 1


@pytest.mark.parametrize("name", ["../out.jpg", "a/../../out.jpg", "..\\out.jpg", "ROOT/out.jpg"])
def test_a_member_that_leads_outside_is_refused(tmp_path, name):
    file = written(tmp_path / "a.zip", zipped(FILES | {name.replace("ROOT", str(tmp_path)): b"x"}))
    with pytest.raises(ip.DataError, match="would write outside"):
        ip.load(file, skip_bad_files=True)
    assert not list(tmp_path.rglob("*.jpg"))


def test_links_are_copied_from_inside_and_never_made(tmp_path):
    (tmp_path / "mine.jpg").write_bytes(FILES["dog/0.jpg"])
    inside = [
        ("dog/hard.jpg", tarfile.LNKTYPE, "dog/0.jpg"),
        ("dog/soft.jpg", tarfile.SYMTYPE, "../café/0.jpg"),
    ]
    outside = [
        ("dog/out.jpg", tarfile.SYMTYPE, str(tmp_path / "mine.jpg")),
        ("dog/pipe", tarfile.FIFOTYPE, ""),
    ]
    file = tar_of(tmp_path / "a.tar", *inside, *outside)
    with pytest.raises(ip.DataError, match=r"(?s)dog/out\.jpg: it is a link.*dog/pipe"):
        ip.load(file)
    assert len(ip.load(file, skip_bad_files=True)) == 8
    assert not [each for each in (tmp_path / "cache").rglob("*") if each.is_symlink()]


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive_that_grows_past_the_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archive_module, "_BYTES_ALWAYS_ALLOWED", 1000)
    files = {"zeros.jpg": bytes(5_000_000)}
    written(tmp_path / name, zipped(files)) if name == "a.zip" else write_tar(tmp_path / name, files)
    with pytest.raises(ip.DataError, match="more than the limit"):
        ip.load(tmp_path / name)
    assert not list((tmp_path / "cache").rglob("*.jpg"))


def test_damage_is_named_and_can_be_skipped(tmp_path):
    with pytest.raises(ip.DataError, match="not a whole zip"):
        ip.load(written(tmp_path / "a.zip", zipped(FILES)[:-30]))
    (data := bytearray(zipped(FILES)))[400] ^= 1
    with pytest.raises(ip.DataError, match=r"(?s)skip_bad_files=True.*café/0\.jpg"):
        ip.load(file := written(tmp_path / "b.zip", data))
    assert len(ip.load(file, skip_bad_files=True)) == 5
    write_tar(file := tmp_path / "c.tar.gz", FILES)
    with pytest.raises(ip.DataError, match="Not all of"):
        ip.load(written(file, file.read_bytes()[:-60]))


@pytest.mark.parametrize("beside", [None, "xml", "txt", "json"])
def test_a_tar_of_folders_is_no_shard_whatever_its_names(tmp_path, beside):
    stems = [f"{split}/{name}/{n}" for split in ("train", "val") for name in "ab" for n in range(2)]
    photos = [f"{stem}.jpg" if beside else f"{stem[:-1]}2021.05.{stem[-1]}.jpg" for stem in stems]
    write_photos(tmp_path / "set", photos)
    write_files(tmp_path / "set", {f"{stem}.{beside}": b"{}" for stem in stems if beside})
    archive = shutil.make_archive(str(tmp_path / "download"), "gztar", tmp_path / "set")
    ignore = [f"**/*.{beside}"]
    assert (
        ip.load(archive, "val", ignore=ignore).digest
        == ip.load(tmp_path / "set", "val", ignore=ignore).digest
    )


class UnmarkedName(zipfile.ZipInfo):
    """Windows writes names in its code page, and macOS writes UTF-8, both without saying so."""

    encoding = "utf-8"

    def _encodeFilenameFlags(self):
        return self.filename.encode(self.encoding), self.flag_bits


def test_names_that_are_not_utf_8_need_their_encoding(tmp_path, monkeypatch):
    files = {UnmarkedName(f"{name}/0.jpg"): FILES["dog/0.jpg"] for name in "猫狗"}
    assert {*ip.load(written(tmp_path / "a.zip", zipped(files))).info.class_names} == {*"猫狗"}
    monkeypatch.setattr(UnmarkedName, "encoding", "gbk")
    with pytest.raises(ip.DataError, match="encoding='gbk'"):
        ip.load(file := written(tmp_path / "b.zip", zipped(files)))
    assert {*ip.load(file, encoding="gbk").info.class_names} == {*"猫狗"}


def test_a_method_that_python_lacks_gets_advice_that_helps(tmp_path):
    data = re.sub(rb"(?s)(PK\x01\x02.{6})\x08", lambda found: found[1] + b"\x09", zipped(FILES))
    with pytest.raises(ip.DataError, match=r"Deflate64.*Unpack it yourself"):
        ip.load(written(tmp_path / "a.zip", data), skip_bad_files=True)


def test_an_archive_beside_its_own_files_is_no_problem_but_another_is(tmp_path):
    write_files(tmp_path / "set", FILES | {"download.zip": zipped(FILES)})
    assert len(ip.load(tmp_path / "set")) == 6
    write_files(tmp_path / "set", {"test.zip": zipped({"dog/new.jpg": FILES["dog/0.jpg"]})})
    with pytest.raises(ip.DataError, match=r"test\.zip"):
        ip.load(tmp_path / "set")
