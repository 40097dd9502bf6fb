"""Tests that run the samples as a user does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from samples.char_lm import read_text

SAMPLES = Path(__file__).parents[1] / "samples"


def run_sample(name, *arguments):
    command = [sys.executable, SAMPLES / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_character_model_beats_a_bigram_and_ships(tmp_path):
    result = run_sample("char_lm.py", "--steps", "80", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    ours, bigram = map(float, re.search(r"SRU (\S+), bigram (\S+)", result.stdout).groups())
    assert ours < bigram - 0.2
    differences = re.findall(r"ONNX Runtime.*differs from PyTorch by (\S+)", result.stdout)
    assert [float(difference) < 1e-3 for difference in differences] == [True, True, False]
    assert float(re.search(r"loss in int8: (\S+),", result.stdout)[1]) == pytest.approx(
        ours, abs=0.01
    )
    assert "2 plugin layers" in result.stdout
    assert re.search("The engine was built and not run|TensorRT: .* ms", result.stdout)


def test_a_text_is_read_as_utf_8(tmp_path):
    (tmp_path / "text").write_bytes(b"D\xc3\xa9j\xc3\xa0 vu\r\n" * 200)
    assert read_text(tmp_path / "text") == "Déjà vu\n" * 200


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*No such file"),
        (b"short", "at least 1280 characters, got 5"),
        ("Déjà vu".encode("latin-1") * 200, "Cannot read .* as UTF-8 text"),
    ],
    ids=["missing", "short", "latin-1"],
)
def test_a_bad_text_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_text(tmp_path / "text")


def test_a_new_cell_learns_and_ships(tmp_path):
    result = run_sample("own_cell.py", "--epochs", "6", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: (\S+)", result.stdout)[1]) > 0.8
    assert float(re.search(r"PyTorch by (\S+)", result.stdout)[1]) < 1e-3
    assert "1 plugin layer" in result.stdout


def test_the_digit_classifier_learns_and_its_file_matches(tmp_path):
    result = run_sample("digits_qrnn.py", "--epochs", "8", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    assert [float(a) > 0.9 for a in re.findall(r"accuracy ([\d.]+)", result.stdout)] == [True, True]
    assert float(re.search(r"norm of (\S+)", result.stdout)[1]) > 0.1


def test_the_streamed_denoiser_learns_and_equals_the_whole_sequence(tmp_path):
    result = run_sample("streaming_lstm.py", "--steps", "40", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", result.stdout).groups())
    assert after < before / 3
    rows = re.findall(r"(.+): [\d.]+ µs for each frame, .* by (\S+)", result.stdout)
    limits = {"trtrnn": 1e-5, "trtrnn in int8": 5e-2, "stock export": 1e-5}
    assert {name: float(error) < limits[name] for name, error in rows} == dict.fromkeys(
        limits, True
    )


def test_a_module_of_ones_own_runs_as_a_function_and_builds_as_a_plugin(tmp_path):
    result = run_sample("custom_module.py", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"PyTorch by (\S+)\.", result.stdout)[1]) < 1e-5
    assert set(re.search(r"plugins (.*)\.", result.stdout)[1].split(", ")) == {
        "Delay",
        "GruRecurrence",
    }
