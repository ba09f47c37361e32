"""An algorithm: a choice of parts."""

import tomllib
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import tomli_w

from obo_framework import options, registry, settings
from obo_framework.contracts import (
    Estimator,
    Feature,
    InnerSolver,
    OuterUpdate,
    StoppingRule,
    Window,
)
from obo_framework.errors import OptionError, describe
from obo_framework.parts import options_of, part, slot, to_table
from obo_framework.schedules import Learned
from obo_framework.signatures import call_with_options, option_key, respell


@attrs.frozen(kw_only=True)
class Algorithm:
    """The parts of an optimizer.

    One pass descends on y, refines the estimator, takes its direction, passes that through the
    window and steps x. Each slot takes a part, a registered name, or a name with options.

    Args:
        inner: Moves y.
        inner_stop: Ends the inner loop. By default it takes one step.
        estimator: Gives the hypergradient.
        window: Brings in earlier rounds. By default there is none.
        outer: Moves x.
        pass_stop: Ends the round, after at least one pass. By default there is one pass.
        order: ``"alternating"`` updates y, v and x in turn, each seeing the one before.
            ``"simultaneous"`` takes all three directions at the old point.
    """

    inner: InnerSolver = slot("inner_solver")
    inner_stop: StoppingRule | None = slot("stopping_rule", None)
    estimator: Estimator = slot("estimator")
    window: Window | None = slot("window", None)
    outer: OuterUpdate = slot("outer_update")
    pass_stop: StoppingRule | None = slot("stopping_rule", None)
    order: Literal["alternating", "simultaneous"] = options.choice(
        "alternating", "simultaneous", default="alternating"
    )

    def __attrs_post_init__(self) -> None:
        provided = set(self.inner.provides | self.estimator.provides)
        provided |= self.window.provides if self.window else set()
        provided |= {Feature.TRAJECTORY} if self.order == "alternating" else set()
        for field in settings.walk(self):
            if isinstance(field.value, Learned) and not (field.path[0] == "inner" and self.unrolls):
                raise OptionError(
                    f"{field.name} cannot be Learned: only the inner solver's settings can, "
                    "under an estimator that differentiates through its steps, such as ITD."
                )
            if field.is_part and field.value is not None:
                here = {Feature.WHOLE_PASS} if field.path[0] == "pass_stop" else set()
                if unmet := field.value.needs - provided - here:
                    reasons = " and ".join(sorted(feature.value for feature in unmet))
                    raise OptionError(f"{field.name}={type(field.value).__name__} needs {reasons}.")

    def __str__(self) -> str:
        slots = attrs.asdict(self, recurse=False, filter=lambda _, value: value is not None)
        return "".join(["Algorithm(\n", *(f"    {k}={v!r},\n" for k, v in slots.items()), ")"])

    @property
    def unrolls(self) -> bool:
        """Whether the estimator differentiates through the inner steps."""
        return Feature.TRAJECTORY in self.estimator.needs

    def to_dict(self) -> dict[str, Any]:
        """The composition as plain data. Its parts must be registered."""
        return to_table(self, "algorithm")

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Algorithm:
        """Build from a table of slots, or from a ``name`` with that algorithm's options."""
        given = respell(table, "The algorithm")
        if "name" in given:
            return algorithm(given.pop("name"), **given)
        return call_with_options(cls, given, "an algorithm without a name")

    def to_toml(self) -> str:
        """The composition as the ``[algorithm]`` table of a configuration file."""
        return tomli_w.dumps({"algorithm": self.to_dict()})

    @classmethod
    def from_toml(cls, text: str) -> Algorithm:
        """Build from TOML text: from its ``[algorithm]`` table, or else from all of it."""
        if not isinstance(text, str):
            raise OptionError(f"from_toml takes the text of a file; received {describe(text)}.")
        try:
            document = respell(tomllib.loads(text.removeprefix("\ufeff")), "The document")
        except (ValueError, RecursionError) as error:
            raise OptionError(f"The text is not valid TOML: {error}.") from None
        if "algorithm" not in document:
            return cls.from_dict(document)
        table = document.pop("algorithm")
        table = respell(table, "algorithm") if isinstance(table, Mapping) else {"name": table}
        own = options_of("algorithm", table["name"]) if "name" in table else attrs.fields_dict(cls)
        if stray := sorted(document.keys() & set(own)):
            raise OptionError(f"Write {', '.join(stray)} inside the [algorithm] table.")
        return cls.from_dict(table)


def algorithm(name: str, /, **settings: Any) -> Algorithm:
    """Build a registered algorithm, as in ``algorithm("fsobo", inner_lr=0.5)``.

    An option that is None keeps its default.
    """
    declared = set(map(option_key, options_of("algorithm", name)))
    spelled = respell(settings, repr(name))
    # An unknown option is passed on, to be refused.
    given = {k: v for k, v in spelled.items() if v is not None or k not in declared}
    for option, allowed in options.VOCABULARY.items():
        if given.get(option) is not None:
            given[option] = allowed.check(option, given[option])
    built = part("algorithm", name, **given)
    if not isinstance(built, Algorithm):
        provider = registry.installed().find("algorithm", name).provider
        raise OptionError(f"{name!r} of {provider} gave {describe(built)}, not an obo.Algorithm.")
    return built
