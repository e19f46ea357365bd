"""A Cython extension that cimports pyconv. Build it with `pip install --no-build-isolation .`"""

from pyconv cimport capi

import numpy as np

capi.import_pyconv()

cdef const float[:, :, :, ::1] SOBEL = np.float32(
    [[[[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]], [[[-1, -2, -1], [0, 0, 0], [1, 2, 1]]]])


def sobel(const float[:, :, :, ::1] images not None):
    """The horizontal and vertical slopes (N, 2, H, W) of float32 images (N, 1, H, W)."""
    result = np.empty((images.shape[0], 2, images.shape[2], images.shape[3]), np.float32)
    cdef float[:, :, :, ::1] slopes = result
    cdef capi.pyconv_options options = capi.default_options()
    options.padding_rule = capi.PYCONV_PADDING_SAME
    with nogil:
        capi.conv[float](images, SOBEL, None, slopes, &options)
    return result
