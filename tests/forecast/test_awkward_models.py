import pytest
from awkward_models import CASES, FLOPS

import gpucast

BOTH_LAYERS = {"value_branch": 2 * 4 * 2 * 16 * 16}


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("name", CASES)
def test_flops_and_parameters_are_exact(name, mode):
    module, args, kwargs = CASES[name]()
    parameters = sum(weight.numel() for weight in module.parameters())
    if mode == "train" and not parameters:
        with pytest.raises(gpucast.GpucastError, match="cannot be trained"):
            gpucast.predict(module, args=args, kwargs=kwargs, gpu="a100", mode=mode)
        return
    prediction = gpucast.predict(module, args=args, kwargs=kwargs, gpu="a100", mode=mode)
    assert (prediction.flops, prediction.parameters) == ((FLOPS | BOTH_LAYERS)[name], parameters)
    assert prediction.batch == 4
    assert prediction.latency_ms > 0
    assert not any("no cost rule" in warning for warning in prediction.warnings)
    assert any("these inputs" in warning for warning in prediction.warnings) == (name == "value_branch")
