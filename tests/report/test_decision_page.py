import json
import re

import pytest
from pages import ROOT

PRICES = "--prices", ROOT / "docs/examples/prices.csv"
SWEEP = "sweep", "test_resnet", "--gpu", "t4,l4,a100,h100", "--batch", "1,1024", "--samples", "2000000000", *PRICES


def column(tab, heading):
    index = tab.locator("th").all_text_contents().index(heading) + 1
    return tab.locator(f"tbody tr:visible td:nth-child({index})").all_text_contents()


def test_the_page_recommends_the_cheapest_row_and_sorts_and_filters(cli, tmp_path, new_tab):
    code, out, error = cli(*SWEEP, "--json", "--out", tmp_path / "page.html")
    assert code == 0, error
    rows = json.loads(out)
    best = min(rows, key=lambda row: row["cost_per_epoch"])
    tab = new_tab((tmp_path / "page.html").as_uri(), width=390)
    assert f"lowest cost, run test_resnet on {best['gpu']}, with batch {best['batch']}." in tab.inner_text(".advice")
    assert not re.search(r"\de[-+]\d", tab.inner_text("body"))
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert tab.evaluate("document.images[0].naturalWidth") > 0

    # The cells are in hours and in days, which would sort wrongly as text.
    tab.get_by_role("columnheader", name="run", exact=True).click()
    assert {text.split()[1] for text in column(tab, "run")} >= {"h", "days"}
    assert column(tab, "gpu") == [row["gpu"] for row in sorted(rows, key=lambda row: row["epoch_s"])]
    tab.fill("input", "H100 1024")
    assert (column(tab, "gpu"), column(tab, "batch"), tab.outside) == (["H100-SXM"], ["1024"], [])


def test_a_users_text_stays_text(cli, tmp_path):
    spec = tmp_path / "gpu.json"
    figures = {
        "sm_count": 100,
        "fp32_tflops": 20,
        "fp16_tflops": 80,
        "memory_gb": 24,
        "memory_gbps": 900,
        "compute_capability": "8.6",
    }
    spec.write_text(json.dumps({"name": "<script>x</script>", **figures}))
    assert cli("sweep", "test_resnet", "--gpu", f"{spec},t4", "--out", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;x" in page and "<script>x" not in page


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("layouts qwen3-0.6b --gpu h100 --gpus 2 --seq-len 512 --batch 1 --tokens 300B", r"a run of [\d.]+ days"),
        (
            "generation qwen3-0.6b --gpu l4,h100 --request-rate 5 --replicas min",
            "run qwen3-0.6b on .*L4.* a cost of (511|1,022) a month",
        ),
        ("sweep test_resnet --gpu t4 --batch 1000000", "Nothing that was asked about fits"),
    ],
)
def test_each_command_has_a_page_and_a_table_that_fits_the_terminal(cli, tmp_path, command, expected):
    code, out, error = cli(*command.split(), *PRICES, "--out", tmp_path / "page.html")
    assert code == 0, error
    assert re.search(expected, (tmp_path / "page.html").read_text())
    assert max(len(line) for line in out.splitlines() if not line.startswith("  gpucast")) <= 120
