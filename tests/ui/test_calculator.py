import json
import re
import shlex
import socket
from html import unescape
from pathlib import Path

import psutil
import pytest
import requests

from gpucast import GpucastError
from gpucast.ui.questions import QUESTIONS, Form, answer

STEP, TRAINING, SERVING = QUESTIONS
TINY = json.dumps(
    {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 4,
    }
)
PRICES = "gpu,price_per_hour\nL4,1\nH100,4"


def cells(html):
    return [[unescape(x) for x in re.findall(r"<td[^>]*>(.*?)</td>", row)] for row in re.findall("<tr><td.*", html)]


@pytest.mark.parametrize(
    ("question", "model", "config", "values"),
    [
        (STEP, "test_resnet", "", {"batch": "8, 64", "mode": "train", "channels_last": True, "rank": "latency"}),
        (TRAINING, "", TINY, {"gpus": "2", "seq_len": "128", "global_batch": "4", "tokens": "1B"}),
        (SERVING, "qwen3-8b", TINY, {"concurrency": "1,8", "cuda_graphs": "off", "max_token_ms": "500"}),
    ],
)
def test_the_shown_command_gives_the_shown_figures(question, model, config, values, cli, tmp_path, monkeypatch):
    part, _ = answer(question, Form(model, config, ["L4", "H100-SXM"], PRICES, values))
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(config)
    Path("prices.csv").write_text(PRICES)
    command = shlex.split(unescape(re.search('class="command">(.*?)<', part)[1]))
    code, _, error = cli(*command[1:], "--out", "page.html")
    assert code == 0, error
    # The page of layouts has more rows, and so may have more columns, and other numbers for its notes.
    whole = [set(row) for row in cells(Path("page.html").read_text())]
    assert cells(part) and all(any(set(row[:-1]) <= other for other in whole) for row in cells(part))
    assert "/tmp" not in part


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"model": name}, "no model's name")
            for name in ("a.py:build", "os:getcwd", "hf:gpt2", "/a/config.json", "")
        ),
        ({"gpus": ["spec.toml"]}, "gpu"),
        ({"gpus": []}, "at least one GPU"),
        ({"values": {"link": "link.toml"}}, "link"),
        ({"values": {"network": "net.toml"}}, "Unknown network"),
        ({"values": {"batch": "many"}}, "batch"),
        ({"values": {"max_latency_ms": "1, 2"}}, "one value"),
        ({"values": {"batch": ", ".join(map(str, range(1, 600)))}}, "combinations"),
        ({"config": "{"}, "^config.json is not valid JSON"),
        ({"config": " " * 300_000}, "limit"),
        ({"prices": "gpu,price_per_hour\nL4,cheap"}, "^prices.csv"),
    ],
)
def test_what_cannot_be_asked_gets_one_message(change, message):
    with pytest.raises(GpucastError, match=message):
        answer(STEP, Form("test_resnet", "", ["L4"], "", {})._replace(**change))


@pytest.fixture(scope="module")
def port():
    app = pytest.importorskip("gpucast.ui.app")
    with socket.socket() as probe, pytest.MonkeyPatch.context() as patch:
        probe.bind(("127.0.0.1", 0))
        free = probe.getsockname()[1]
        probe.close()
        # The examples of the other tabs would take a minute to capture.
        patch.setattr(app, "QUESTIONS", [STEP._replace(example=STEP.example._replace(model="test_resnet"))])
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        page = app.serve(free)
        yield free
        page.close()


def test_it_listens_on_loopback_alone_and_under_no_other_name(port, cli):
    listening = {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    assert {address.ip for address in listening if address.port == port} == {"127.0.0.1"}
    assert requests.get(f"http://127.0.0.1:{port}/config", headers={"Host": "other.example"}).status_code == 400


def test_two_users_at_once_each_get_their_own_answer(port, new_tab):
    tabs = [new_tab(f"http://127.0.0.1:{port}", width) for width in (1280, 390)]
    for tab, batch in zip(tabs, ("7", "<b>9"), strict=True):
        tab.get_by_text("run test_resnet on").wait_for()
        tab.get_by_role("textbox", name=re.compile("^batch ")).fill(batch)
    for tab in tabs:
        tab.get_by_role("button", name="Predict").click()
    tabs[0].get_by_text("model test_resnet, batch 7,").wait_for()
    assert "'<b>9'" in tabs[1].locator(".decision [role=alert]").inner_text()
    assert tabs[1].evaluate("document.documentElement.scrollWidth") == 390
    assert [tab.outside for tab in tabs] == [[], []]
