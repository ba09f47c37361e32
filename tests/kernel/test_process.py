"""Rounds leave the process as they found it, and an optimizer can move to another."""

import contextlib
import copy
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import torch

import obo_framework as obo
from obo_framework import randomness
from obo_plugins import Steps, TorchOptim
from pitfall_tools import assert_identical, feed, normalised_mlp, q_problem, regression_batch


def lower(x, model, batch):
    return x.sigmoid() @ (model(batch[0]) - batch[1]).square().mean(1)


def upper(x, model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def build(name="auto"):
    problem = obo.Problem(lower=lower, upper=upper)
    return obo.Optimizer(problem, name, x=torch.zeros(6), y=normalised_mlp(0.3), seed=1)


def switches():
    backends = torch.backends
    flags = backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled()
    return [
        *flags,
        torch.get_rng_state(),
        torch.compile(torch.compiler.is_compiling, backend="eager")(),
    ]


def test_optimizers_in_threads_give_what_each_gives_alone():
    alone, *together = (build() for _ in range(4))
    before = switches()
    feed(alone, range(15))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda optimizer: feed(optimizer, range(15)), together))
    assert_identical(switches(), before)
    for optimizer in together:
        assert_identical(optimizer.state_dict(), alone.state_dict())


@pytest.mark.parametrize("name", ["auto", "wobo-sl", "sogd"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copied_optimizer_goes_on_by_itself(name, duplicate):
    feed(original := build(name), range(3))
    twin = duplicate(original)
    assert twin.x is not original.x
    for optimizer in (original, twin):
        feed(optimizer, range(3, 6))
    assert_identical(twin.state_dict(), original.state_dict())


def test_a_regret_meter_can_be_pickled():
    x, y = torch.zeros(6), torch.nn.Linear(3, 2)
    meter = obo.Regret(obo.Problem(lower=lower, upper=upper), 0.1, window=2)
    batches = {"lower": regression_batch(0), "upper": regression_batch(1)}
    meter.update(x, y, **batches)
    assert pickle.loads(pickle.dumps(meter)).update(x, y, **batches) == meter.update(
        x, y, **batches
    )


def test_any_device_s_generator_is_seeded_and_restored(monkeypatch):
    generator = torch.Generator().manual_seed(7)
    module = types.SimpleNamespace(
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
        manual_seed=generator.manual_seed,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch.accelerator, "device_index", contextlib.nullcontext)
    with randomness.seeded(3, torch.device("xpu", 0)):
        assert generator.initial_seed() == 3
    assert generator.initial_seed() == 7


def test_a_loaded_regret_window_goes_to_x_s_device():
    meter, batch = obo.Regret(q_problem(), 0.1, window=2), torch.ones(2)
    meter.update(torch.ones(()), torch.ones(()), lower=batch, upper=batch)
    resumed = obo.Regret(q_problem(), 0.1, window=2)
    resumed.load_state_dict(meter.state_dict() | {"device": "cuda:3"})
    resumed._move_to(torch.device("meta"))
    assert resumed._held[0].lower.is_meta


def test_check_does_not_assume_the_default_device():
    x, y = torch.ones(2), torch.ones(2)
    with torch.device("meta"):
        assert obo.check(q_problem(), x, y, lower=None, upper=None).ok


def test_fused_and_capturable_optimizers():
    def run(**settings):
        algorithm = obo.algorithm("fsobo", outer=TorchOptim("Adam", 0.1, **settings))
        optimizer = obo.Optimizer(q_problem(), algorithm, x=torch.ones(2), y=torch.ones(2))
        for _ in range(3):
            optimizer.step(lower=None, upper=None)
        return optimizer.x

    torch.testing.assert_close(run(fused=True), run())
    with pytest.raises(obo.OptionError, match="capturable"):
        run(capturable=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("auto", {"inner_lr": None}),
        ("itd", {"bogus": None}),
        ("f2sa", {"inner": "newton", "inner_lr": 1}),
    ],
)
def test_an_option_without_effect_is_refused(name, options):
    with pytest.raises(obo.OptionError, match=list(options)[-1]):
        obo.algorithm(name, **options)


def test_a_torch_optimizer_keeps_its_own_default_step_size():
    assert TorchOptim("Adadelta").lr == 1


def test_a_field_that_is_only_annotated_as_a_setting_takes_a_schedule():
    @attrs.frozen
    class Descent(obo.OuterUpdate):
        lr: obo.Setting = 0.1

        def update(self, x, direction, state, prox, layout):
            return x - self.lr, state

    algorithm = attrs.evolve(obo.algorithm("aid"), outer=Descent(lambda completed: completed + 1))
    optimizer = obo.Optimizer(q_problem(), algorithm, x=torch.zeros(()), y=torch.ones(()))
    for _ in range(3):
        optimizer.step(lower=None, upper=None)
    assert optimizer.x == -6


def test_specname_and_optionalhook():
    def plugin(*names):
        def provide(name):
            return obo.hookimpl(specname="obo_stopping_rules")(lambda self: {name: Steps})

        hooks = {f"hook_{at}": provide(name) for at, name in enumerate(names)}
        return type(
            "Plugin", (), hooks | {"obo_later": obo.hookimpl(optionalhook=True)(lambda self: 0)}
        )()

    registry = obo.registry.Registry()
    registry.register(plugin("a", "b"), provider="sound")
    registry.register(plugin("c", "c"), provider="doubled")
    assert {entry.name for entry in registry.entries("stopping_rule")} == {"a", "b"}
    assert "'c' twice" in registry.failures[0].error
