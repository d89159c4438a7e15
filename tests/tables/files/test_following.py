import pytest

from ainode.errors import InvalidInput
from ainode.tables import Layout
from ainode.tables.files.following import LineReader, arriving_lines
from ainode.tables.files.typed import Dialect

NOT_TEXT = "it is not text in the input's encoding."


def table(*ids):
    return "time,id,y\n" + "".join(f"2024-01-{day},{each},1\n" for day in range(21, 25) for each in ids)


@pytest.fixture
def follow(tmp_path):
    def follow(content, encoding=None):
        """The ids of the rows that are read, and why each of the other lines is skipped."""
        (tmp_path / "rows").write_bytes(content)
        lines, skipped = [line for batch in arriving_lines(tmp_path / "rows", encoding) for line in batch], {}
        reader = LineReader(lines, Layout(id="id"), Dialect(encoding, None), skipped.__setitem__)
        return {each for frame in reader.read(reader.first_rows) for each in frame["id"]}, skipped

    return follow


def test_ids_in_another_encoding_are_reported_and_never_merged(follow):
    content = table("bar", "café", "cafè").encode("latin-1")
    assert follow(content) == ({"bar"}, dict.fromkeys([3, 4, 6, 7, 9, 10, 12, 13], NOT_TEXT))
    assert follow(content, "latin-1") == ({"bar", "café", "cafè"}, {})


def test_a_bad_line_of_utf_16_does_not_end_the_input(follow):
    content = table("a", "b").replace("22,b", "22,\ud800").encode("utf-16", "surrogatepass")
    assert follow(content, "utf-16") == ({"a", "b"}, {5: NOT_TEXT})


def test_the_replacement_character_is_text_as_in_a_whole_file(follow):
    assert follow(table("a", "caf\ufffd").encode()) == ({"a", "caf\ufffd"}, {})


@pytest.mark.parametrize("text", [table("café"), table("a").replace(",y", ",é")])
def test_an_input_whose_header_or_first_rows_cannot_be_decoded_is_refused_with_advice(follow, text):
    with pytest.raises(InvalidInput, match="give its encoding"):
        follow(text.encode("latin-1"))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("2024-01-22,b,hot", "'hot' in column 'y' is not a finite number."),
        ("soon,b,1", "'soon' in column 'time' is not a date."),
    ],
)
def test_a_bad_row_among_the_first_is_skipped_under_its_own_number(follow, row, reason):
    ids, skipped = follow(("\n\n" + table(*"abcdef").replace("2024-01-22,b,1", row)).encode())
    assert (ids, list(skipped)) == (set("abcdef"), [11])
    assert skipped[11].startswith(reason)
