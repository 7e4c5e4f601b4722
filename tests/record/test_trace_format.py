"""Traces as files: old ones open, and damaged ones are refused."""

import json
import random
import zlib
from pathlib import Path

import pytest
from traces import calls_in, compare, record_text

import torchops
from torchops.__main__ import main

# Written by the first release that had traces, from PROGRAM. Never record it again.
VERSION_1 = Path(__file__).with_name("version_1.trace")
PROGRAM = """
import torch
w = torch.tensor([[1.0, 2], [3, 1234.5]], requires_grad=True)
x = torch.arange(4.0).view(2, 2).t()
loss = (w * x * SCALE).sum()
loss.backward()
loss.item()
"""


def with_checksums(rows):
    checksum, lines = 0, []
    for row in rows:
        text = json.dumps(row, separators=(",", ":")).encode()
        checksum = zlib.crc32(text, checksum)
        lines.append(b"%08x %s\n" % (checksum, text))
    return b"".join(lines)


def stored_rows():
    return [json.loads(line[9:]) for line in VERSION_1.read_bytes().splitlines()]


def compare_bytes(data, tmp_path, capsys):
    (tmp_path / "trace").write_bytes(data)
    status = main(["compare", str(VERSION_1), str(tmp_path / "trace")])
    return status, "".join(capsys.readouterr())


def test_a_version_1_trace_compares_with_one_of_today(tmp_path):
    for scale in (2, 3):
        record_text(PROGRAM, tmp_path / str(scale), SCALE=scale)
    assert compare(VERSION_1, tmp_path / "2")[0]
    agrees, _, rows = compare(VERSION_1, tmp_path / "3")
    assert (agrees, rows["line"]) == (False, "train.py:5")
    assert rows["operator"] == "mul(float32[2, 2], int64[]) -> float32[2, 2]"
    assert "1234.5" not in (tmp_path / "2").read_text()


def test_a_trace_cut_anywhere_compares_as_far_as_it_goes(tmp_path, capsys):
    data = VERSION_1.read_bytes()
    first_call = data.index(b"\n", data.index(b'["call"')) + 1
    for end in range(first_call, len(data) - 1, 37):
        status, text = compare_bytes(data[:end], tmp_path, capsys)
        assert status == 0 and "as far as both go" in text and "cut short" in text


def test_a_difference_before_the_cut_is_found(tmp_path, capsys):
    record_text(PROGRAM, tmp_path / "whole", SCALE=3)
    data = (tmp_path / "whole").read_bytes()
    status, text = compare_bytes(data[: data.index(b'"item"')], tmp_path, capsys)
    assert status == 1 and "train.py:5" in text


def test_every_changed_byte_and_lost_line_is_noticed(tmp_path, capsys):
    data, lines = VERSION_1.read_bytes(), VERSION_1.read_bytes().splitlines(keepends=True)
    places = random.Random(0).sample(range(len(data) - 1), 100)
    damaged = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in places]
    damaged += [b"".join(lines[:i] + lines[i + 1 :]) for i in range(len(lines) - 1)]
    for variant in damaged:
        status, text = compare_bytes(variant, tmp_path, capsys)
        assert status == 2
        assert "damaged at line" in text or "not a torchops trace" in text or "version" in text


@pytest.mark.parametrize("wrong", [None, "text", [[]], {"a": 1}])
def test_a_field_of_the_wrong_type_is_damage(tmp_path, capsys, wrong):
    number = next(i for i, row in enumerate(stored_rows()) if row[0] == "call")
    for field in (1, 2, 3, 9, 10):
        rows = stored_rows()
        rows[number][field] = wrong
        status, text = compare_bytes(with_checksums(rows), tmp_path, capsys)
        assert status == 2 and f"damaged at line {number + 1}" in text


def test_other_files_are_refused_by_name(tmp_path, capsys):
    for data, message in {
        with_checksums([["torchops trace", 2, {}]]): "format version 2",
        with_checksums([["torchops trace", 1, {}]]): "holds no operators",
        b"\x80\x04K\x01.": "not a torchops trace",
        b"": "is empty",
    }.items():
        status, text = compare_bytes(data, tmp_path, capsys)
        assert status == 2 and message in text
    assert main(["compare", str(VERSION_1), str(tmp_path / "absent")]) == 2
    assert "absent: No such file" in capsys.readouterr().err


def test_a_copy_with_windows_line_ends_is_the_same_trace(tmp_path, capsys):
    data = b"\xef\xbb\xbf" + VERSION_1.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    status, text = compare_bytes(data, tmp_path, capsys)
    assert status == 0 and "cut" not in text
    assert calls_in(tmp_path / "trace") == calls_in(VERSION_1)


def test_a_file_name_stays_text(tmp_path):
    code = compile("import torch; torch.ones(2).mul(RUN).tolist()", 'é"\\\n\x1b[2J.py', "exec")
    for run in (0, 1):
        with torchops.record(tmp_path / str(run)):
            exec(code, {"RUN": run})
    assert compare(tmp_path / "0", tmp_path / "1")[2]["line"] == r'é"\\n\x1b[2J.py:1'
