"""What a forward pass keeps for the backward pass, and when the callback fires.

Every layer's `forward` and `backward` are wrapped by the functions here. An outermost forward
starts a tape, on which each layer has a stack with a frame for each time that it ran; its backward
pops one. There is no graph: the order of unwinding is the order of the `backward` calls. What a
layer runs through `super()` has a stack of its own, as a child would.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from pyconv.nn._parameter import Parameter

if TYPE_CHECKING:
    from pyconv.nn._layer import Layer

Callback: TypeAlias = Callable[[Parameter], object]
Method: TypeAlias = Callable[..., Any]
# The output's shape if it is an array, and what the layer saved.
Frame: TypeAlias = tuple[tuple[int, ...] | None, tuple[Any, ...]]
# Names a stack: a layer's `id`, and the class whose two methods use it.
Key: TypeAlias = tuple[int, type | None]


class Tape:
    """Layers are known by `id`, so that dropping a model frees its activations at once."""

    def __init__(self, root: "Layer") -> None:
        self.root = id(root)
        self.stacks: dict[Key, list[Frame]] = {}


class Watcher:
    """Calls back with each trainable parameter of a tree, once its layers are all unwound."""

    def __init__(self, root: "Layer", callback: Callback) -> None:
        self.callback = callback
        self.waiting: dict[Parameter, list[Key]] = {}
        self.owned: dict[Key, list[Parameter]] = {}
        for _, layer, member in root._walk():
            if isinstance(member, Parameter) and member.trainable:
                key = id(layer), layer._implementer
                self.waiting.setdefault(member, []).append(key)
                self.owned.setdefault(key, []).append(member)

    def unwound(self, key: Key, tape: Tape) -> None:
        for parameter in self.owned.get(key, ()):
            if parameter in self.waiting and not any(map(tape.stacks.get, self.waiting[parameter])):
                del self.waiting[parameter]
                self.callback(parameter)

    def finish(self) -> None:
        """Reports the parameters that this pass did not reach."""
        for parameter in self.waiting:
            self.callback(parameter)


class Running(threading.local):
    """The pass that this thread is inside."""

    tape: Tape | None = None
    saved: tuple[Any, ...] = ()  # by the innermost layer
    watchers: tuple[Watcher, ...] = ()


running = Running()


def last_saved(layer: "Layer") -> tuple[Any, ...]:
    """What a layer that has just run inside another one saved; nothing unless it records."""
    assert running.tape is not None
    return running.tape.stacks[id(layer), layer._implementer][-1][1] if layer._records else ()


def recording(method: Method, owner: type) -> Method:
    """Wraps a `forward`."""

    @functools.wraps(method)
    def forward(self: "Layer", *inputs: Any, **keywords: Any) -> Any:
        outer_tape, outer_saved = running.tape, running.saved
        if outer_tape is None and self._tape and self._tape.root == id(self):
            self._tape.stacks.clear()
        self._tape = running.tape = tape = outer_tape or Tape(self)
        running.saved = ()
        try:
            output = method(self, *inputs, **keywords)
            stack = tape.stacks.setdefault((id(self), owner), [])
            if self._records:
                stack.append((getattr(output, "shape", None), running.saved))
            return output
        finally:
            running.tape, running.saved = outer_tape, outer_saved

    return forward


def unwinding(method: Method, owner: type) -> Method:
    """Wraps a `backward`, which need not take the callback itself."""
    takes_callback = "callback" in inspect.signature(method).parameters

    @functools.wraps(method)
    def backward(self: "Layer", dy: Any, callback: Callback | None = None, **hints: Any) -> Any:
        key = id(self), owner
        outer = outer_tape, _, watchers = running.tape, running.saved, running.watchers
        tape = outer_tape if outer_tape and key in outer_tape.stacks else self._tape
        if tape is None or not (stack := tape.stacks.get(key)):
            raise RuntimeError(
                f"{type(self).__name__}.backward: nothing is recorded. Each backward needs a "
                "forward of its own, run after train() or eval(record=True)"
            )
        shape = stack[-1][0]
        if shape is not None and getattr(dy, "shape", shape) != shape:
            raise ValueError(
                f"{type(self).__name__}.backward: dy has shape {tuple(dy.shape)}; "
                f"it must be {tuple(shape)}, like the output of forward"
            )
        own = None
        if callback is not None and all(callback != watcher.callback for watcher in watchers):
            own = Watcher(self, callback)
            running.watchers = watchers = (*watchers, own)
        if takes_callback:
            hints["callback"] = callback
        running.tape, running.saved = tape, stack[-1][1]
        try:
            dx = method(self, dy, **hints)
        finally:
            running.tape, running.saved, running.watchers = outer
        stack.pop()
        for watcher in watchers:
            watcher.unwound(key, tape)
        if own:
            own.finish()
        return dx

    return backward
