"""Delimited text is read in any usual encoding, and with any usual quoting."""

import gzip

import numpy as np
import pytest
from file_helpers import (
    BASE,
    N_ROWS,
    ROUNDED,
    assert_is_base,
    notices_of,
    predict_from_command_line,
    read_content,
    read_with_column,
    run_command,
    save,
)

import sbmtl
from sbmtl import read_dataset


def with_towns(*towns):
    """Give BASE as text, with a further column that repeats these names."""
    return BASE.assign(town=np.resize(towns, N_ROWS)).to_csv(index=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["Ü", "µg/L", "°C", "½", "“x”"])
def test_short_words_keep_their_letters(word, encoding):
    content = "größe;y\n" + "".join(f"{word};{i},5\n" for i in range(20))
    assert read_content(content.encode(encoding), targets="y").X["größe"].iloc[0] == word


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("town", ["São Paulo", "Zürich", "Besançon"])
def test_a_single_accented_letter_is_kept(town, encoding):
    content = f"town,y\nBern,1.5\nBern,2\n{town},4\n".encode(encoding)
    assert read_content(content, targets="y").X["town"].iloc[-1] == town


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accented_letter_far_into_the_file_is_kept(encoding):
    content = "town,y\n" + f"{'Bern' * 100},1.5\n" * 1000 + "Zürich,4\n"
    assert read_content(content.encode(encoding), targets="y").X["town"].iloc[-1] == "Zürich"


def test_text_that_windows_1252_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="--encoding"):
        read_content(with_towns("東京", "大阪、北").encode("shift_jis"), targets="y")


def test_an_encoding_is_never_assumed_silently():
    russian = with_towns("Омск", "Тула")
    assert "--encoding" in notices_of(read_content(russian.encode("cp1251"), targets="y"))
    assert "--encoding" not in notices_of(read_content(russian, targets="y"))
    assert "--encoding" not in notices_of(read_content(with_towns("Bern", "Chur"), targets="y"))
    mixed = with_towns("Zürich", "Bern").encode() + "1,2,3,Zürich\n".encode("cp1252")
    with pytest.raises(ValueError, match="row 32 is not UTF-8"):
        read_content(mixed, targets="y")


def test_a_byte_order_mark_is_dropped_even_if_the_encoding_is_given():
    quoted = BASE[["y", "a", "b"]].to_csv(index=False, quoting=2).encode("utf-8-sig")
    assert_is_base(read_content(quoted, targets="y", encoding="utf-8"))


def test_an_encoding_is_given_once(capsys):
    content = ROUNDED.rename(columns={"a": "доза"}).to_csv(index=False).encode("cp1251")
    assert run_command(f"fit {save(content)} --targets y --encoding cp1251 --out m.nc") == 0
    assert sbmtl.load("m.nc").feature_names == ["доза", "b"]
    assert len(predict_from_command_line("data.csv", capsys)) == N_ROWS
    assert run_command("fit data.csv --targets y --encoding klingon --out m.nc") == 2


def test_a_compressed_file_is_refused_while_it_is_unpacked(monkeypatch):
    monkeypatch.setattr("sbmtl._files.text.MAX_TEXT_BYTES", 10**7)
    cut_short = gzip.compress(b"a,b,y\n" + b"1,2,3\n" * 10**7, 1)[:-100]  # its end is never reached
    with pytest.raises(ValueError, match="holds over"):
        read_dataset(save(cut_short, "big.csv.gz"), "y")


@pytest.mark.parametrize("lines", [(5, 12), (5,)], ids=["two", "one"])
@pytest.mark.parametrize("column", [0, 3])
def test_stray_quotes_are_an_error_with_the_line(lines, column):
    cells = [line.split(",") for line in ROUNDED.assign(c="u").to_csv(index=False).splitlines()]
    for line in lines:
        cells[line][column] = '"' + cells[line][column]
    with pytest.raises(ValueError, match="row 6: a stray quote"):
        read_dataset(save("\n".join(map(",".join, cells))), "y")


def test_a_quoted_note_over_two_lines_is_one_cell():
    assert list(read_with_column(["one,\ntwo", "three"]).X["c"][:2]) == ["one, two", "three"]
