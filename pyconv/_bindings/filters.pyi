from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])
_Arguments = ParamSpec("_Arguments")

def filter(
    f: Any, x: Any, w: Any, out: Any, dtype: object, algorithm: str | None, stream: object, /
) -> Any: ...
def remembered(function: _Function) -> _Function: ...
def repeatable(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]: ...
