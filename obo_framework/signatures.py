"""Call factories with options as people type them."""

import inspect
import typing
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Mapping
from typing import Any

from obo_framework.errors import OptionError, describe, unknown


def option_key(name: str) -> str:
    """The spelling under which names are compared: ``Inner-LR`` is ``inner_lr``."""
    return name.strip().lower().replace("-", "_")


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A function's parameters, though its annotations name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def option_names(factory: Callable[..., Any]) -> list[str]:
    """The options that a factory declares, those of an ``Unpack[SomeTypedDict]`` included."""
    names: list[str] = []
    for parameter in parameters_of(factory).values():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += _unpacked_names(factory, parameter)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    return names


def _unpacked_names(factory: Callable[..., Any], parameter: inspect.Parameter) -> list[str]:
    hint = parameter.annotation
    if isinstance(hint, str):
        hint = ForwardRef(hint, module=factory.__module__).evaluate(format=Format.FORWARDREF)
    if typing.get_origin(hint) is not typing.Unpack:
        return []
    (table,) = typing.get_args(hint)
    return list(get_annotations(table, format=Format.STRING)) if isinstance(table, type) else []


def respell(options: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Give options their standard spelling, and refuse one that is given twice."""
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise OptionError(f"{owner} takes a table of named options; received {describe(options)}.")
    spelled: dict[str, Any] = {}
    for name, value in options.items():
        if option_key(name) in spelled:
            raise OptionError(f"{owner} was given {option_key(name)!r} in two spellings.")
        spelled[option_key(name)] = value
    return spelled


def call_with_options[T](factory: Callable[..., T], options: Mapping[str, Any], owner: str) -> T:
    """Call a factory, refusing unknown and missing options. ``owner`` names it in errors."""
    parameters = parameters_of(factory).values()
    declared = {option_key(name): name for name in option_names(factory)}
    takes_any = any(p.kind is p.VAR_KEYWORD and not _unpacked_names(factory, p) for p in parameters)
    arguments = {}
    for name, value in respell(options, owner).items():
        if name not in declared and not takes_any:
            raise OptionError(unknown("option", name, declared, owner=owner))
        arguments[declared.get(name, name)] = value
    for p in parameters:
        required = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        if required and p.name not in arguments:
            raise OptionError(f"The option {p.name!r} of {owner} is required.")
    return factory(**arguments)
