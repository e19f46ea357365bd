"""What all optimizers share: parameter groups, state, master weights, and saving them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pyconv._bindings.arrays import to_device
from pyconv._bindings.calls import functor
from pyconv._skipping import Coefficients, Skipper
from pyconv.functional import Array
from pyconv.nn._arrays import assign, device_of, host_copy, real_view, wide_type, zeros
from pyconv.nn._loss_scale import LossScale
from pyconv.nn._parameter import Block, Parameter, by_block, zero_gradients
from pyconv.nn._scalars import place_of, placed
from pyconv.nn._state import PreparedLoad, UnmatchedKeys, checked_copy, match_keys

Group: TypeAlias = dict[str, Any]
Parameters: TypeAlias = Iterable[Parameter] | Iterable[Group]

_MASTER = "master"
# The relative and absolute error of rounding to each 16-bit type.
_ROUNDING = {"float16": (2.0**-11, 2.0**-25), "bfloat16": (2.0**-8, 2.0**-134)}
_LARGEST = {4: float(np.finfo(np.float32).max), 8: float(np.finfo(np.float64).max)}  # by size
# PyTorch's choices among its own implementations, which mean nothing here.
_IGNORED = ("foreach", "fused", "capturable", "differentiable", "initial_lr", "param_names")
# Settings that a state from an earlier PyTorch lacks.
_OPTIONAL = ("maximize", "decoupled_weight_decay", "grad_scale")


@dataclass
class _State:
    """A parameter's counts of updates, and its wide arrays by name."""

    step: int = 0  # with those that were skipped
    # How many were: a scalar on the device, which parameters that are updated together share.
    skipped: Array = None
    arrays: dict[str, Array] = field(default_factory=dict)
    placed_for: Array = None  # a value with whose type and device the arrays are known to agree


class _Target(NamedTuple):
    """What one launch updates: a parameter, or a block of them with the same counts."""

    owner: Parameter | Block
    members: list[Parameter]
    arrays: dict[str, Array]
    group: Group


