"""Bring a segment into the form that Inductor compiles best."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from obo_framework.compiler import activations, layouts, products
from obo_framework.compiler.bounds import Bounds, takes_indices


class _Replay(fx.Interpreter):
    """Runs a graph for it to be traced again, with safe indices and, if allowed, other layouts."""

    def __init__(self, function: fx.GraphModule, bounds: Bounds, *, relayout: bool) -> None:
        super().__init__(function)
        self._bounds, self._relayout = bounds, relayout

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        target: Any = n.target
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        args = self._bounds.guard(target, args)
        if self._relayout:
            return layouts.in_best_layout(target, args, kwargs, n.meta.get("val"))
        return target(*args, **kwargs)


def _or_else(rule: Callable[..., Any], usual: Callable[..., Any] | None) -> Callable[..., Any]:
    """A decomposition that leaves to Inductor's own whatever our rule declines."""

    def either(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        return usual(*args, **kwargs) if result is NotImplemented and usual else result

    return either


def decompose(
    function: fx.GraphModule, fakes: Sequence[Tensor], table: Mapping[Any, Any], *, relayout: bool
) -> fx.GraphModule:
    """Trace a function down to the operations that ``table`` leaves.

    If it uses indices, it gains a last result that is true when one was out of range.
    """
    later = [op for op in table if op in products.RULES or takes_indices(op)]
    plain = make_fx(function, {op: table[op] for op in table.keys() - later})(*fakes)

    def replay(*values: Tensor) -> tuple[Tensor, ...]:
        bounds = Bounds()
        results = _Replay(plain, bounds, relayout=relayout).run(*values)
        return *results, *bounds.verdict()

    ours = {**activations.RULES, **(products.RULES if relayout else {})}
    rules = {op: _or_else(rule, table.get(op)) for op, rule in ours.items()}
    traced = make_fx(replay, {**table, **rules})(*fakes)
    traced.graph.set_codegen(fx.graph.CodeGen())
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced
