"""What is particular to PyTorch's tensors: views, autograd's bookkeeping and its allocator."""

import gc

import numpy as np
import pytest

import pyconv
from support import assert_equal, integers, reference, seeded
from support.operations import OPERATIONS, each_operation, listed

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def values(tensor):
    return tensor.cpu().double().numpy()


def test_tensor_views_in_and_out(torch, device):
    def transposed(array):
        return torch.tensor(array.T.copy(), device=device).permute(*range(array.ndim)[::-1])

    for operation in OPERATIONS:
        outputs = [transposed(np.full(want.shape, np.nan)) for want in operation.right()]
        results = operation(*map(transposed, operation.operands()), out=operation.out(outputs))
        assert all(r is output for r, output in zip(listed(results), outputs, strict=True))
        operation.check(tuple(map(values, outputs)))


def test_expanded_and_lazily_negated_tensors(torch, device):
    x = torch.tensor([1.0, 2.0], device=device)
    assert pyconv.multiply(x.expand(3, 2), 2).tolist() == [[2, 4]] * 3
    assert pyconv.multiply(torch.complex(x, x).conj().imag, 2).tolist() == [-2, -4]


def lazy_views(torch, array, device):
    """Tensors with these values, whose memory holds their negatives or conjugates."""
    tensor = torch.tensor(array, device=device)
    views = [torch._neg_view(-tensor)]
    if tensor.is_complex():
        stored = tensor.conj().resolve_conj()
        views += [stored.conj(), torch._neg_view(-stored).conj()]
    return views


@pytest.mark.parametrize("workspace_mb", [0, 0.01, 64])
@each_operation(lambda operation: "multiply" not in operation.name and operation.name != "add")
def test_lazily_negated_operands(torch, device, operation, workspace_mb):
    views = [lazy_views(torch, array, device)[0] for array in operation.operands()]
    operation.check(tuple(map(values, listed(operation(*views, workspace_mb=workspace_mb)))))


@pytest.mark.parametrize("workspace_mb", [0, 0.02, 64])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("padding", [{}, {"padding_mode": "reflect"}, {"padding_value": 2}])
def test_lazily_conjugated_operands(torch, device, groups, padding, workspace_mb):
    rng, options = seeded("conjugated"), {"padding": 1, "groups": groups} | padding
    shapes = (2, 4, 9, 8), (2, 4, 9, 8), (4, 4 // groups, 3, 3), (4,)
    dy, x, w, bias = arrays = [integers(rng, s) + 1j * integers(rng, s) for s in shapes]
    edge = (
        {"mode": "reflect"}
        if "padding_mode" in padding
        else {"constant_values": padding.get("padding_value", 0)}
    )
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], **edge)
    y = (reference.conv(padded, w, groups=groups) + 1) * bias[:, None, None] + dy
    plain = [torch.tensor(array, device=device) for array in arrays]
    gradients = pyconv.conv_backward(*plain[:3], needs=("x", "w", "bias"), **options)
    options["workspace_mb"] = workspace_mb
    for dy, x, w, bias in zip(*(lazy_views(torch, array, device) for array in arrays), strict=True):
        got = pyconv.conv(x, w, bias, scale=bias, residual=dy, **options)
        assert_equal(got.cpu().numpy(), y, "y")
        got = pyconv.conv_backward(dy, x, w, needs=("x", "w", "bias"), **options)
        assert all(map(torch.equal, got, gradients))


def test_lazily_negated_operands_of_a_norm(torch, device):
    arrays = [integers(seeded(name), shape) for name, shape in (("x", (3, 4, 5)), ("w", (4,)))]
    x, w = (lazy_views(torch, array, device)[0] for array in arrays)
    want = torch.nn.functional.group_norm(x, 2, w, w) + x
    assert torch.allclose(pyconv.group_norm(x, 2, w, w, residual=x), want)


def test_a_lazily_conjugated_tensor_is_copied_in_pieces(torch, device):
    x = torch.full((1, 1, 2**19), 1j, device=device).conj()  # of 4 MiB
    w = x.new_ones(1, 1, 2)
    assert 0 < pyconv.explain(pyconv.conv, x, w, workspace_mb=1).workspace_bytes <= 2**20
    assert (pyconv.conv(x, w, workspace_mb=1) == -2j).all()


def test_memory_format_and_indices(torch, device):
    x = torch.randn(2, 8, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    y, indices = pyconv.max_pool(x, 2, return_indices=True)
    want, want_indices = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(y, want)
    assert torch.equal(indices, want_indices)


def test_a_result_owes_nothing_to_earlier_calls_of_its_shape(torch, device):
    class Subclass(torch.Tensor):
        pass

    x = torch.randn(3, 5, 14, 6, device=device)
    with torch.inference_mode():
        first = pyconv.max_pool(x, 2)
    second = pyconv.max_pool(x, 2)
    assert first.is_inference()
    assert not second.is_inference()
    assert type(pyconv.max_pool(x.as_subclass(Subclass), 2)) is Subclass
    for other in x, x.cpu(), x.double(), x.contiguous(memory_format=torch.channels_last):
        y, want = pyconv.max_pool(other, 2), torch.nn.functional.max_pool2d(other, 2)
        assert (type(y), y.dtype, y.stride()) == (torch.Tensor, want.dtype, want.stride())
        assert torch.equal(y, want)
        assert y.untyped_storage().resizable()
        assert y.data_ptr() not in (first.data_ptr(), second.data_ptr())


def test_what_is_kept_of_past_results_is_bounded_and_holds_no_memory(torch):
    def storage_sizes():
        tensors = [entry for entry in gc.get_objects() if type(entry) is torch.Tensor]
        return [t.untyped_storage().nbytes() for t in tensors if t.shape[:2] == (1, 23)]

    for length in range(2, 1200):
        pyconv.max_pool(torch.zeros(1, 23, length), 2, stride=1)
    sizes = storage_sizes()
    assert len(sizes) <= 512
    assert not any(sizes)


def test_a_tensor_that_records_gradients_is_refused(torch, device):
    x = torch.ones(1, 1, 4, device=device, requires_grad=True)
    with pytest.raises((TypeError, ValueError), match=r"max_pool.*pyconv\.torch"):
        pyconv.max_pool(x, 2)
    assert pyconv.max_pool(x.detach(), 2).tolist() == [[[1, 1]]]


@on_gpu
def test_gpu_memory_levels_off_over_many_shapes(torch, device):
    w, reserved = torch.ones(16, 16, 3, device=device), torch.cuda.memory_reserved()
    allocated = torch.cuda.memory_allocated()
    for call in range(1500):
        pyconv.conv(torch.ones(1, 16, 256 + call % 257, device=device), w)
    assert torch.cuda.memory_allocated() <= allocated
    assert torch.cuda.memory_reserved() - reserved < 128 * 2**20


def test_autograd_notices_that_out_overwrote_a_saved_tensor(torch):
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    pyconv.multiply(saved, 2.0, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", ["float8_e4m3fn", "complex32", "int16", "bool"])
def test_a_type_that_no_operation_takes_is_named_beside_a_number(torch, device, name):
    x = torch.empty(2, dtype=getattr(torch, name), device=device)
    with pytest.raises(TypeError, match="multiply: x has type"):
        pyconv.multiply(x, 0.5)
    with pytest.raises(TypeError, match="multiply: y has type"):
        pyconv.multiply(0.5, x)


def test_a_type_that_numpy_lacks_cannot_be_moved(torch):
    with pytest.raises(TypeError, match="to_device: array has a type that NumPy lacks"):
        pyconv.to_device(torch.empty(2, dtype=torch.float8_e4m3fn), "cpu")
