"""A version 1 checkpoint's index as version 2's. Version 1 did not name its features and constants."""

from typing import Any

_WIDTHS = ("k", "n", "m", "inner")
_KINDS = """matmul conv attention recurrent batch_norm layer_norm group_norm softmax pool reduce elementwise cast copy
    concat index resample sort fill random foreach other"""
_KERNEL = """phase_backward phase_optimizer input_gradient weight_gradient causal any_strided any_broadcast
    any_channels_last conv_channels_last transposed in_half in_strided in_channels_last out_half out_strided
    out_channels_last in_last in_second in_spatial out_last out_second out_spatial groups out_pixels inputs outputs
    small_inputs in_rank out_rank kernel_area stride dilation depthwise grouped batched has_stride groups_of_2
    groups_of_4 groups_of_8 groups_of_16 groups_of_32 groups_change_width few_channels kernel_area_1 kernel_area_9
    kernel_area_25 kernel_area_49 dtype_float32 dtype_other"""
_PER_WIDTH = "width unaligned_2 unaligned_4 unaligned_8 unaligned_32 waste_32 waste_64 waste_128"
_GRAPH = "weight_bytes weight_tensors step_ms conv_share host_share"
_DEVICE = "tflops memory_bandwidth sms old_software"
_COLUMNS = {
    "measured_gpus": "ddp dp",
    "ddp.collectives.constants.log_values": """launch_us hop_us pcie_hop_us staged_hop_us network_hop_us tcp_hop_us knee
        link_factor few_gpus_factor link_s_per_gb pcie_factor pcie_s_per_gb crowded_pcie_s_per_gb staged_s_per_gb
        crowded_staged_s_per_gb network_loss network_s_per_gb tcp_s_per_gb""",
    "ddp.constants.log_values": """slowdown unhidden_odds slowdown_gate unhidden_gate jitter loader_jitter host_jitter
        hook_ms bucket_copies harness_factor harness_ms_per_tensor harness_copies harness_kept harness_backward_odds
        harness_jitter harness_upload_ms_per_mb""",
    "ddp.link_log_weights": "time_per_byte latency pcie staged tcp",
    "ddp.context.read_graph.weight": _GRAPH,
    "ddp.context.read_device.weight": _DEVICE,
    "dp.constants.log_values": """host_power call_ms tensor_ms tensor_ms_per_gpu gradient_ms_per_gpu forward_node_ms
        forward_node_ms_per_gpu backward_node_ms_per_gpu broadcasts reductions scatters upload_ms_per_mb""",
    "dp.context.read_graph.weight": _GRAPH,
    "dp.context.read_device.weight": _DEVICE,
}


def from_version_1(index: dict[str, Any]) -> dict[str, Any]:
    columns = {name: names.split() for name, names in _COLUMNS.items()}
    columns["read_kernel.weight"] = [
        *(f"kind_{kind}" for kind in _KINDS.split()),
        *_KERNEL.split(),
        *(f"{width}_{feature}" for feature in _PER_WIDTH.split() for width in _WIDTHS),
    ]
    # Its allocator kept the same spare room beside every byte.
    overhead = dict(index["overhead"])
    shares = "spare_share", "gap_share", "resident_spare_share"
    overhead |= dict.fromkeys(shares, overhead.pop("allocator_factor") - 1)
    return index | {"network": 1, "columns": columns, "overhead": overhead}
