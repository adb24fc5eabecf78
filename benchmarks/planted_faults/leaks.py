"""Faults through which the bound set reaches a prior, or stops being an independent sample."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks.planted_faults.planting import Real, fault, skipped
from pbprior.callbacks import SnapshotCallback
from pbprior.data.examples import Examples, Subset
from pbprior.method.stages import Stages
from pbprior.training.recipe import Recipe, balanced_weights
from pbprior.training.sgd_run import SGDRun
from pbprior.training.trainers import Trainers

_LEAK = "training/test_priors.py::test_the_prior_ignores_the_bound_set"
_WORK = "api/test_order_of_work.py::"
_REMEMBERS = f"{_WORK}test_a_module_that_remembers_everything_gets_a_true_bound[snapshot]"


@fault(
    "Class weights come from all the labels",
    Recipe.of,
    "cli/test_claims.py::test_balanced_weights_come_from_s_k_and_raise_the_recall",
)
def _(real: Real, kind: type, settings: Any, network: Any, data: Any, *more: Any) -> Any:
    recipe: Recipe = real(kind, settings, network, data, *more)
    return replace(recipe, class_weights=balanced_weights(data.examples.labels))


@fault(
    "The continued run is as long as the full run was", Stages.build_prior, f"{_LEAK}[continued]"
)
def _(real: Real, stages: Stages, *more: Any) -> Any:
    stages.settings.prior.epochs = stages.full_run.epochs or 1
    return real(stages, *more)


@fault("Batch-norm statistics are those of w_T", Stages.build_prior, f"{_LEAK}[snapshot]")
def _(real: Real, stages: Stages, *more: Any) -> Any:
    prior = real(stages, *more)
    prior.network.load_state_dict(dict(stages.full_run.trained.named_buffers()), strict=False)
    return prior


@fault("The prior stops early by its error on all of S", SGDRun.__init__, f"{_LEAK}[stopping rule]")
def _(real: Real, run: SGDRun, *more: Any, **options: Any) -> None:
    real(run, *more, **options)
    if run.resume and isinstance(run.examples, Subset):
        run.examples = run.examples._examples


@fault("A user's recipe may read later examples", Stages.runs_users_code, _REMEMBERS)
def _(real: Real, stages: Stages) -> bool:
    return False


@fault("A recipe may carry state from the full run to a prior", Stages.snapshot, _REMEMBERS)
def _(real: Real, stages: Stages, k: float) -> Any:
    assert stages.full_run
    return real(stages, k)


@fault(
    "The run to w_k is handed one batch of the bound set",
    Stages.lead_in,
    f"{_WORK}test_a_lead_in_retraces_the_full_run",
)
def _(real: Real, stages: Stages, name: str | None, examples: Examples) -> Any:
    whole = stages.data.examples
    rows = torch.arange(len(whole))[: len(examples) + stages.data.batch_size]
    return real(stages, name, Subset(whole, rows))


skipped(
    "Validation may steer the first epoch",
    SnapshotCallback.on_validation_start,
    "api/test_own_loop.py::test_validation_inside_the_first_epoch_is_refused",
)


@fault(
    "A Trainer loads a stray checkpoint under SLURM",
    Trainers._trainer,
    "cli/test_resume.py::test_under_slurm_no_trainer_loads_a_stray_checkpoint",
)
def _(real: Real, trainers: Trainers, overrides: dict[str, Any], *more: Any) -> Any:
    return real(trainers, overrides | {"default_root_dir": None}, *more)