class Optimizer:
    """The base of `SGD`, `Adam` and `AdamW`.

    `param_groups` is a list of dicts, each with its "params" and its settings, which may be changed
    between steps.
    """

    _loss_scale: LossScale | None = None
    # Each group's learning rate over the first's, kept while they are all set to 0.
    _lr_ratios: list[float] | None = None

    def __init__(self, params: Parameters, defaults: Group, ignored: Mapping[str, Any]) -> None:
        name = type(self).__name__
        if not isinstance(params, Iterable):
            raise TypeError(
                f"{name}: params is a {type(params).__name__}; give a model's parameters()"
            )
        given: list[Any] = _ordered(name, params)
        if not given:
            raise ValueError(f"{name}: params is empty; give a model's parameters()")
        if isinstance(defaults["grad_scale"], LossScale):
            self._loss_scale, defaults = defaults["grad_scale"], defaults | {"grad_scale": 1}
        self.param_groups: list[Group] = []
        self._setting_names = tuple(defaults)
        self._group_of: dict[Parameter, Group] = {}
        for entry in given if isinstance(given[0], dict) else [{"params": given}]:
            for key in (*entry, *ignored):
                if key not in ("params", "name", *defaults, *_IGNORED):
                    raise TypeError(
                        f"{name}: there is no setting {key!r}; choose from {[*defaults]}"
                    )
            members = entry["params"]
            members = [members] if isinstance(members, Parameter) else _ordered(name, members)
            group = {**defaults, **entry, "params": members}
            self._check(name, group)
            self.param_groups.append(group)
            for parameter in members:
                if not isinstance(parameter, Parameter):
                    raise TypeError(
                        f"{name}: params has a {type(parameter).__name__}; give Parameters"
                    )
                if parameter in self._group_of:
                    raise ValueError(f"{name}: params has {parameter} twice; give it once")
                self._group_of[parameter] = group
        self._states = {parameter: _State() for parameter in self._group_of}
        # The arrays of which a whole block's states are views.
        self._joined: dict[Block, dict[str, Array]] = {}
        self._skipper = Skipper()
        self._updated: set[Parameter] = set()  # by `update`, in a step that has not yet ended

    def _check(self, subject: str, group: Group) -> None:
        """Raises for a setting that is out of range."""
        for key in ("lr", "weight_decay", "momentum", "eps"):
            if key in self._setting_names and not group[key] >= 0:
                raise ValueError(f"{subject}: {key} is {group[key]}; it must be at least 0")
        scale = group["grad_scale"]
        if isinstance(scale, LossScale):
            raise TypeError(f"{subject}: a group has a LossScale; give it to the whole optimizer")
        if not 0 < scale < math.inf:
            raise ValueError(f"{subject}: grad_scale is {scale}; it must be finite and above 0")

    def _array_names(self, group: Group) -> tuple[str, ...]:
        """The state that `_apply` takes after the weight."""
        raise NotImplementedError

    def _largest_gradient(self, group: Group, largest_number: float) -> float:
        """The size beyond which a gradient could overflow the state."""
        raise NotImplementedError

    def _apply(self, group: Group, step: Coefficients, grad: Array, *state: Array) -> None:
        """Updates a wide weight and the arrays that follow it."""
        raise NotImplementedError

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it changes the other groups' in proportion."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, lr: float) -> None:
        name, rates = type(self).__name__, [float(group["lr"]) for group in self.param_groups]
        self._check(name, self.param_groups[0] | {"lr": lr})
        if rates[0]:
            ratios = [rate / rates[0] for rate in rates]
        elif any(rates):
            raise ValueError(
                f"{name}.lr: the groups have the rates {rates}, which are no multiples of the "
                'first; set the "lr" of each of param_groups'
            )
        else:
            ratios = self._lr_ratios or [1] * len(rates)
        for group, ratio in zip(self.param_groups, ratios, strict=True):
            group["lr"] = lr * ratio
        self._lr_ratios = ratios if lr == 0 and set(ratios) != {1} else None

    @property
    def grad_scale(self) -> float | LossScale:
        """What the gradients are divided by: the `grad_scale` that the loss was given."""
        return self._loss_scale or float(self.param_groups[0]["grad_scale"])

    @grad_scale.setter
    def grad_scale(self, grad_scale: float | LossScale) -> None:
        dynamic = grad_scale if isinstance(grad_scale, LossScale) else None
        for group in self.param_groups:
            setting = {"grad_scale": 1 if dynamic else grad_scale}
            self._check(type(self).__name__, group | setting)
            group.update(setting)
        self._loss_scale = dynamic

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped, wholly or in part. On a GPU, reading it waits."""
        self._end_updates()
        return self._skipper.skipped_steps

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_setting_names", ()) and not hasattr(type(self), name):
            raise AttributeError(
                f"{type(self).__name__}: {name} belongs to each group; "
                f'set group["{name}"] for each of param_groups'
            )
        super().__setattr__(name, value)

    def zero_grad(self) -> None:
        """Clears every parameter's gradient."""
        self._end_updates()
        zero_gradients(self._states)

    def update(self, parameter: Parameter) -> None:
        """Takes one step for one parameter, unless its gradient is not finite.

        As backward's callback, it replaces `step`.
        """
        if parameter not in self._states:
            raise ValueError(
                f"{type(self).__name__}.update: {parameter} is not among its params; "
                "add it to them, or set its trainable to False"
            )
        if parameter._is_stepped:
            if parameter in self._updated:
                self._end_updates()
            self._updated.add(parameter)
            target = self._target(parameter, self._group_of[parameter])
            self._inspect([parameter], [target.group])
            self._advance([target])
            if len(self._updated) == len(self._states):
                self._end_updates()

    def step(self) -> None:
        """Takes one step for every trainable parameter, or none if any gradient is not finite."""
        self._end_updates()
        targets, joined = [], {}
        for group in self.param_groups:
            for block, members in by_block([p for p in group["params"] if p._is_stepped]):
                states = map(self._states.__getitem__, members)
                if block and len({(state.step, id(state.skipped)) for state in states}) == 1:
                    joined[block] = self._joined_arrays(block, members, group)
                    targets.append(_Target(block, members, joined[block], group))
                else:
                    targets += [self._target(parameter, group) for parameter in members]
        self._joined = joined
        if not targets:
            return

        # A block is inspected in one launch even if several groups share it.
        owners: list[Parameter | Block] = [*joined]
        if len(joined) < len(targets):
            loose = (target.owner for target in targets if isinstance(target.owner, Parameter))
            for block, members in by_block(loose):
                owners += [block] if block else members
        self._inspect(owners, self.param_groups)
        self._advance(targets)
        self._skipper.end_step(self._loss_scale is not None)

    def _end_updates(self) -> None:
        """Counts the calls of `update` so far as one step."""
        if self._updated:
            self._updated.clear()
            self._skipper.end_step(self._loss_scale is not None)

    def _target(self, parameter: Parameter, group: Group) -> _Target:
        return _Target(parameter, [parameter], self._placed_arrays(parameter, group), group)

    def _inspect(self, owners: list[Parameter | Block], groups: list[Group]) -> None:
        """Looks in their gradients for a value that one of the groups could not take."""
        scale, previous = self._loss_scale._least if self._loss_scale else 1, None
        for index, owner in enumerate(owners):
            grad = real_view(owner.grad)
            if (place := place_of(grad)) != previous:
                previous = place
                limit = largest = _LARGEST[place[1].itemsize]
                for group in groups:
                    own = self._largest_gradient(group, largest) * group["grad_scale"] * scale
                    limit = min(limit, own)
            self._skipper.inspect(grad, place, limit, is_first=index == 0)

    def _advance(self, targets: list[_Target]) -> None:
        """Updates the targets, unless the gradients that were just inspected overflowed."""
        previous = None
        for owner, members, arrays, group in targets:
            value, master = owner.value, arrays.get(_MASTER)
            weight, others = value if master is None else master, self._array_names(group)
            operands = [owner.grad, weight, *[arrays[name] for name in others]]
            if value.dtype.kind == "c":
                operands = [real_view(array) for array in operands]
            first, place = self._states[members[0]], place_of(operands[0])
            number = first.step + 1
            if (key := (number, id(first.skipped), id(group), place)) != previous:
                factor = (-1 if group["maximize"] else 1) / group["grad_scale"]
                previous, betas = key, group.get("betas", (0, 0))
                skipped, coefficients = self._skipper.decide(
                    place, number, first.skipped, factor, betas, self._loss_scale
                )
            if master is not None:
                functor("refresh_master", (value, master), (master,), _ROUNDING[value.dtype.name])
            self._apply(group, coefficients, *operands)
            if master is not None:
                functor("round_master", (value, master), (value,))
            for parameter in members:
                own = self._states[parameter]
                own.step, own.skipped = number, skipped
                parameter._version += 1

    def _names_for(self, value: Array, group: Group) -> tuple[str, ...]:
        names = self._array_names(group)
        return (*names, _MASTER) if value.dtype.itemsize == 2 else names

    def _placed_arrays(self, parameter: Parameter, group: Group) -> dict[str, Array]:
        """A parameter's state: made at first use, and following it to a new type or device."""
        state, value = self._states[parameter], parameter.value
        names = self._names_for(value, group)
        if state.placed_for is not value or names != tuple(state.arrays):
            place, old = place_of(value), state.arrays
            # A new master takes up the value when it is refreshed.
            state.arrays = {
                name: placed(old[name], place) if name in old else zeros(value, place[1])
                for name in names
            }
            state.placed_for = value
            self._joined.clear()
        return state.arrays

    def _joined_arrays(
        self, block: Block, members: list[Parameter], group: Group
    ) -> dict[str, Array]:
        """The members' states, laid out like their block."""
        names = self._names_for(block.value, group)
        arrays = self._joined.get(block)
        if arrays is None or names != tuple(arrays):
            arrays = {name: zeros(block.value, wide_type(block.value)) for name in names}
            for name, flat in arrays.items():
                views = block.split(flat)
                for parameter in members:
                    assert parameter._home
                    own, view = self._placed_arrays(parameter, group), views[parameter._home[1]]
                    assign(view, own[name])
                    own[name] = view
        return arrays

    def state_dict(self) -> dict[str, Any]:
        """The settings and NumPy copies of the state, laid out as PyTorch's optimizers do.

        "skipped_steps", "loss_scale" and "lr_ratios" are there too, once there are any.
        """
        return self._nested(host_copy)

    def load_state_dict(self, d: Mapping[str, Any]) -> None:
        """Takes what `state_dict` returned, here or in PyTorch. An error changes nothing."""
        subject = f"{type(self).__name__}.load_state_dict"
        match_keys(subject, d.keys() & {"state", "param_groups"}, ("state", "param_groups"), True)
        self._prepare_load(subject, self._flattened(d), strict=True).commit()

    def _nested(self, convert: Callable[[Array], Array]) -> dict[str, Any]:
        numbers = {parameter: number for number, parameter in enumerate(self._states)}
        states = {}
        for number, state in enumerate(self._states.values()):
            if step := state.step - (0 if state.skipped is None else int(float(state.skipped))):
                states[number] = {"step": step} | {k: convert(v) for k, v in state.arrays.items()}
        groups = [
            {key: group[key] for key in self._setting_names}
            | {"params": [numbers[parameter] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        extras = {
            "skipped_steps": self.skipped_steps,
            "loss_scale": self._loss_scale and self._loss_scale._state(),
            "lr_ratios": self._lr_ratios,
        }
        return {"state": states, "param_groups": groups} | {k: v for k, v in extras.items() if v}

    def _flattened(self, nested: Mapping[str, Any]) -> dict[str, Array]:
        flat = {k: v for k, v in nested.items() if k not in ("state", "param_groups", "loss_scale")}
        flat |= {f"loss_scale.{k}": v for k, v in nested.get("loss_scale", {}).items()}
        for number, state in nested["state"].items():
            flat |= {f"state.{number}.{k}": v for k, v in state.items() if v is not None}
        known = "params", *self._setting_names  # PyTorch's schedulers add keys of their own
        for number, group in enumerate(nested["param_groups"]):
            flat |= {f"param_groups.{number}.{k}": v for k, v in group.items() if k in known}
        return flat

    def _arrays(self) -> dict[str, Array]:
        """The state itself, not a copy."""
        return self._flattened(self._nested(lambda array: array))

    def _prepare_load(self, subject: str, flat: Mapping[str, Array], strict: bool) -> PreparedLoad:
        """Checks and converts a flattened state."""
        if not strict and not any(key.startswith("param_groups.") for key in flat):
            return PreparedLoad(UnmatchedKeys([*self._arrays()], [*flat]), lambda: None)
        used = []

        def read(key: str, shape: tuple[int, ...], dtype: Any) -> Any:
            used.append(key)
            match_keys(subject, {key} & flat.keys(), (key,), strict=True)
            return checked_copy(subject, key, flat[key], shape, dtype)

        def read_like(key: str, model: Any) -> Any:
            """A setting, as the same kind of Python value as `model`."""
            value = read(key, np.shape(model), bool if isinstance(model, bool) else float).tolist()
            return tuple(value) if isinstance(value, list) else value

        settings = []
        states: dict[Parameter, _State] = {}
        for index, group in enumerate(self.param_groups):
            read(f"param_groups.{index}.params", (len(group["params"]),), np.int64)
            loaded = {name: group[name] for name in self._setting_names}
            for name in loaded:
                if (key := f"param_groups.{index}.{name}") in flat or name not in _OPTIONAL:
                    loaded[name] = read_like(key, group[name])
            if self._loss_scale:  # which takes the place of a fixed scale in the state
                loaded["grad_scale"] = group["grad_scale"]
            self._check(subject, loaded)
            settings.append(loaded)

            for parameter in group["params"]:
                prefix, value = f"state.{len(states)}.", parameter.value
                state = states[parameter] = _State()
                names = self._array_names(loaded)
                if not any(prefix + name in flat for name in ("step", *names)):
                    continue
                # PyTorch's SGD keeps no count: it matters only that the first step is past.
                has_count = prefix + "step" in flat or names != ("momentum_buffer",)
                state.step = int(read(prefix + "step", (), np.int64)) if has_count else 1
                for name in names + (_MASTER,) * (prefix + _MASTER in flat):
                    array = read(prefix + name, value.shape, wide_type(value))
                    state.arrays[name] = to_device(array, device_of(value))

        skipped = int(read_like("skipped_steps", 0)) if "skipped_steps" in flat else 0
        ratios = [*read_like("lr_ratios", [0] * len(settings))] if "lr_ratios" in flat else None
        scale = {}
        if "loss_scale.value" in flat:
            if not self._loss_scale:
                raise ValueError(
                    f"{subject}: the state has a dynamic loss scale; give the optimizer and the "
                    "loss a LossScale as their grad_scale"
                )
            scale = {name: read_like(f"loss_scale.{name}", 0) for name in self._loss_scale._state()}

        def commit() -> None:
            for group, loaded in zip(self.param_groups, settings, strict=True):
                group.update(loaded)
            self._states, self._joined, self._lr_ratios = states, {}, ratios
            self._skipper, self._updated = Skipper(skipped), set()
            if self._loss_scale and scale:
                self._loss_scale._restore(**scale)

        return PreparedLoad(match_keys(subject, flat, dict.fromkeys(used), strict), commit)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_joined": {}}  # copies of views no longer share their memory

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_skipper": Skipper(), "_updated": set()} | state)  # 0.1 had neither


def _ordered(subject: str, parameters: Iterable[Any]) -> list[Any]:
    if isinstance(parameters, set | frozenset):
        raise TypeError(
            f"{subject}: params is a set, whose order changes from run to run and would scramble "
            "a loaded state; give a list"
        )
    return list(parameters)
