"""All of PyTorch's private API that eager rounds use, pytrees aside.

Each entry says why the public API does not serve.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# The manual of PyTorch describes this class, under this path.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

#: The fused operation behind ``weight_norm``, which has no public name.
fused_weight_norm = torch._weight_norm


def backward(
    output: Tensor,
    inputs: Sequence[Tensor],
    cotangent: Tensor | None = None,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """As ``torch.autograd.grad(allow_unused=True)``, whose checks add 18% to a small round."""
    return torch.autograd.Variable._execution_engine.run_backward(
        (output,),
        (torch.ones_like(output) if cotangent is None else cotangent,),
        retain_graph or create_graph,
        create_graph,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=False,
    )


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Where a module keeps its own parameters. ``setattr`` refuses a tensor with a graph."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Likewise for buffers, on which ``setattr`` would run the user's registration hooks."""
    return module._buffers


def pass_for_parameter(tensor: Tensor) -> None:
    """Make a tensor an instance of `nn.Parameter`. The constructor would cut off its graph."""
    tensor._is_param = True


def version(tensor: Tensor) -> int:
    """How often a tensor was changed in place. The alternative is a copy to compare with."""
    return tensor._version


def argument_writes(operation: Any) -> dict[str, bool]:
    """An ATen operation's arguments by name, with whether it writes to them."""
    return {a.name: a.alias_info is not None for a in operation._schema.arguments}


def gradient_hooks(tensor: Tensor) -> Iterable[Callable[[Tensor], Any]]:
    """What ``register_hook`` has put on a tensor. Nothing public reads it back."""
    return tensor._backward_hooks.values() if tensor._backward_hooks else ()


def pre_hooks(module: nn.Module) -> Iterable[Any]:
    """Likewise for a module's ``register_forward_pre_hook``."""
    return module._forward_pre_hooks.values()


def norm_order(node: Any) -> Any:
    """The order of the norm that an autograd node stands for, or None."""
    return getattr(node, "_saved_ord", None)
