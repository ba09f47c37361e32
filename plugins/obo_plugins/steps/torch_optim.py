"""Any optimizer and scheduler from ``torch.optim``."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim import lr_scheduler

import obo_framework as obo
from obo_framework import options
from obo_plugins.steps.first_order import FirstOrder
from obo_plugins.steps.torch_metrics import STEP_SIZES, unscaled
from obo_plugins.steps.torch_schedule import Playback, settings_of

#: Optimizers keep these on the CPU, so that reading them waits for no GPU, unless they are fused.
_COUNTERS = ("step", "mu_product")


def _factory_field(module: Any, base: type, default: Any) -> Any:
    """A field for a class in a module, or its name there, or a function that stands for one."""

    def check(where: str, value: Any) -> Any:
        if isinstance(value, str):
            known = [
                name
                for name, member in vars(module).items()
                if isinstance(member, type) and base in member.__mro__[1:] and name[0] != "_"
            ]
            return getattr(module, options.check_choice(where, value, tuple(sorted(known))))
        if issubclass(value, base) if isinstance(value, type) else callable(value):
            return value
        raise obo.OptionError(
            f"{where} must be a subclass of {base.__name__} (the class, not an instance) or the "
            f"name of one in {module.__name__}; received {obo.describe(value)}."
        )

    def plain(value: Any) -> Any:
        name = getattr(value, "__name__", "")
        return name if getattr(module, name, None) is value else value

    return options.checked(check, default, plain=plain)


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise obo.OptionError(f"{name} must be a dict; received {obo.describe(value)}.")
    # TOML has only lists, where optimizers expect tuples such as ``betas``.
    return {key: tuple(item) if isinstance(item, list) else item for key, item in value.items()}


def _tables(name: str, value: Any) -> dict[str, dict[str, Any]]:
    return {key: _table(f"{name}[{key!r}]", item) for key, item in _table(name, value).items()}


def _completed_rounds(completed: int) -> int:
    return completed


@attrs.frozen(init=False, kw_only=True)
class TorchOptim(FirstOrder):
    """Steps with a ``torch.optim`` optimizer, outside any compiled graph.

    Args:
        optimizer: The class, such as ``torch.optim.AdamW``, or its name.
        lr: The step size of every tensor whose group does not set one. By default the class's own.
        groups: Settings by tensor name, prefix or glob, as in ``{"*.bias": {"weight_decay": 0}}``.
            A tensor joins the first group that matches it, or else a last group of the rest.
        scheduler: A class from ``torch.optim.lr_scheduler``, its name, or a function from an
            optimizer to a scheduler. It ticks once per completed round.
        scheduler_options: The scheduler's other arguments.
        settings: The optimizer's other arguments. They may also be given as keywords.
    """

    optimizer: Any = _factory_field(torch.optim, torch.optim.Optimizer, attrs.NOTHING)
    lr: obo.Setting = options.number(options.NON_NEGATIVE)
    groups: dict[str, dict[str, Any]]
    scheduler: Any = _factory_field(lr_scheduler, lr_scheduler.LRScheduler, None)
    scheduler_options: dict[str, Any]
    settings: dict[str, Any]
    #: A schedule, so that a round finds its own number here.
    _completed: obo.Setting = attrs.field(
        init=False, repr=False, metadata={"range": options.NON_NEGATIVE}
    )
    _playback: Playback = attrs.field(factory=Playback, init=False, repr=False, eq=False)

    @_completed.default
    def _count_rounds_for_a_scheduler(self) -> Any:
        return _completed_rounds if self.scheduler else 0

    def __init__(
        self,
        optimizer: Any,
        lr: obo.Setting = None,
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        scheduler: Any = None,
        scheduler_options: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        **more_settings: Any,
    ) -> None:
        self.__attrs_init__(
            optimizer=optimizer,
            lr=1e-3 if lr is None else lr,
            groups=_tables("TorchOptim.groups", groups or {}),
            scheduler=scheduler,
            scheduler_options=_table("TorchOptim.scheduler_options", scheduler_options or {}),
            settings=_table("TorchOptim.settings", {**(settings or {}), **more_settings}),
        )
        own = obo.parameters_of(self.optimizer).get("lr")
        if lr is None and own and obo.schedules.is_number(own.default):
            object.__setattr__(self, "lr", float(own.default))
        self._refuse_what_cannot_work()

    def _refuse_what_cannot_work(self) -> None:
        if isinstance(self.lr, obo.Learned):
            raise obo.OptionError("TorchOptim's lr cannot be Learned. Use GradientDescent or Adam.")
        if self.scheduler and callable(self.lr):
            raise obo.OptionError("TorchOptim takes a scheduler or a schedule as lr, not both.")
        if self.scheduler_options and not self.scheduler:
            raise obo.OptionError("TorchOptim has scheduler_options, but no scheduler.")
        if self.scheduler is lr_scheduler.ReduceLROnPlateau:
            raise obo.OptionError("ReduceLROnPlateau needs a metric. Give lr a schedule instead.")
        for pattern, own in self.groups.items():  # PyTorch checks only its default.
            options.OFFSET.check(f"groups[{pattern!r}].lr", own.get("lr", 0))
        _, *allowed = obo.parameters_of(self.optimizer).values()
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in allowed):
            names = [parameter.name for parameter in allowed]
            for key in (key for own in (self.settings, *self.groups.values()) for key in own):
                if key not in names:
                    raise obo.OptionError(obo.unknown("setting of the optimizer", key, names))
        if not any(own.get("capturable") for own in (self.settings, *self.groups.values())):
            # A capturable optimizer works only on the device of x and y, and `init` tries it there.
            self._try_out([[torch.ones(2, 2)] for _ in range(len(self.groups) + 1)])

    def _try_out(self, members: Sequence[list[Tensor]]) -> None:
        """Take one step on dummies, so that a bad setting is refused before any round."""
        try:
            optimizer = self._build(members, 1.0 if callable(self.lr) else self.lr)
            closure = obo.parameters_of(optimizer.step).get("closure")
            if closure and closure.default is closure.empty:
                raise TypeError("it needs a closure, which a bilevel round cannot give")
            for dummy in (dummy for group in members for dummy in group):
                dummy.grad = torch.ones_like(dummy)
            optimizer.step()
            if self.scheduler:
                self._build_scheduler().get_last_lr()
        except (
            TypeError,
            ValueError,
            RuntimeError,
            AttributeError,
            KeyError,
            AssertionError,
        ) as error:
            name = getattr(self.optimizer, "__name__", self.optimizer)
            raise obo.OptionError(f"TorchOptim cannot use {name} like this: {error}") from None

    def _build(self, members: Sequence[list[Tensor]], lr: float) -> Any:
        """An optimizer with a group for each entry of ``groups``, and one for the rest."""
        tables = zip(members, (*self.groups.values(), {}), strict=True)
        return self.optimizer([{"params": own, **t} for own, t in tables], lr=lr, **self.settings)

    def _build_scheduler(self) -> Any:
        optimizer = self._build([[torch.ones(2, 2)] for _ in range(len(self.groups) + 1)], self.lr)
        return self.scheduler(optimizer, **self.scheduler_options)

    def _grouped(self, tensors: list[Tensor], layout: obo.Layout) -> list[list[Tensor]]:
        free, members = dict(enumerate(tensors)), []
        for pattern in self.groups:
            members.append([free.pop(at) for at in layout.matching(pattern) if at in free])
        return [*members, list(free.values())]

    def metric(self) -> obo.Metric:
        if self.optimizer is torch.optim.SGD and not self.groups:
            return "scalar"
        if self.optimizer in STEP_SIZES:
            return "diagonal"
        return "general" if self._mixes_entries() else "entrywise"

    def _mixes_entries(self) -> bool:
        """Whether a steady gradient moves some entry uphill, as under Muon or Shampoo."""
        gradient = torch.tensor([[4.0, 3.0, 1.0], [3.0, 0.2, -0.1], [1.0, 2.0, 0.01]], device="cpu")
        members = [[torch.zeros_like(gradient)] for _ in range(len(self.groups) + 1)]
        optimizer = self._build(members, 0.01)
        for group in optimizer.param_groups:
            group["capturable"] = False
        for _ in range(5):
            for (dummy,) in members:
                dummy.grad = gradient.clone()
            optimizer.step()
        return any((dummy * gradient > 0).any() for (dummy,) in members)

    def init(self, vector: obo.Vector, layout: obo.Layout) -> obo.State:
        self._try_out(self._grouped([vector.new_ones([1] * len(s)) for s in layout.shapes], layout))
        return obo.HostState()

    def step(
        self, objective: obo.Objective, y: obo.Vector, state: obo.State
    ) -> tuple[obo.Vector, obo.State]:
        arguments = y, objective.gradient(y), state, objective.layout, self.lr, self._completed
        return obo.on_host(lambda *arguments: self._advance(*arguments)[:2], *arguments)

    def move(
        self, point: obo.Vector, gradient: obo.Vector, state: obo.State, layout: obo.Layout
    ) -> tuple[obo.Vector, obo.Setting, obo.State]:
        def advance(*arguments: Any) -> tuple[obo.Vector, Tensor, obo.HostState]:
            moved, following, optimizer, shadows = self._advance(*arguments)
            return moved, self._step_sizes(optimizer, shadows, layout), following

        return obo.on_host(advance, point, gradient, state, layout, self.lr, self._completed)

    def _advance(
        self,
        point: obo.Vector,
        gradient: obo.Vector,
        state: obo.HostState,
        layout: obo.Layout,
        lr: obo.Setting,
        completed: obo.Setting,
    ) -> tuple[obo.Vector, obo.HostState, Any, list[Tensor]]:
        """Step copies with a new optimizer, so that a round that fails leaves the state whole."""
        point = point.clone()
        shadows = [piece.detach() for piece in layout.split(point)]
        for shadow, piece in zip(shadows, layout.split(gradient.clone()), strict=True):
            shadow.grad = piece
        optimizer = self._build(self._grouped(shadows, layout), float(lr))
        on_device = {
            id(shadow)
            for group in optimizer.param_groups
            for shadow in group["params"]
            if group.get("fused") or group.get("capturable")
        }
        for shadow, moments in zip(shadows, state.get("moments", ()), strict=False):
            home = point.device if id(shadow) in on_device else torch.device("cpu")
            optimizer.state[shadow] = {
                key: _copy(value, home if key in _COUNTERS else point.device)
                for key, value in moments.items()
            }
        if self.scheduler:
            scheduled = self._playback.after(int(completed), layout, self._build_scheduler)
            for group, settings in zip(optimizer.param_groups, scheduled, strict=True):
                group.update(settings)
        given = settings_of(optimizer)
        for group, kept in zip(optimizer.param_groups, state.get("groups", ()), strict=False):
            group.update({key: _copy(value, point.device) for key, value in kept.items()})
        optimizer.step()
        following = obo.HostState(
            moments=[dict(optimizer.state[shadow]) for shadow in shadows],
            # Some optimizers, such as those that adapt their own step size, keep state in here.
            groups=[
                {key: value for key, value in after.items() if value is not before.get(key)}
                for before, after in zip(given, settings_of(optimizer), strict=True)
            ],
        )
        # The kernel cannot look into this state, so an overflow in it is shown in the point.
        moments = (m for own in following["moments"] for m in own.values())
        overflow = sum(m.sum() for m in moments if isinstance(m, Tensor))
        return point + 0 * overflow, following, optimizer, shadows

    def _step_sizes(self, optimizer: Any, shadows: list[Tensor], layout: obo.Layout) -> Tensor:
        size_of = STEP_SIZES.get(self.optimizer, unscaled)
        if self.metric() == "scalar":
            return shadows[0].new_full((), size_of(optimizer.param_groups[0], {}))
        sizes = {
            id(shadow): torch.zeros_like(shadow) + size_of(group, optimizer.state[shadow])
            for group in optimizer.param_groups
            for shadow in group["params"]
        }
        return layout.join([sizes[id(shadow)] for shadow in shadows])


def _copy(value: Any, device: torch.device) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
