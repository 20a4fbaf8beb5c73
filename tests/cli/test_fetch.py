import json


def test_kept_and_left_out_rows_are_counted(cli, mirror):
    code, out, _ = cli("fetch", "neusight", "--json")
    assert code == 0
    assert [(count["kept"], sum(count["left_out"].values())) for count in json.loads(out)] == [(146, 3), (179_582, 9)]
    assert "179,582" in cli("fetch", "neusight")[1]


def test_a_mirror_without_the_files(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAST_MIRROR", str(tmp_path))
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "cache"))
    code, _, err = cli("fetch", "timm")
    assert code == 2
    assert "from GPUCAST_MIRROR: No such file" in err


def test_an_unknown_source(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAST_MIRROR", str(tmp_path))
    code, _, err = cli("fetch", "tim")
    assert code == 2
    assert "timm" in err
