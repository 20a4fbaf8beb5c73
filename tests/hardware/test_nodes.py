import pytest

import gpucast
from gpucast import GpucastError
from gpucast.hardware.catalogue import find_device, list_devices
from gpucast.hardware.links import find_link, find_network, shown_name
from gpucast.hardware.nodes import known_instance, list_instances, usual_node


@pytest.mark.parametrize(
    ("typed", "gpu", "gpus", "gigabits"),
    [
        ("p5.48xlarge", "H100-SXM", 8, 3200),
        ("ml.P4d.24xlarge", "A100-SXM4-40GB", 8, 400),
        ("g5.12xlarge", "A10G", 4, 40),
        ("a3-highgpu-8g", "H100-SXM", 8, 800),
        ("g2-standard-96", "L4", 8, 100),
        ("Standard_ND96isr_H100_v5", "H100-SXM", 8, 3200),
        ("nc24ads a100 v4", "A100-PCIe-80GB", 1, 20),
    ],
)
def test_an_instance_type_gives_its_gpus_and_network(typed, gpu, gpus, gigabits):
    node = known_instance(typed).node
    assert (find_device(typed).name, node.gpus) == (gpu, gpus)
    assert find_network(node.network).gigabytes_per_s == gigabits / 8


def test_every_node_names_a_gpu_a_link_and_a_network_that_exist():
    for name, instance in list_instances().items():
        assert known_instance(name) is instance
        assert instance.source
        assert find_link(instance.node.link, find_device(name)).gigabytes_per_s > 0
        assert find_network(instance.node.network).gigabytes_per_s > 0
    assert all(find_network(usual_node(device).network).gigabytes_per_s > 0 for device in list_devices())


def test_an_unknown_instance_type_gets_the_nearest():
    with pytest.raises(GpucastError, match=r"Did you mean .*p5\.48xlarge"):
        find_device("p5.46xlarge")


@pytest.mark.parametrize(
    ("gpu", "gpus", "network"),
    [
        ("H100", 8, "infiniband-3200g"),
        ("A100", 8, "infiniband-1600g"),
        ("GB200", 4, "infiniband-1600g"),
        ("H100 PCIe", 8, "infiniband-100g"),
        ("RTX 4090", 8, "ethernet-10g"),
    ],
)
def test_the_usual_node(gpu, gpus, network):
    assert usual_node(find_device(gpu))[:2] == (gpus, network)


def test_a_spec_file_gets_a_node_by_its_links(tmp_path):
    figures = "fp32_tflops = 60\nfp16_tflops = 900\nmemory_gb = 80\nmemory_gbps = 3000\npcie_gen = 5\n"
    for name, more, network in (("card", "", "infiniband-100g"), ("module", "nvlink_gbps = 400", "infiniband-3200g")):
        (tmp_path / f"{name}.toml").write_text(figures + more)
        assert usual_node(find_device(tmp_path / f"{name}.toml")).network == network


def test_adapters_come_with_their_gpus_but_not_on_an_instance():
    assert usual_node(find_device("H100")).with_gpus(4).network == "infiniband-1600g"
    assert known_instance("p5.48xlarge").node.with_gpus(4).network == "efa-3200g"


def test_amds_link_is_shown_by_its_own_name_and_taken_by_it():
    device = find_device("MI300X")
    assert shown_name(find_link(None, device), device) == "infinity-fabric"
    assert find_link("Infinity Fabric", device) == find_link(None, device)


def test_the_command_lists_the_instance_types(cli):
    rows = {line.split()[0]: line.split()[1:5] for line in cli("hardware", "--instances")[1].splitlines()}
    assert rows["p5.48xlarge"] == ["H100-SXM", "8", "nvlink", "efa-3200g"]


def test_aws_instances_lack_what_aws_says_they_lack():
    for name, (_, node, _) in list_instances().items():
        family = name.partition(".")[0]
        if node.gpus > 1:
            assert find_link(node.link, find_device(name)).peer_to_peer == (family not in ("g5", "g6"))
        if node.gpus > 1 and node.network.startswith("efa"):
            assert find_network(node.network).peer_to_peer == (family not in ("g4dn", "g5", "g6", "g6e", "p3dn"))


@pytest.mark.parametrize(("instance", "gpus"), [("g6e.48xlarge", 16), ("g6e.16xlarge", 2), ("p3dn.24xlarge", 16)])
def test_a_network_without_gpudirect_is_slower(instance, gpus):
    staged = gpucast.predict("resnet18", gpu=instance, gpus=gpus, mode="train")
    direct = staged.network.removesuffix("-no-gpudirect")
    direct = gpucast.predict("resnet18", gpu=instance, gpus=gpus, mode="train", network=direct)
    assert staged.exposed_communication_ms > direct.exposed_communication_ms


@pytest.mark.parametrize("gpu", ["GB200", "a4x-highgpu-4g", "p6e-gb200.36xlarge", "Standard_ND128isr_NDR_GB200_v6"])
@pytest.mark.parametrize(
    ("gpus", "given", "per_node"),
    [(16, None, 72), (144, None, 72), (256, None, 64), (292, None, 72), (256, 72, 72), (16, 4, 4)],
)
def test_nvlink_joins_a_whole_rack(gpu, gpus, given, per_node):
    step = gpucast.predict("resnet18", gpu=gpu, gpus=gpus, mode="train", gpus_per_node=given)
    assert step.gpus_per_node == per_node
    assert step.network is None if gpus <= per_node else step.network.endswith(f"-{400 * per_node}g")


def test_a_rack_is_rented_by_the_instance():
    name = "Standard_ND128isr_GB300_v6"
    step = gpucast.predict("resnet18", gpu=name, gpus=16, mode="train", prices={name: 10})
    assert step.price_per_hour == 40
    assert not any("whole instance" in warning for warning in step.warnings)
