"""Checkpoints, as safetensors files.

A layer's tensors have its `state_dict` keys, and an optimizer's are like "state.0.exp_avg" and
"param_groups.0.lr". In a checkpoint of a dict, each begins with its part's name and a dot.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

from pyconv import _dtypes
from pyconv.functional import Array
from pyconv.nn._arrays import host_copy
from pyconv.nn._state import match_keys

_FORMAT_VERSION = 1
# Entries of the file's own metadata, which holds only strings: the second has the other values.
_VERSION_KEY, _JSON_KEY = "pyconv.format_version", "pyconv.json"


@runtime_checkable
class _Stateful(Protocol):
    def _arrays(self) -> dict[str, Array]: ...

    def _prepare_load(
        self, subject: str, state: Mapping[str, Array], strict: bool
    ) -> Callable[[], object]: ...


_What: TypeAlias = _Stateful | Mapping[str, _Stateful]


def save(
    what: _What, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None
) -> None:
    """Writes a layer, an optimizer or a dict of them, with `metadata` that JSON can hold.

    The file is replaced in one step: however a save ends, `path` is the old file or the new one.
    """
    import safetensors.numpy

    tensors = {
        prefix + key: host_copy(array)
        for prefix, part in _parts("save", what).items()
        for key, array in part._arrays().items()
    }
    for key, array in tensors.items():
        if array.dtype.name == "complex128":
            raise TypeError(f"save: {key!r} is complex128, which safetensors lacks; use complex64")
    content = safetensors.numpy.save(tensors, _encoded(metadata or {}))
    target = Path(path).resolve()
    draft = target.with_name(f".pyconv-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                draft.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"save: {error.strerror}", os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def load(what: _What, path: str | os.PathLike[str], strict: bool = True) -> dict[str, Any]:
    """Reads a safetensors file into a layer, an optimizer or a dict of them; returns its metadata.

    After an error nothing has changed. With ``strict=False`` the file may have keys to spare, and
    lack some of a layer's or all of an optimizer's.
    """
    parts = _parts("load", what)
    subject = f"load: {os.fspath(path)}"
    tensors, metadata = _read(subject, path)
    stray = [key for key in tensors if not key.startswith(tuple(parts))]
    match_keys(subject, stray, (), strict)
    commits = []
    for prefix, part in parts.items():
        state = {key[len(prefix) :]: tensors[key] for key in tensors if key.startswith(prefix)}
        where = f"{subject}, part {prefix[:-1]!r}" if prefix else subject
        commits.append(part._prepare_load(where, state, strict))
    for commit in commits:
        commit()
    return metadata


def _parts(function: str, what: _What) -> dict[str, _Stateful]:
    """Each layer or optimizer, under the prefix of its keys."""
    if isinstance(what, Mapping):
        for name in what:
            if not isinstance(name, str) or "." in name:
                raise ValueError(f"{function}: what has the key {name!r}; give a name without dots")
    parts = {f"{k}.": part for k, part in what.items()} if isinstance(what, Mapping) else {"": what}
    for part in parts.values():
        if not isinstance(part, _Stateful):
            raise TypeError(
                f"{function}: what has a {type(part).__name__}; "
                "give a layer, an optimizer, or a dict of them"
            )
    return parts


def _encoded(metadata: Mapping[str, Any]) -> dict[str, str]:
    for key in metadata:
        if not isinstance(key, str) or key in (_VERSION_KEY, _JSON_KEY):
            raise ValueError(f"save: metadata has the key {key!r}; choose another string")
    header = {key: value for key, value in metadata.items() if isinstance(value, str)}
    if others := {key: value for key, value in metadata.items() if key not in header}:
        try:
            header[_JSON_KEY] = json.dumps(others, default=_plain)
        except TypeError as error:
            raise TypeError(f"save: metadata must be plain values: {error}") from None
    return header | {_VERSION_KEY: str(_FORMAT_VERSION)}


def _plain(value: Any) -> Any:
    """A NumPy scalar or an array with no axes, such as a loss, as a Python number."""
    if getattr(value, "shape", None) != ():
        raise TypeError(f"it has a {type(value).__name__}")
    return host_copy(value).item()


def _read(subject: str, path: str | os.PathLike[str]) -> tuple[dict[str, Array], dict[str, Any]]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata: dict[str, Any] = dict(file.metadata() or {})
            # A file from another program has no version, and is plain tensors.
            if (version := metadata.pop(_VERSION_KEY, None)) not in (None, str(_FORMAT_VERSION)):
                raise ValueError(
                    f"{subject} has format version {version}; this pyconv reads version "
                    f"{_FORMAT_VERSION}, so upgrade it"
                )
            keys = file.keys()
            if any(file.get_slice(key).get_dtype() == "BF16" for key in keys):
                _dtypes.numpy_type(_dtypes.BFLOAT16)  # teaches NumPy the type's name
            tensors = {key: file.get_tensor(key) for key in keys}
        others = json.loads(metadata.pop(_JSON_KEY, "{}"))
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{subject} is truncated, or not a safetensors file: {error}") from None
    return tensors, metadata | others
