import numpy as np
import pytest
import torch

from obo_lab import data
from obo_lab.errors import DataError

X, Y = np.arange(8.0).reshape(4, 2), np.array([1, 0, 2, 1])


def load(tmp_path, **arrays):
    np.savez_compressed(tmp_path / "own.npz", **arrays)
    return data.load(tmp_path / "own.npz")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": X, "y_train": Y},
        {"X": X.astype(int), "y": Y.astype(float), "notes": np.array([{}])},
        {"train_images": np.asfortranarray(X).astype(">f4"), "train_labels": Y[:, None]},
        {"data": X, "target": np.eye(3)[Y]},
        {"features": X, "labels": np.array(["b", "a", "c", "b"])},
        {"inputs": X, "labels": np.array([b"b", b"a", b"c", b"b"])},
        {"x": X, "y": Y * 1000 - 1},
    ],
)
def test_files_as_people_save_them(tmp_path, arrays):
    loaded = load(tmp_path, **arrays)
    assert loaded.train.inputs.equal(torch.tensor(X).float())
    assert loaded.train.labels.tolist() == Y.tolist()
    assert (loaded.validation, loaded.test, loaded.clean) == (None, None, False)


def test_parts_share_their_classes(tmp_path):
    loaded = load(tmp_path, x=X[:2], y=[5, 9], x_val=X[:1], y_val=[9], x_test=X[:1], y_test=[7])
    assert [part.labels.tolist() for part in loaded.parts.values()] == [[0, 2], [2], [1]]
    assert loaded.class_names == ["5", "7", "9"]


def test_images_get_channels_first_and_values_up_to_one(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)
    expected = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    assert load(tmp_path, x=pixels, y=Y).train.inputs.equal(expected)
    assert load(tmp_path, x=pixels[..., 0], y=Y).train.inputs.equal(expected[:, :1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, r"no train inputs. Expected x_train .* found \['arr_0'"),
        ({"x": X, "y": Y, "x_test": X}, "no test labels"),
        ({"x": X, "y": Y, "labels": Y}, "'y' and 'labels' are both train labels"),
        ({"x": X, "y": Y[:3]}, "one label for each"),
        ({"x": X, "y": Y + 0.5}, "whole numbers, strings or one-hot"),
        ({"x": X, "y": Y * 0}, "at least two classes"),
        ({"x": X, "y": Y.astype(object)}, "never unpickled"),
        ({"x": X.astype(str), "y": Y}, "must be numbers"),
        ({"x": np.where(X == 5, np.nan, X), "y": Y}, "first being row 2"),
        ({"x": X, "y": Y, "x_val": X[:, :1], "y_val": Y}, "one shape"),
        ({"x": X, "y": Y, "x_val": X, "y_val": ["a"] * 4}, "numbers in one part and strings in"),
    ],
)
def test_an_unfit_file_is_explained(tmp_path, arrays, message):
    with pytest.raises(DataError, match=rf"own\.npz: .*{message}"):
        load(tmp_path, **arrays)


def test_a_truncated_file_is_named(tmp_path):
    load(tmp_path, x=X, y=Y)
    (path := tmp_path / "own.npz").write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataError, match=r"own\.npz: It is truncated"):
        data.load(path)


def test_labels_that_differ_only_in_case_or_spaces_take_the_training_part_s_spelling(tmp_path):
    loaded = load(tmp_path, x=X[:2], y=["cat", "Dog"], x_val=X[:2], y_val=["dog ", "CAT"])
    assert loaded.class_names == ["Dog", "cat"]
    assert loaded.validation.labels.tolist() == [0, 1]


@pytest.mark.parametrize("other", [lambda p: p.astype("float32"), lambda p: p / 255, np.int64])
def test_pixels_in_two_dtypes_get_one_scale(tmp_path, other):
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 5), dtype=np.uint8)
    loaded = load(tmp_path, x=other(pixels), y=Y, x_val=pixels, y_val=Y)
    torch.testing.assert_close(loaded.train.inputs, loaded.validation.inputs)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_large_offset_costs_no_precision(tmp_path, dtype):
    stamps = (X + np.array([1.7e12, 0])).astype(dtype)
    loaded = load(tmp_path, x=stamps, y=Y, x_val=stamps + 1, y_val=Y)
    assert loaded.train.inputs[:, 1].tolist() == X[:, 1].tolist()
    assert loaded.validation.inputs[:, 0].tolist() == [-2, 0, 2, 4]


MANY, THEIRS = np.tile(X, (6, 1)), np.tile(Y, 6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y_val": THEIRS + 1}, r"y_val has the classes \[1, 2, 3\]"),
        ({"y": np.eye(3)[THEIRS], "y_val": THEIRS * 2}, "y_val has the classes"),
        ({"y": THEIRS.astype(str), "y_val": np.array(list("abc"))[THEIRS]}, "y_val has the"),
        ({"x_val": MANY * 255}, "x_val is on another scale"),
        ({"x": MANY.astype("uint8"), "x_val": MANY - 3}, "uint8"),
    ],
)
def test_parts_whose_meaning_is_in_doubt_are_refused(tmp_path, arrays, message):
    with pytest.raises(DataError, match=message):
        load(tmp_path, **{"x": MANY, "y": THEIRS, "x_val": MANY, "y_val": THEIRS} | arrays)


@pytest.mark.parametrize("changed", [{"x": X - np.eye(4, 2) * [1, 0]}, {"y": Y + 5}])
def test_any_change_gives_another_fingerprint(tmp_path, changed):
    first = load(tmp_path, x=X, y=Y).fingerprint
    assert load(tmp_path, x=X, y=Y).fingerprint == first
    assert load(tmp_path, **{"x": X, "y": Y} | changed).fingerprint != first
