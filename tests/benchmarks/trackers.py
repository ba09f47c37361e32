"""Each library's way to follow the hypergradient of `drift`.

A tracker's ``prepare`` gives a function that starts a run. That in turn gives a function from a
round's batches to its hypergradient. All keep y from round to round. Libraries are imported late,
since a process should load only its own.
"""

import functools
import warnings

import drift


class Auto:
    """Has no solver to choose, and no counts."""

    solvers = ()

    def __init__(self, *, compile):
        import torch

        self.convert, self.compile = torch.from_numpy, compile

    def prepare(self, x):
        import torch

        import obo_framework as obo

        warnings.simplefilter("error", obo.CompileWarning)
        problem = obo.Problem(upper=drift.upper, lower=lambda *a: drift.lower(*a, torch.exp))
        frozen = obo.algorithm("auto", pace=0)
        optimizer = obo.Optimizer(problem, frozen, x=x, y=0 * x, compile=self.compile)
        first_state = optimizer.state_dict()

        def start():
            optimizer.load_state_dict(first_state)
            return lambda lower, upper: optimizer.step(lower=lower, upper=upper).hypergradient

        return start


class TorchOpt:
    """Momentum with the constants that the known spectrum calls for, and a warm-started CG."""

    solvers = "heavy ball", "nesterov"

    def __init__(self):
        import torch

        self.convert = torch.from_numpy

    def prepare(self, x, solver, inner_steps, cg_steps):
        import torch
        import torchopt

        root = drift.CONDITION**0.5
        ratio = (root - 1) / (root + 1)
        if solver == "nesterov":
            rule = torchopt.sgd(1.0, momentum=ratio, nesterov=True)
        else:
            rule = torchopt.sgd(4 / (1 + 1 / root) ** 2, momentum=ratio**2)
        x, kept = x.clone().requires_grad_(), {}

        def loss(y, x, batch):
            return drift.lower(x, y, batch, torch.exp)

        def solve(times, rhs):
            cg = torchopt.linear_solve.solve_cg(maxiter=cg_steps, rtol=0.0, init=kept["v"])
            kept["v"] = cg(times, rhs)
            return kept["v"]

        @torchopt.diff.implicit.custom_root(torch.func.grad(loss), argnums=1, solve=solve)
        def fitted(y, x, batch):
            for _ in range(inner_steps):
                with torch.enable_grad():
                    y = y.detach().requires_grad_()
                    slope = torch.autograd.grad(loss(y, x.detach(), batch), y)
                (move,), kept["momentum"] = rule.update(slope, kept["momentum"])
                y = y.detach() + move
            return y

        def play(lower, upper):
            kept["y"] = fitted(kept["y"].detach(), x, lower)
            return torch.autograd.grad(drift.upper(x, kept["y"], upper), x)[0]

        def start():
            kept.update(y=torch.zeros_like(x), v=None, momentum=rule.init((x,)))
            return play

        return start


class JaxOpt:
    """Its solvers under one ``jax.jit``. Its implicit derivative cannot keep v between rounds."""

    solvers = "accelerated", "lbfgs", "nonlinear cg"

    def __init__(self):
        import jax

        self.convert = jax.device_put

    def prepare(self, x, solver, inner_steps, cg_steps):
        jitted = self._jitted(solver)

        def start():
            y = 0 * x

            def play(lower, upper):
                nonlocal y
                hypergradient, y = jitted(x, y, lower, upper, inner_steps, cg_steps)
                return hypergradient.block_until_ready()

            return play

        return start

    @staticmethod
    @functools.cache
    def _jitted(solver):
        import jax
        import jaxopt

        make = {
            "accelerated": functools.partial(jaxopt.GradientDescent, stepsize=1.0),
            "lbfgs": jaxopt.LBFGS,
            "nonlinear cg": jaxopt.NonlinearCG,
        }[solver]

        @functools.partial(jax.jit, static_argnums=(4, 5))
        def play(x, y, lower, upper, inner_steps, cg_steps):
            cg = functools.partial(jaxopt.linear_solve.solve_cg, maxiter=cg_steps, tol=0.0)
            inner = make(
                lambda y, x, batch: drift.lower(x, y, batch, jax.numpy.exp),
                maxiter=inner_steps,
                tol=0.0,
                implicit_diff_solve=cg,
            )

            def value(x):
                fitted = inner.run(y, x, lower).params
                return drift.upper(x, fitted, upper), fitted

            return jax.grad(value, has_aux=True)(x)

        return play
