import subprocess
import sys
from pathlib import Path

import pytest

from gpucast.errors import GpucastError
from gpucast.hardware.catalogue import find_device, list_devices
from gpucast.hardware.links import find_link, find_network, link_names

A100, T4 = find_device("A100"), find_device("T4")


@pytest.mark.parametrize(
    ("gpu", "name", "gigabytes_per_s", "peer_to_peer"),
    [
        ("H100", "nvlink", 450, True),
        ("T4", "pcie3", 15.75, True),
        ("RTX A6000", "pcie4", 31.5, True),  # its bridge is optional
        ("RTX 4090", "pcie4", 31.5, False),
    ],
)
def test_usual_link(gpu, name, gigabytes_per_s, peer_to_peer):
    link = find_link(None, find_device(gpu))
    assert (link.name, link.gigabytes_per_s, link.peer_to_peer) == (name, gigabytes_per_s, peer_to_peer)


def test_every_link_of_every_device_finds_itself_by_its_name():
    for device in list_devices():
        for name in link_names():
            if device.nvlink_gbps or not name.startswith("nvlink"):
                link = find_link(name, device)
                assert find_link(link.name, device).gigabytes_per_s == link.gigabytes_per_s > 0


def test_a_bridge_joins_pairs_only():
    link = find_link("nvlink", find_device("RTX A6000"))
    assert (link.among(2).gigabytes_per_s, link.among(3).name) == (56.25, "pcie4")
    assert find_link("nvlink", A100).among(8).gigabytes_per_s == 300


@pytest.mark.parametrize(
    ("gpu", "gigabytes_per_s"),
    [("MI300X", [64, 192, 448]), ("MI355X", [76.8, 230.4, 537.6]), ("MI250", [200, 300, 300]), ("H100", [450] * 3)],
)
def test_infinity_fabric_gives_a_ring_only_the_links_between_its_gpus(gpu, gigabytes_per_s):
    link = find_link(None, find_device(gpu))
    assert [link.among(gpus).gigabytes_per_s for gpus in (2, 4, 8)] == pytest.approx(gigabytes_per_s)
    assert link.among(2).name == "nvlink"


def test_a_link_runs_at_the_slower_end():
    assert find_link("nvlink2", A100).gigabytes_per_s == 150
    link = find_link("pcie5", T4)
    assert link.gigabytes_per_s == 15.75
    assert "cannot use all of pcie5" in link.warnings[0]


def test_pooled_gpus_are_slower_than_local_ones_and_a_mix_is_slowest():
    local, pooled, mixed = (find_link(name, A100) for name in ("pcie", "pcie-switch", "pcie-mixed"))
    assert local.extra_latency_us < pooled.extra_latency_us < mixed.extra_latency_us
    assert mixed.gigabytes_per_s < pooled.gigabytes_per_s <= local.gigabytes_per_s
    assert "No measurement" in pooled.warnings[0]


@pytest.mark.parametrize("typed", ["PCIe 4.0", "pcie-gen4", " PCIE4 ", "pcie_4"])
def test_names_as_people_type_them(typed):
    assert find_link(typed, A100).name == "pcie4"


@pytest.mark.parametrize(
    ("name", "kind", "gigabytes_per_s"),
    [(None, "infiniband", 12.5), ("Ethernet-2.5G", "ethernet", 0.3125), ("roce-200g", "infiniband", 25)],
)
def test_networks_are_named_in_gigabits(name, kind, gigabytes_per_s):
    network = find_network(name)
    assert (network.kind, network.gigabytes_per_s) == (kind, gigabytes_per_s)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nvlink", "T4 has no NVLink"),
        ("nvlink-bridge", "T4 has no NVLink"),
        ("pcei4", "Did you mean pcie4"),
        ("ethernet-10g", "Give it as the network"),
        (4, "must be a name"),
        ("missing.toml", "missing.toml"),
    ],
)
def test_bad_links(name, message):
    with pytest.raises(GpucastError, match=message):
        find_link(name, T4)


@pytest.mark.parametrize("name", ["ethernet", "ethernet-0g", "nvlink", ""])
def test_bad_networks(name):
    with pytest.raises(GpucastError, match="such as ethernet-10g"):
        find_network(name)


def test_version_1_spec_opens():
    path = Path(__file__).parents[1] / "compat" / "link-v1.toml"
    link = find_link(str(path), A100)
    assert (link.name, link.extra_latency_us) == ("quad-bridge", 0.5)
    assert (link.among(4).gigabytes_per_s, link.among(5).gigabytes_per_s) == (200, 31.5)
    with pytest.raises(GpucastError, match="no NVLink"):
        find_link(path, T4)


def test_network_spec_in_gigabits(tmp_path):
    (tmp_path / "lab.json").write_text('{"kind": "ethernet", "gigabits_per_s": 40}')
    network = find_network(tmp_path / "lab.json")
    assert (network.name, network.gigabytes_per_s) == ("lab", 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gigabytes_per_s = 9", "needs a kind"),
        ('kind = "ethernet"\ngigabytes_per_s = 9', "nvlink or pcie, not 'ethernet'"),
        ('kind = "pcie"', "exactly one of"),
        ('kind = "pcie"\ngigabytes_per_s = 9\ngigabits_per_s = 72', "exactly one of"),
        ('kind = "pcie"\ngigabyte_per_s = 9', "Did you mean gigabytes_per_s"),
        ('kind = "pcie"\ngigabytes_per_s = nan', "gigabytes_per_s must be a number from"),
        ('kind = "pcie"\ngigabytes_per_s = 1e-300', "gigabytes_per_s must be a number from"),
        ('kind = "pcie"\ngigabytes_per_s = 9\npeer_to_peer = "maybe"', "true or false"),
        ('kind = "pcie"\ngigabytes_per_s = 9\nisland_gpus = 0', "island_gpus"),
        ("version = 2", "Upgrade gpucast"),
    ],
)
def test_bad_specs(tmp_path, text, message):
    (tmp_path / "link.toml").write_text(text)
    with pytest.raises(GpucastError, match=message):
        find_link(tmp_path / "link.toml", A100)


def test_names_and_default_settings_need_no_heavy_library():
    code = (
        "import sys; from gpucast.hardware import catalogue, links; from gpucast.gnn.config import Config;"
        "links.find_link('pcie4', catalogue.find_device('h100')), links.find_network('roce-200g'), Config();"
        "print({'torch', 'numpy', 'pydantic', 'yaml', 'chardet'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
