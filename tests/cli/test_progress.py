import threading

from waiting import HANG_S

from gpucast.cli import progress


def test_long_work_writes_lines_to_a_pipe_and_short_work_none(capsys, monkeypatch):
    with progress.progress_bars() as show:
        show("Graphs", 1, 2)
    assert capsys.readouterr() == ("", "")

    written = threading.Event()
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0.001)
    monkeypatch.setattr(
        progress, "print", lambda line, **_: "Graphs: 1,200 of 4,000 after" in line and written.set(), False
    )
    with progress.progress_bars() as show:
        show("Graphs", 1200, 4000)
        assert written.wait(HANG_S)
