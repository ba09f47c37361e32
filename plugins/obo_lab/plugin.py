"""Registers the built-in tasks. Every program loads this, so its imports wait for the hook."""

import obo_framework as obo
lazy from obo_lab.tasks.drifting_ridge import DriftingRidge
lazy from obo_lab.tasks.hyper_cleaning import HyperCleaning
lazy from obo_lab.tasks.loss_tuning import LossTuning
lazy from obo_lab.tasks.lower_bounds import LowerBound, WindowLowerBound
lazy from obo_lab.tasks.synthetic import Synthetic


@obo.hookimpl
def obo_tasks() -> obo.Factories:
    tasks = (Synthetic, HyperCleaning, LossTuning, DriftingRidge, LowerBound, WindowLowerBound)
    return {task.name: task for task in tasks}
