import pytest

from gpucast import GpucastError
from gpucast.io.settings import read_settings
from gpucast.io.text import printable, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_short_text_keeps_its_characters(save, encoding):
    text = 'name = "Nuna \U0001f468\u200d\U0001f3a8 \u2705"\nfp32_tflops = 82.6\n'
    assert read_text(save(text, encoding=encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "text", ["GPU;Price\nT4;0,35 €\nH100;2,50 €\n", "gpu,price\nt4,£2\n", "model,time (µs)\nvgg16,9\n"]
)
def test_a_lone_sign_survives_each_encoding(save, text, encoding):
    assert read_text(save(text, encoding=encoding)) == text


def test_missing_and_oversized_files(save, tmp_path):
    with pytest.raises(GpucastError, match=r"Cannot read .*No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(GpucastError, match="larger than 1 MB"):
        read_settings(save("#" * (2**20 + 1), "a.toml"))


def test_control_characters_are_spelt_out():
    assert printable("a\x1b[2J\x9b\u202e\n\0b") == r"a\x1b[2J\x9b\u202e\n\x00b"


def test_other_text_is_kept():
    assert printable("Größe 模型 $x$ a\\b") == "Größe 模型 $x$ a\\b"
