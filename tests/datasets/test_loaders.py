"""CIFAR-10's files, folders of pictures, and text."""

import os
import pickle
import tarfile

import numpy as np
import pytest
from PIL import Image

import nbflow as nf
from nbflow.datasets import cifar

PIXELS = np.random.default_rng(0).integers(256, size=(6, 2, 3072), dtype="uint8")


def write_cifar(folder, binary):
    inner = folder / f"cifar-10-batches-{'bin' if binary else 'py'}"
    inner.mkdir()
    for n, (name, pixels) in enumerate(zip(cifar._BATCHES, PIXELS, strict=True)):
        if binary:
            (inner / f"{name}.bin").write_bytes(np.c_[np.uint8([n, 9]), pixels].tobytes())
        else:
            content = pickle.dumps({b"data": pixels, b"labels": [n, 9]}, 2)
            (inner / name).write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    return inner


@pytest.mark.parametrize("binary", [True, False])
def test_cifar_in_each_form(tmp_path, binary):
    inner, archive = write_cifar(tmp_path, binary), tmp_path / "packed" / "cifar-10-x.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(inner, inner.name)
    for place in (tmp_path, inner, archive, archive.parent):
        data = nf.datasets.cifar10(place)
        assert (data.train_x.shape, data.train_x.dtype) == ((10, 3, 32, 32), "float32")
        assert data.test_x[1, 2, 0, 3] == np.float32(PIXELS[5, 1, 2048 + 3]) / 255
        assert (data.train_y[:4].tolist(), data.classes[data.test_y[1]]) == ([0, 9, 1, 9], "truck")
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(nf.FormatError, match="cannot be unpacked"):
        nf.datasets.cifar10(archive)


def test_cifar_that_is_missing_damaged_or_more_than_data(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no data_batch_1"):
        nf.datasets.cifar10(tmp_path)
    batch = write_cifar(tmp_path, binary=False) / "test_batch"
    for content, words in [
        (batch.read_bytes()[:99], "test_batch"),
        (pickle.dumps(os.getcwd), "getc"),
    ]:
        batch.write_bytes(content)
        with pytest.raises(nf.FormatError, match=words):
            nf.datasets.cifar10(tmp_path)


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def test_every_way_to_store_a_picture_gives_the_same_numbers(tmp_path):
    grey = np.uint8([[0, 51, 255], [255, 102, 204]])
    picture, turned, folder = Image.fromarray(grey), Image.Exif(), tmp_path / "train" / "grå"
    turned[0x0112] = 6
    save(picture, tmp_path / "val" / "grå" / "grey.png")
    save(picture.convert("RGB"), folder / "deeper" / "colour.BMP")
    save(picture.convert("P"), folder / "palette.gif")
    save(picture.convert("CMYK"), folder / "print.tiff")
    save(Image.fromarray(grey.astype("uint16") * 257), folder / "deep.png")
    save(picture.rotate(90, expand=True), folder / "phone.png", exif=turned)
    clear = np.stack([grey * (grey < 255), np.uint8(255) * (grey < 255)], -1)
    save(Image.fromarray(clear), folder / "clear.png")
    save(picture, tmp_path / "train" / ".ipynb_checkpoints" / "copy.png")
    for clutter in ("._phone.png", "Thumbs.db", "notes.txt"):
        (folder / clutter).write_text("no picture")
    data = nf.datasets.image_folder(tmp_path, (2, 3))
    assert (data.classes, data.train_x.shape, len(data.test_x)) == (["grå"], (6, 3, 2, 3), 1)
    np.testing.assert_allclose(data.train_x, np.broadcast_to(grey / 255, (6, 3, 2, 3)), rtol=1e-6)


def test_a_folder_of_classes_is_labelled_scaled_and_split(tmp_path):
    with pytest.raises(FileNotFoundError, match="a folder of its own"):
        nf.datasets.image_folder(tmp_path, 4)
    for n in range(10):
        colour = ["red", "blue"][n % 2]
        save(Image.new("RGB", (5 + n, 9), colour), tmp_path / colour / f"{n}.png")
    data = nf.datasets.image_folder(tmp_path, 4)
    assert (data.classes, data.test_x.shape) == (["blue", "red"], (2, 3, 4, 4))
    assert np.array_equal(data.train_x[:, 0].mean((1, 2)), data.train_y)
    assert pickle.loads(pickle.dumps(data)).classes == data.classes
    (tmp_path / "red" / "phone.HEIC").touch()
    (tmp_path / "red" / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.warns(UserWarning, match="HEIC"), pytest.raises(nf.FormatError, match=r"cut\.jpg"):
        nf.datasets.image_folder(tmp_path, 4)


def test_characters():
    text = "Köln\n\N{ROCKET} abcdefghijklmnopqrstuvw"
    data = nf.datasets.characters("\N{BYTE ORDER MARK}" + text, 4)
    assert data.decode(data.train_x[:2]) == ["Köln", "\n\N{ROCKET} a"]
    assert data.decode(data.train_y[:2]) == ["öln\n", "\N{ROCKET} ab"]
    assert data.decode(data.test_y) == ["tuvw"]
    assert (data.decode(data.encode(text)), data.train_x.dtype) == (text, "int64")
    assert len(nf.datasets.characters(text, 4, stride=1).train_x) == len(text) - 5 - 4
    for mistake, words in [
        (lambda: data.encode("z"), "'z' is not in"),
        (lambda: data.decode([-1]), "-1 is not an id"),
        (lambda: nf.datasets.characters("book.txt", 8), "not a file's name"),
        (lambda: nf.datasets.characters(text.encode(), 4), "read_text"),
    ]:
        with pytest.raises(nf.NbflowError, match=words):
            mistake()
