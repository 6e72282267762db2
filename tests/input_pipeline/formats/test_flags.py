"""`load`'s arguments as command-line flags."""

from input_pipeline.support import as_flags


def test_several_columns_are_written_with_commas():
    assert as_flags({"label": ["x", "y"], "caption": ["a", "b"]}) == "--label x,y --caption a,b"
