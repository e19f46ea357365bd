"""Arrays known only through DLPack, `__cuda_array_interface__` or `__array__`; and pickles."""

import ctypes
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import pyconv
from support import FLOAT32, assert_equal, put

# Offsets in a DLManagedTensorVersioned.
MAJOR_VERSION, FLAGS, LANES = (0, ctypes.c_uint32), (24, ctypes.c_uint64), (54, ctypes.c_uint16)


class Producer:
    """Exports `array`, or a copy of it, with some fields of the capsule changed."""

    def __init__(self, array, changes=(), copies=False):
        self.array, self.changes, self.copies = array, dict(changes), copies

    def __dlpack__(self, **keywords):
        capsule = (self.array.copy() if self.copies else self.array).__dlpack__(**keywords)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        for (offset, kind), value in self.changes.items():
            kind.from_address(get_pointer(capsule, b"dltensor_versioned") + offset).value = value
        return capsule


class Convertible:
    def __init__(self, convert):
        self.convert = convert

    def __array__(self, dtype=None, copy=None):
        return self.convert()


def test_an_out_that_is_exported_in_place_is_written():
    for wrap in Producer, memoryview, lambda array: Convertible(array.view):
        out = np.zeros(3)
        pyconv.add(np.ones(3), 1, out=wrap(out))
        assert_equal(out, [2, 2, 2])


def test_an_array_that_is_exported_as_a_copy_is_read_but_is_no_out():
    array = np.ones(3)
    copies = Producer(array, {FLAGS: 2}), Producer(array, copies=True), Convertible(array.copy)
    for copy in copies:
        assert_equal(pyconv.add(copy, 1), [2, 2, 2])
        with pytest.raises(ValueError, match=r"add: out .*copy"):
            pyconv.add(np.ones(3), 1, out=copy)


@pytest.mark.parametrize(("field", "word"), [(MAJOR_VERSION, "version 2"), (LANES, "2 lanes")])
def test_what_dlpack_can_say_but_pyconv_cannot_read_is_refused(field, word):
    x = np.ones(4)
    pyconv.add(Producer(x), x)  # whose plan must not serve the next call
    with pytest.raises(TypeError, match=f"add: x has {word}"):
        pyconv.add(Producer(x, {field: 2}), x)
    with pytest.raises(TypeError, match=word):
        pyconv.to_device(Producer(x, {field: 2}), "cpu")


def test_a_mask_is_never_dropped():
    interface = {"version": 3, "shape": (2,), "typestr": "<f4", "data": (0, False)}
    masked = SimpleNamespace(__cuda_array_interface__=interface | {"mask": object()})
    for array in masked, Convertible(lambda: np.ma.masked_equal([1.0, 2.0], 2)):
        with pytest.raises(TypeError, match=r"multiply: x .*mask"):
            pyconv.multiply(array, 2)


def test_a_forward_mode_tangent_is_never_dropped(torch, device):
    x, forward_ad = torch.ones(3, device=device), torch.autograd.forward_ad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone(), x.clone())
        for operands, out in [((x, dual), None), ((x, x), dual)]:
            with pytest.raises(TypeError, match="tangent"):
                pyconv.multiply(*operands, out=out)
        assert pyconv.multiply(dual.detach(), 2).tolist() == [2, 2, 2]


@pytest.mark.parametrize("other", [">f8", "<f8"])
def test_byte_swapped_outputs_may_not_overlap(other):
    x, memory = np.ones(4), np.zeros(8, ">f8")
    for pair in (memory[:4], memory.view(other)[2:6]), (memory.view(other)[:4], memory[:4]):
        with pytest.raises(ValueError, match="overlap"):
            pyconv.multiply_backward(x, 2 * x, 3 * x, out=pair)
    with pytest.raises(ValueError, match="share memory"):
        pyconv.add(x, x, out=np.lib.stride_tricks.as_strided(memory, (4,), (0,)))
    pyconv.multiply_backward(x, 2 * x, 3 * x, out=(memory[::2], memory.view(other)[1::2]))
    assert (memory[::2].tolist(), memory.view(other)[1::2].tolist()) == ([3] * 4, [2] * 4)


def test_unaligned_outputs_may_not_overlap():
    x, memory = np.ones(4), np.zeros(80, np.uint8)

    def view(offset, stride):
        return np.ndarray(4, np.float64, memory, offset, stride)

    with pytest.raises(ValueError, match="share memory"):
        pyconv.add(x, x, out=view(1, 7))
    with pytest.raises(ValueError, match="overlap"):
        pyconv.multiply_backward(x, 2 * x, 3 * x, out=(view(1, 17), view(8, 17)))
    pyconv.multiply_backward(x, 2 * x, 3 * x, out=(view(1, 17), view(9, 17)))
    assert (view(1, 17).tolist(), view(9, 17).tolist()) == ([3] * 4, [2] * 4)


@pytest.mark.parametrize("workspace_mb", [0, 1])
@pytest.mark.parametrize("filler", ["u1", "f4"])
def test_complex_fields_of_packed_records(filler, workspace_mb):
    """With the wider filler they are aligned for NumPy, but step by one and a half elements."""
    rng = np.random.default_rng(0)

    def field(*shape):
        values = np.zeros(shape, [("filler", filler), ("value", "c8")])["value"]
        values[...] = rng.integers(-3, 4, shape) + 1j * rng.integers(-3, 4, shape)
        return values

    x, w, y = field(2, 3, 9), field(4, 3, 2), field(2, 4, 8)
    fused = {"bias": field(4), "scale": field(4), "residual": field(2, 4, 8)}
    want = pyconv.conv(x.copy(), w.copy(), **{name: a.copy() for name, a in fused.items()})
    pyconv.conv(x, w, out=y, workspace_mb=workspace_mb, **fused)
    np.testing.assert_array_equal(y, want)
    gradients = field(2, 3, 9), field(4, 3, 2), field(4)
    pyconv.conv_backward(
        y, x, w, needs=("x", "w", "bias"), out=gradients, workspace_mb=workspace_mb
    )
    wanted = pyconv.conv_backward(want, x.copy(), w.copy(), needs=("x", "w", "bias"))
    for got, right in zip(gradients, wanted, strict=True):
        np.testing.assert_array_equal(got, right)
    factor = field()
    np.testing.assert_array_equal(pyconv.multiply(x, factor), x * factor)


def test_a_device_array_pickled_by_version_0_1_opens(device):
    values = np.arange(3, dtype=FLOAT32)
    arguments = pickle.dumps((values, "cuda:0" if device == "cuda" else "cpu"), protocol=0)
    array = pickle.loads(b"cpyconv._array\nto_device\n" + arguments[:-1] + b"R.")
    assert type(array) is type(put(values, device))
    assert_equal(array, values)


def test_new_pickles_name_only_public_functions(device):
    assert b"pyconv._" not in pickle.dumps(pyconv.to_device)
    assert_equal(pickle.loads(pickle.dumps(put([1, 2], device, FLOAT32))), [1, 2])
