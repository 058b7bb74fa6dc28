import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tarfile
import zipfile
from compression import zstd
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import torch

import tiny
from bmoe_conversion.calibration.datasets import read_first_windows, read_mixed_windows
from bmoe_conversion.pipeline.resource_plan import FALLBACK_DATASETS

TOKENIZER = tiny.make_tokenizer()
ROWS = 'Café, "one"\nand a half', "NA", "三"
TEXT = "".join(f"{row}\n\n" for row in ROWS)
TABLE = 'id|text\n0|"Café, ""one""\nand a half"\n1|NA\n2|三\n'
FILES = {
    "a [1].txt": TEXT,
    "a.txt.gz": TEXT,
    "a [1].jsonl": "".join(json.dumps({"id": number, "text": row}) + "\n" for number, row in enumerate(ROWS)),
    "a.json": json.dumps([{"text": row} for row in ROWS], indent=1),
    "a.CSV": TABLE.replace("|", ","),
    "semicolons.csv": TABLE.replace("|", ";"),
    "declared.csv": "sep=|\n" + TABLE,
    "tabs.csv": "\n" + TABLE.replace("|", "\t"),
    "spaced.csv": TABLE.replace("|", ", "),
    "a.tsv": TABLE.replace("|", "\t"),
}


def read_text(path, columns=()):
    return TOKENIZER.decode(read_first_windows(path, TOKENIZER, 1000, 1, columns).flatten())


@pytest.mark.parametrize(
    "convert_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["clean", "windows"]
)
@pytest.mark.parametrize("name", FILES)
def test_every_format_and_line_ending_gives_the_same_text(name, convert_text, tmp_path):
    data = convert_text(FILES[name]).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert read_text(tmp_path / name) == TEXT


def test_directory_is_read_in_order_without_hidden_files(tmp_path):
    for name in ("b.txt", "a.txt", ".hidden", "desktop.ini", "Thumbs.db"):
        (tmp_path / name).write_text(name)
    assert read_text(tmp_path) == "a.txt\n\nb.txt\n\n"


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl", "a.csv", "a.parquet"])
def test_empty_file_is_rejected_as_too_short(name, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match="too little text: 0 tokens"):
        read_text(tmp_path / name)


def test_messages_are_formatted_with_the_chat_template(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    assert read_text(tmp_path / "a.jsonl") == "<|user|>Hi</s>\n\n"


def test_columns_are_required_without_a_default_text_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Q", "choices": "A or B", "answer": "A"}')
    with pytest.raises(ValueError, match="--column"):
        read_text(tmp_path / "a.jsonl")
    assert read_text(tmp_path / "a.jsonl", ["question", "answer"]) == "Q\nA\n\n"


@pytest.mark.parametrize("table", ["id:text\n1:one\n", "id;text\n1;one; two\n", "text\none, two\n"])
def test_unknown_or_unquoted_delimiter_is_rejected(table, tmp_path):
    (tmp_path / "a.csv").write_text(table)
    with pytest.raises(ValueError, match="has commas"):
        read_text(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("data", "message"),
    [("café".encode("cp1252"), "UTF-8"), ("text".encode("utf-16-le"), "UTF-8"), (b"", "too little text")],
)
def test_non_utf8_or_empty_file_is_rejected(data, message, tmp_path):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(ValueError, match=f"a.txt.*{message}"):
        read_text(tmp_path / "a.txt")


def test_missing_file_is_not_looked_up_on_the_hub():
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_text("data/missing.txt")


def test_mixed_windows_give_each_text_an_equal_share(tmp_path):
    for letter, length in (("a", 10_000), ("b", 100)):
        (tmp_path / letter).write_text(letter * length)
    windows = read_mixed_windows([tmp_path / "a", tmp_path / "b"], TOKENIZER, window_count=8, length=10, seed=0)
    assert torch.unique(windows, return_counts=True)[1].tolist() == [40, 40]


def test_extra_windows_do_not_change_the_leading_windows(text_path):
    expected = read_mixed_windows([text_path], TOKENIZER, window_count=4, length=10, seed=0)
    extended = read_mixed_windows([text_path], TOKENIZER, window_count=4, extra_window_count=200, length=10, seed=0)
    assert len(extended) == 204
    assert torch.equal(extended[:4], expected)


def test_parquet_skips_empty_cells_and_matches_columns_case_insensitively(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"Text": [None, *ROWS, "", " "]}), tmp_path / "a.parquet")
    assert read_text(tmp_path / "a.parquet") == TEXT


