"""The low-pass filter that `signal.resample_poly` designs, and the windows that shape it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


def _cosines(coefficients: list[float], t: Floats) -> Any:
    return sum(c * np.cos(k * np.pi * t) for k, c in enumerate(coefficients))


def _tukey(t: Floats, alpha: float = 0.5) -> Any:
    if alpha <= 0:
        return np.ones_like(t)
    return np.sin(np.pi / 2 * np.minimum((1 - abs(t)) / min(alpha, 1), 1)) ** 2


def _parzen(t: Floats) -> Any:
    r = abs(t) * (len(t) - 1) / len(t)
    return np.where(r <= 0.5, 1 - 6 * r**2 * (1 - r), 2 * (1 - r) ** 3)


def _offsets(t: Floats) -> Floats:
    """From the middle, in taps."""
    return t * (len(t) - 1) / 2


def _exponential(t: Floats, center: float | None = None, tau: float = 1) -> Any:
    if center is not None and len(t) % 2:
        raise ValueError("only a periodic exponential window can have a center")
    return np.exp(-abs(_offsets(t) if center is None else np.arange(len(t)) - center) / tau)


def _chebyshev(t: Floats, decibels: float) -> Any:
    """Its spectrum is a Chebyshev polynomial."""
    order, angles = len(t) - 1, np.pi * np.arange(len(t)) / len(t)
    scale = np.cosh(np.arccosh(10 ** (abs(decibels) / 20)) / order)
    return np.fft.fft(np.cos(order * np.arccos(scale * np.cos(angles) + 0j)).real
                      * np.exp(1j * order * angles)).real  # fmt: skip


def _taylor(t: Floats, lobes: int = 4, decibels: float = 30, _norm: bool = True) -> Any:
    """It moves the first zeros of a sinc's spectrum, to level the lobes between them."""
    a, numbers = np.arccosh(10 ** (decibels / 20)) / np.pi, np.arange(1, lobes)
    zeros = lobes * np.hypot(a, numbers - 0.5) / np.hypot(a, lobes - 0.5)
    terms = [
        -((-1) ** m) * np.prod(1 - (m / zeros) ** 2) / np.prod(1 - (m / numbers[numbers != m]) ** 2)
        for m in numbers
    ]
    return _cosines([1, *terms], 2 * _offsets(t) / len(t))


def _slepian(t: Floats, bandwidth: float) -> Any:
    """The top eigenvector of a tridiagonal matrix. It is smooth, so a few polynomials span it."""
    n = len(t)
    if not 0 < bandwidth < n / 2:
        raise ValueError(f"a dpss window's NW is {bandwidth}; it must lie between 0 and {n / 2}")
    degree = min(n - 1, int(4 * bandwidth) + 40)
    basis = np.linalg.qr(np.polynomial.chebyshev.chebvander(t, degree)).Q
    diagonal, steps = _offsets(t) ** 2 * np.cos(2 * np.pi * bandwidth / n), np.arange(1, n)
    beside = basis[1:].T * (steps * (n - steps) / 2) @ basis[:-1]
    return basis @ np.linalg.eigh(basis.T * diagonal @ basis + beside + beside.T)[1][:, -1]


# Under each of SciPy's names: a function of positions t, evenly spaced from -1 to 1, and of the
# window's parameters. Its scale does not matter.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "barthann brthan bth": lambda t: 0.62 - 0.24 * abs(t) + 0.38 * np.cos(np.pi * t),
    "bartlett bart brt": lambda t: 1 - abs(t),
    "blackman black blk": partial(_cosines, [0.42, 0.5, 0.08]),
    "blackmanharris blackharr bkh": partial(_cosines, [0.35875, 0.48829, 0.14128, 0.01168]),
    "bohman bman bmn": lambda t: (1 - abs(t)) * np.cos(np.pi * t) + np.sin(np.pi * abs(t)) / np.pi,
    "boxcar box ones rect rectangular": lambda t: np.ones_like(t),
    "chebwin cheb": _chebyshev,
    "cosine halfcosine": lambda t: np.cos(np.pi / 2 * t * (len(t) - 1) / len(t)),
    "dpss": _slepian,
    "exponential poisson": _exponential,
    "flattop flat flt": partial(
        _cosines, [0.21557895, 0.41663158, 0.277263158, 0.083578947, 0.006947368]
    ),
    "gaussian gauss gss": lambda t, std: np.exp(-0.5 * (_offsets(t) / std) ** 2),
    "general_gaussian general_gauss ggs": lambda t, power, std: np.exp(
        -0.5 * abs(_offsets(t) / std) ** (2 * power)
    ),
    "general_hamming": lambda t, alpha: _cosines([alpha, 1 - alpha], t),
    "hamming hamm ham": partial(_cosines, [0.54, 0.46]),
    "hann han": partial(_cosines, [0.5, 0.5]),
    "kaiser ksr": lambda t, beta: np.i0(beta * np.sqrt(1 - t**2)),
    "lanczos sinc": lambda t: np.sinc(t),
    "nuttall nutl nut": partial(_cosines, [0.3635819, 0.4891775, 0.1365995, 0.0106411]),
    "parzen parz par": _parzen,
    "taylor taylorwin": _taylor,
    "triang triangle tri": lambda t: 1 - abs(t) * (len(t) - 1) / (len(t) + len(t) % 2),
    "tukey tuk": _tukey,
}
_WINDOWS = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}


def low_pass(rate: int, window: Any) -> Floats:
    """A sinc with ten zeros on each side, `rate` taps apart, under a window. The taps sum to 1.

    `window` is a name, a tuple of a name and parameters, or the beta of a Kaiser window.
    """
    if not isinstance(window, str | tuple):
        window = ("kaiser", window)
    name, *parameters = (window,) if isinstance(window, str) else window
    name = str(name).replace(" ", "_")
    is_periodic = name.endswith("_periodic")  # which is one tap longer, and lacks its last
    formula = _WINDOWS.get(name.removesuffix("_periodic" if is_periodic else "_symmetric"))
    if formula is None:
        names = ", ".join(names.split()[0] for names in _FORMULAS)
        raise ValueError(f"window is {window!r}; give an array of taps, or use one of {names}")
    sinc, last = np.sinc(np.arange(-10 * rate, 10 * rate + 1) / rate), 20 * rate + is_periodic
    try:
        taps: Floats = (
            sinc * formula(np.arange(-last, last + 1, 2) / last, *parameters)[: len(sinc)]
        )
    except TypeError:
        raise ValueError(f"window is {window!r}, which has the wrong parameters") from None
    return taps / float(taps.sum())
