"""ARFF files are read as Weka, MEKA and Mulan read them."""

import numpy as np
import pytest
from file_helpers import read_content, save
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl import read_dataset
from sbmtl._files.layout import Layout
from sbmtl._files.readers import read_table

HEADER = "@relation {}\n@attribute l {{0,1}}\n@attribute x real\n@attribute z real\n@data\n"

# These words are made of the characters that have a meaning in ARFF.
AWKWARD_WORDS = (
    st.text("ab1é,;{}%'\"\\?@ ", min_size=1, max_size=5)
    .map(lambda word: " ".join(word.split()))
    .filter(bool)
)
NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.just(0.0)


def test_sparse_rows_with_labels_first_equal_dense_rows_with_labels_last():
    attributes = [
        "@attribute 'it\\'s'{0,1}\n",
        "@ATTRIBUTE x NUMERIC % note\n@attribute c {p, 'q r'}\n",
    ]
    sparse = "@relation 'a: -C 1'\n" + "".join(attributes) + "@data\n{0 1, 2 'q r'}\n{}\n{1 2.5}\n"
    dense = "@relation a\n" + "".join(attributes[::-1]) + "@data\n0,'q r',1\n0,p,0\n2.5, p, 0\n"
    save("<labels xmlns='urn:x'><label name=\"it's\"/></labels>", "dense.xml")
    for name, content in [("sparse.arff", sparse), ("dense-train.arff", dense)]:
        dataset = read_content(content, name, None)
        assert dataset.X.to_dict("list") == {"x": [0, 0, 2.5], "c": ["q r", "p", "p"]}
        assert list(dataset.Y["it's"]) == ["1", "0", "0"]
    with pytest.raises(ValueError, match="line 7: 'z' in column 'c'"):
        read_content(dense.replace("0,p,0", "0,z,0"), "dense.arff", None)


def test_white_space_weights_and_dates_are_read_as_weka_reads_them():
    rows = ["1\t2.5\t3", "0 1.5  4,", "1,0.5,2,{3}", "{1 2, 2 7}, {0.5}"]
    save("<labels><label name='l'/></labels>", "set.xml")
    dataset = read_dataset(save(HEADER.format("r") + "\n".join(rows), "set-train-sparse.arff"))
    assert_array_equal(dataset.X, [[2.5, 3], [1.5, 4], [0.5, 2], [2, 7]])
    assert list(dataset.sample_weight) == [1, 1, 3, 0.5]
    fitted = sbmtl.fit_dataset(dataset)
    assert_allclose(fitted.standardize(dataset.X, dataset.Y)[0].T @ [1, 1, 3, 0.5], 0, atol=1e-9)
    dated = HEADER.format("r").replace("z real", "z date yyyyMMdd") + "1,2,20200101\n0,3,20200102"
    with pytest.raises(ValueError, match="'z' holds dates"):
        read_dataset(save(dated, "dated.arff"), "l")


@pytest.mark.parametrize(("relation", "targets"), [("'s:-C 2'", ("l", "x")), ("'trial -C 3'", ())])
def test_meka_options_follow_the_first_colon(relation, targets):
    path = save(HEADER.format(relation) + "1,2,3", "a.arff")
    assert read_table(path, Layout()).default_targets == targets


def quoted(text):
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def sparse_row(number, level, first_level):
    entries = []
    if number != 0:
        entries.append(f"0 {number!r}")
    if level != first_level:
        entries.append(f"1 {quoted(level)}")
    return "{" + ", ".join(entries) + "}"


@settings(max_examples=60)
@given(st.lists(AWKWARD_WORDS, min_size=5, max_size=5, unique=True), st.data(), st.booleans())
def test_any_names_levels_and_numbers_read_back_unchanged(words, data, is_sparse):
    names = words[:2]
    levels = words[2:]
    rows = data.draw(st.lists(st.tuples(NUMBERS, st.sampled_from(levels)), min_size=1, max_size=4))
    lines = [
        "@relation r",
        f"@attribute {quoted(names[0])} real",
        f"@attribute {quoted(names[1])} {{{','.join(map(quoted, levels))}}}",
        "@data",
    ]
    for number, level in rows:
        if is_sparse:
            lines.append(sparse_row(number, level, levels[0]))
        else:
            lines.append(f"{number!r}, {quoted(level)}")
    cells = read_table(save("\n".join(lines), "t.arff"), Layout()).cells
    assert list(cells) == names
    assert list(cells.itertuples(index=False, name=None)) == rows


def sorted_rows(matrix):
    return matrix[np.lexsort(matrix.T)]


@pytest.mark.parametrize(
    ("file", "name", "targets"),
    [
        ("yeast-train.arff.gz", "yeast", None),
        ("Enron.arff.gz", "enron", None),
        ("scpf.arff", "scpf", "num_*"),
    ],
)
def test_published_arff_files_equal_their_arrays(data_folder, file, name, targets):
    dataset = read_dataset(data_folder / "arff" / file, targets)
    arrays = np.load(data_folder / f"{name}.npz")
    from_arff = np.hstack([dataset.X.to_numpy(float), dataset.Y.to_numpy(float)])
    from_arrays = np.hstack([arrays["X"], arrays["Y"]])[: len(from_arff)]
    assert_array_equal(sorted_rows(from_arff), sorted_rows(from_arrays))
