from pathlib import Path

import pytest

from gpucast import GpucastError
from gpucast.forecast.prices import read_prices

PRICES = {"T4": 0.35, "H100-SXM": 2.5}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prices(tmp_path / name, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "gpu,price_per_hour\nt4,0.35\nh100,2.5\nl4,\n"),
        ("p.csv", "\ufeffOur prices\r\n\r\nGPU;Price per hour;Notes\r\nTesla T4;0,35 €;spot\r\nH100;2,50 €;\r\n"),
        ("p.csv", "gpu\tgpus\tprice\nt4\t1\t$0.35\nh100\t8\t$20.00\n".encode("utf-16")),
        ("p.toml", 't4 = 0.35\n"NVIDIA H100" = 2.5\n'),
        ("p.json", '{"version": 1, "t4": 0.35, "h100": 2.5}'),
    ],
)
def test_prices_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == PRICES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("gpu,price\nh10,1\n", "line 2.*H100"),
        ("gpu,price\nt4,-1\n", "above 0"),
        ("gpu,price\nt4,cheap\n", "must be a number"),
        ("gpu,price\nt4,1\nTesla T4,2\n", "two prices"),
        ("gpu,price\nt4,$1\nl4,€2\n", "one currency"),
        ("gpu,price,gpsu\nt4,1,8\n", "Did you mean gpu, gpus"),
        ("gpu,price_per_month\nt4,100\n", "price_per_hour"),
        ("gpu,price,version\nt4,1,2\n", "version 2"),
        ("gpu,price\n", "no price"),
    ],
)
def test_bad_prices_name_their_cause(tmp_path, content, cause):
    with pytest.raises(GpucastError, match=cause):
        read(tmp_path, "p.csv", content)


def test_format_1_still_opens():
    assert read_prices(Path(__file__).parents[1] / "compat/prices-v1.csv", []) == PRICES
