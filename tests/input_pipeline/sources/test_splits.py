import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline.sources import source as splits


@given(st.integers(200, 10**9), st.integers(1, 99))
def test_percent_slices_are_disjoint_and_together_the_whole(size, percent):
    head, tail = splits.parse_slice(f"[:{percent}%]", size), splits.parse_slice(f"[{percent}%:]", size)
    assert (head.start, head.stop, tail.stop) == (0, tail.start, size)
    assert head.stop == round(percent * size / 100)


@given(st.integers(-50, 50), st.integers(-50, 50))
def test_counted_slices_are_pythons(start, stop):
    if expected := range(50)[start:stop]:
        assert splits.parse_slice(f"[{start}:{stop}]", 50) == expected
    else:
        with pytest.raises(ValueError, match="empty"):
            splits.parse_slice(f"[{start}:{stop}]", 50)


@given(st.text("trains[]:%+-.0159_ ", max_size=16))
def test_any_split_string_is_read_or_refused(text):
    try:
        parts = [splits.parse_slice(part, 1000) for _, part in splits.parse_split(f"train{text}", ["train"])]
    except ValueError as error:
        assert "split" in str(error) or "slice" in str(error)
    else:
        assert all(0 <= part.start < part.stop <= 1000 for part in parts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[-10%:]", range(180, 200)),
        ("[:12.5%]", range(25)),
        ("[ 1 : 3 ]", range(1, 3)),
        ("[0:50%]", range(100)),
    ],
)
def test_slices(text, expected):
    assert splits.parse_slice(text, 200) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[:101%]", "outside"),
        ("[:201]", "outside"),
        ("[5:50%]", "mixes"),
        ("[3]", "Write it"),
        ("[-0.1%:]", "empty"),
    ],
)
def test_bad_slices(text, message):
    with pytest.raises(ValueError, match=message):
        splits.parse_slice(text, 200)
