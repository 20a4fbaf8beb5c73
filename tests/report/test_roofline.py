import io

from gpucast.report.roofline import Point, Roofline, roofline_figure


def test_each_roof_bends_where_its_peak_meets_the_bandwidth():
    roofline = Roofline(title="A", compute_tflops={"fp32": 20, "fp16": 300, "tf32": 0}, memory_gbps=2000)
    (axes,) = roofline_figure([roofline]).axes
    assert [tuple(line.get_xydata()[1]) for line in axes.lines] == [(10, 20), (150, 300)]
    assert {"fp32 20", "fp16 300", "2,000 GB/s"} == {text.get_text() for text in axes.texts}


def test_points_are_in_view_and_their_text_stays_text():
    points = [
        Point(label=r"$\oops$", flops_per_byte=0.01, tflops=0.001, group=r"$\no$"),
        Point(label="near", flops_per_byte=0.011, tflops=0.001),
        Point(label="copy", flops_per_byte=0, tflops=0),
    ]
    figure = roofline_figure([Roofline(title=r"$\bad$", compute_tflops={"fp32": 20}, memory_gbps=2000, points=points)])
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    (axes,) = figure.axes
    labels = {text.get_text(): text for text in axes.texts}
    assert "copy" not in labels
    assert labels["near"].get_position()[1] != labels[r"$\oops$"].get_position()[1]
    assert axes.get_xlim()[0] < 0.01
    assert axes.get_ylim()[0] < 0.001
