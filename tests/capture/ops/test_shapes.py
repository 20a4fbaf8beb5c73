import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpucast.capture.ops.calls import Call, freeze, spec_of
from gpucast.capture.ops.lowering import infer

aten = torch.ops.aten


def inferred(op, *args):
    return infer(Call(op, freeze(args, []), (), tuple(map(type, args))))


def significant(spec):
    return spec.shape, spec.dtype, [step for size, step in zip(spec.shape, spec.stride, strict=True) if size > 1]


@st.composite
def tensors(draw, shape):
    """Permuted, sliced and broadcast."""
    order = draw(st.permutations(range(len(shape))))
    sizes = [draw(st.sampled_from([size, size, 1])) for size in shape]
    step, dtype = draw(st.integers(1, 2)), draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64]))
    return torch.empty_permuted([size * step for size in sizes], order, dtype=dtype)[
        (slice(None, None, step),) * len(shape)
    ]


SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=5)


@given(SHAPES.flatmap(lambda shape: st.tuples(tensors(shape), tensors(shape))))
def test_elementwise_results_lie_as_real_ones_do(pair):
    assert significant(inferred(aten.add.Tensor, *pair)) == significant(spec_of(torch.add(*pair)))
    assert significant(inferred(aten.clone.default, pair[0])) == significant(spec_of(pair[0].clone()))
    for scalar in (1, 1.0):
        assert inferred(aten.mul.Tensor, pair[0], scalar).dtype == (pair[0] * scalar).dtype


@given(st.lists(st.integers(1, 3), min_size=4, max_size=4).flatmap(tensors))
def test_the_suggested_layout_is_pytorchs(x):
    real = torch.ops.aten.is_strides_like_format(x, torch.channels_last)
    assert spec_of(x).suggests_channels_last() == real


@given(*[st.integers(1, 3)] * 4, st.integers(0, 2), st.booleans(), st.sampled_from([None, 0, 1]))
def test_convolutions_match_real_ones(kernel, stride, dilation, groups, padding, transposed, channels_last):
    pair = [torch.rand(2, 2 * groups, 9, 11), torch.rand(2 * groups, 2, kernel, kernel)]
    if channels_last is not None:
        pair[channels_last] = pair[channels_last].to(memory_format=torch.channels_last)
    args = *pair, None, [stride], [padding], [dilation], transposed, [0], groups
    result = inferred(aten.convolution.default, *args)
    assert result.shape == aten.convolution(*args).shape
    assert result.is_dense(channels_last is not None)


def test_tensors_that_cannot_be_broadcast_are_refused():
    with pytest.raises(RuntimeError):
        inferred(aten.add.Tensor, torch.rand(2), torch.rand(3))