def test_blank_lines_in_a_table_are_ignored(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n" + FILES["a [1].jsonl"].replace("}\n", "}\n\n"))
    assert read_text(tmp_path / "a.jsonl") == TEXT


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_only_the_start_of_a_huge_file_is_read(name, tmp_path):
    line = {"a.txt": "some words\n", "a.jsonl": '{"text": "some words"}\n', "a.csv": "text\n"}[name]
    (tmp_path / name).write_bytes(line.encode() * (30_000_000 // len(line)) + b"\xff, which is not UTF-8")
    assert read_first_windows(tmp_path / name, TOKENIZER, 2, 100).shape == (2, 100)


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_parquet(columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
ARCHIVE_BUILDERS = {
    "zip": build_zip,
    "ZIP": build_zip,
    "tar": build_tar,
    "tgz": lambda members: gzip.compress(build_tar(members)),
    **{
        f"tar.{suffix}": lambda members, compress=compress: compress(build_tar(members))
        for suffix, compress in COMPRESSORS.items()
    },
}


@pytest.mark.parametrize("suffix", ARCHIVE_BUILDERS)
def test_archive_yields_every_member_in_its_own_format(suffix, tmp_path):
    members = {
        "__MACOSX/._a.txt": b"\0\5",
        ".DS_Store": b"\0\1",
        "a.txt": b"one",
        "b/": b"",
        "b/c.jsonl.gz": gzip.compress(b'{"text": "two"}\n'),
        "b/d/e.tsv": b"id\ttext\n1\tthree\n",
        "f.parquet": build_parquet({"text": ["four"]}),
        "g.zip": build_zip({"h.txt": "five", "i.csv": "text\nsix\n"}),
    }
    path = tmp_path / f"notes.{suffix}"
    path.write_bytes(ARCHIVE_BUILDERS[suffix](members))
    assert read_text(path).split() == ["one", "two", "three", "four", "five", "six"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.txt.gz", "a.json", "a.tsv"])
def test_concatenated_compressed_streams_are_all_read(name, suffix, tmp_path):
    content = FILES[name].encode()
    path = tmp_path / f"{name.removesuffix('.gz')}.{suffix}"
    path.write_bytes(COMPRESSORS[suffix](content[:10]) + COMPRESSORS[suffix](content[10:]))
    assert read_text(path) == TEXT


TWO_MEMBERS = {"a.txt": b"one", "b.txt": b"two"}
UNREADABLE_FILES = {
    "binary.zip": (build_zip({"a.txt": "one", "b/c.png": b"\x89PNG\0"}), "b/c.png: it is not UTF-8"),
    "truncated.zip": (build_zip(TWO_MEMBERS)[:-30], "not a zip file"),
    "truncated.tar": (build_tar(TWO_MEMBERS)[:1100], "truncated or corrupt"),
    "corrupt.tar": (build_tar(TWO_MEMBERS).replace(b"b.txt", b"c.txt"), "truncated or corrupt"),
    "concatenated.tar": (build_tar(TWO_MEMBERS) * 2, "truncated or corrupt"),
    "unsupported.7z": (b"7z\xbc\xaf\x27\x1c\0\4", "not UTF-8"),
    **{f"truncated.{suffix}": (compress(b"one two")[:-6], "ended") for suffix, compress in COMPRESSORS.items()},
    "other_column.jsonl": (b'{"text": "one"}\n{"body": "two"}\n', "row 2: it has none of the columns"),
    "object.jsonl": (b'{"text": "one"}\n{"text": {}}\n', "row 2: the value {} is not text"),
    "truncated.jsonl": (b'{"text": "one"}\n\n{"text": "tw', "not valid JSON: .*line 3"),
    "duplicate.jsonl": (b'{"text": "one", "text": "two"}\n', "'text' occurs 2 times"),
    "duplicate.csv": (b"text,text\none,two\n", "'text' occurs 2 times"),
    "unquoted_newline.csv": (b"id,text\n1,one\ntwo\n", "line 3: the row has 1 cells"),
    "stray_quotes.csv": (b'id,text\n1,"Stop\n2,12" long\n', "line 3"),
    "ragged.tsv": (b"id\ttext\n1\tone\ttwo\n", "line 2: the row has 3 cells"),
    "ambiguous.tsv": (b'id\ttext\n1\t"a ""b"""\n2\t"Stop\n3\t12"\n', "row 2 is ambiguous"),
}


@pytest.mark.parametrize("name", UNREADABLE_FILES)
def test_unreadable_member_or_row_is_named_in_error(name, tmp_path):
    content, message = UNREADABLE_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_text(tmp_path / name)


def test_directory_links_are_followed_and_cycles_rejected(tmp_path):
    for name in ("data", "linked"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    (tmp_path / "data/link").symlink_to(tmp_path / "linked")
    assert read_text(tmp_path / "data") == "data\n\nlinked\n\n"
    (tmp_path / "linked/cycle").symlink_to(tmp_path / "data")
    with pytest.raises(ValueError, match="cycle is a symbolic link"):
        read_text(tmp_path / "data")


@pytest.mark.parametrize(
    "cells",
    [
        ['"Stop, she said', "Second row", 'It was 12" long'],
        ['"Stop, she said', "Second row", 'It was 12"'],
        ['"Stop," she said', '"Go"', " indented"],
        ["First row", '"Never closed', "Last row"],
    ],
)
def test_tsv_keeps_literal_quotes(cells, tmp_path):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{index}\t{cell}\n" for index, cell in enumerate(cells)))
    assert read_text(tmp_path / "a.tsv") == "".join(f"{cell}\n\n" for cell in cells)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("cell", ['She said "stop"', "two\nlines", "a\ttab", "plain"])
def test_tsv_from_spreadsheet_is_unquoted(cell, quoting, tmp_path):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([("id", "text"), (1, cell), (2, "last")])
    assert read_text(tmp_path / "a.tsv") == f"{cell}\n\nlast\n\n"


def test_tsv_warns_when_kept_quotes_could_be_quoting(tmp_path, caplog):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\tone\n2\t"two, three"\n')
    assert read_text(tmp_path / "a.tsv") == 'one\n\n"two, three"\n\n'
    assert "a.tsv: the quotes in row 2 are kept" in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("value", "expected"), [(0, "0"), (0.0, "0.0"), (False, "false"), (42, "42"), ("007", "007")])
def test_numeric_and_falsy_cells_are_kept(value, expected, suffix, tmp_path):
    contents = {
        "jsonl": json.dumps({"question": "Q", "answer": value}).encode(),
        "csv": f"question,answer\nQ,{expected}\n".encode(),
        "parquet": build_parquet({"question": ["Q"], "answer": [value]}),
    }
    (tmp_path / f"a.{suffix}").write_bytes(contents[suffix])
    assert read_text(tmp_path / f"a.{suffix}", ["question", "answer"]) == f"Q\n{expected}\n\n"


def test_json_rows_may_omit_optional_columns_and_mix_types(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Q"}\n{"question": "R", "answer": 0}\n{"answer": "A"}\n')
    assert read_text(tmp_path / "a.jsonl", ["question", "answer"]) == "Q\n\nR\n0\n\nA\n\n"


def test_semicolon_csv_keeps_unquoted_commas(tmp_path):
    (tmp_path / "a.csv").write_text('"price, net";text\n1,5;one, two\n')
    assert read_text(tmp_path / "a.csv") == "one, two\n\n"


def test_fallback_datasets_are_read_with_their_published_splits_and_columns(monkeypatch):
    messages = [{"content": "Hi", "role": "user"}, {"content": "Hello", "role": "assistant"}]
    rows = {
        ("allenai/c4", "en", "train"): {"text": "web", "timestamp": "2019", "url": "u"},
        ("HuggingFaceH4/ultrachat_200k", None, "train_sft"): {"prompt": "Hi", "prompt_id": "0", "messages": messages},
        ("codeparrot/codeparrot-clean-valid", None, "train"): {"repo_name": "r", "path": "p", "content": "code"},
        ("open-web-math/open-web-math", None, "train"): {"url": "u", "text": "math", "date": "d", "metadata": "{}"},
    }
    mock_datasets = SimpleNamespace(load_dataset=lambda name, config, split, streaming: [rows[name, config, split]])
    monkeypatch.setitem(sys.modules, "datasets", mock_datasets)
    texts = [read_text(name).strip() for name in FALLBACK_DATASETS]
    assert texts == ["web", "<|user|>Hi</s><|assistant|>Hello</s>", "code", "math"]


def test_csv_cell_may_exceed_default_field_limit(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "x" * 200_000)
    assert read_text(tmp_path / "a.csv") == "x" * 1000
