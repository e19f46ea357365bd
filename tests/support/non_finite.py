"""Operands that hold NaN and infinities, and what sums of only the real terms make of them."""

import numpy as np


def _at_the_ends(rng, array):
    """Corner pixels and taps are the ones that meet the padding."""
    array.flat[[0, -1]] = np.inf, -np.inf
    array.flat[rng.integers(array.size, size=2)] = np.inf, np.nan


def _missing_pixels(rng, image):
    np.moveaxis(image, 1, -1)[rng.random(image[:, 0].shape) < 0.02] = np.nan


def _missing_elements(rng, image):
    image[rng.random(image.shape) < 0.003] = np.nan


def _missing_on_the_border(rng, image):
    """A channel has no NaN, or one in a corner, or a whole side of them in one sample."""
    for channel in np.moveaxis(image, 1, 0):
        sample, ends = channel[rng.integers(len(image))], rng.choice([0, -1], image.ndim - 2)
        if rng.random() < 0.3:
            sample[tuple(ends)] = np.nan
        elif rng.random() < 0.3:
            np.moveaxis(sample, rng.integers(sample.ndim), 0)[ends[0]] = np.nan


# For each name, the operands to spoil, and how.
NON_FINITE = {
    "infinite x": {"x": _at_the_ends},
    "infinite w": {"w": _at_the_ends},
    "infinite dy": {"dy": _at_the_ends},
    "missing pixels": {"x": _missing_pixels, "dy": _missing_pixels},
    "missing elements": {"x": _missing_elements, "w": _at_the_ends, "dy": _missing_elements},
    "missing on the border": {"x": _missing_on_the_border, "dy": _missing_on_the_border},
}


def sum_of_terms(bilinear, a, b):
    """`bilinear(a, b)`, which itself sees only finite numbers, so that its own zeros do no harm."""

    def any_term(*pairs):
        counts = (bilinear(1.0 * p, 1.0 * q) for p, q in pairs if p.any() and q.any())
        return sum(counts) > 0

    def any_infinity(a, b):
        return any_term(
            (a == np.inf, b > 0), (a == -np.inf, b < 0), (a > 0, b == np.inf), (a < 0, b == -np.inf)
        )

    above, below = any_infinity(a, b), any_infinity(a, -b)
    is_nan = any_term(
        (np.isnan(a), np.full(b.shape, True)),
        (np.full(a.shape, True), np.isnan(b)),
        (np.isinf(a), b == 0),
        (a == 0, np.isinf(b)),
    )
    finite = bilinear(*(np.where(np.isfinite(array), array, 0) for array in (a, b)))
    return np.select([is_nan | above & below, above, below], [np.nan, np.inf, -np.inf], finite)
