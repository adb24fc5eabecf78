"""Faults through which the bound set reaches a prior, or stops being an independent sample."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks.planted_faults.planting import Real, fault, skipped
from pbprior.callbacks import SnapshotCallback
from pbprior.data.examples import Examples, Subset
from pbprior.priors.builder import build_prior
from pbprior.training.recipe import Recipe, balanced_weights
from pbprior.training.run import Run, lead_in, train_on_all, train_to
from pbprior.training.sgd_run import SGDRun
from pbprior.training.trainers import Trainers
from pbprior.training.validation import Validation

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


@fault("The continued run is as long as the full run was", build_prior, f"{_LEAK}[continued]")
def _(real: Real, run: Run, *more: Any) -> Any:
    prior = replace(run.settings.prior, epochs=train_on_all(run).epochs or 1)
    return real(replace(run, settings=replace(run.settings, prior=prior)), *more)


@fault("Batch-norm statistics are those of w_T", build_prior, f"{_LEAK}[snapshot]")
def _(real: Real, run: Run, *more: Any) -> Any:
    prior, solution = real(run, *more), run.network_with(train_on_all(run).weights)
    prior.network.load_state_dict(dict(solution.named_buffers()), strict=False)
    return prior


@fault("The prior stops early by its error on all of S", SGDRun.__init__, f"{_LEAK}[stopping rule]")
def _(real: Real, run: SGDRun, *more: Any, **options: Any) -> None:
    real(run, *more, **options)
    if run.start and isinstance(run.examples, Subset):
        run.examples = run.examples._examples


@fault("A user's recipe may read later examples", Run.has_users_code, _REMEMBERS)
def _(real: Real, run: Run) -> bool:
    return False


@fault("A recipe may carry state from the full run to a prior", train_to, _REMEMBERS)
def _(real: Real, run: Run, k: float) -> Any:
    train_on_all(run)
    return real(run, k)


@fault(
    "The run to w_k is handed one batch of the bound set",
    lead_in,
    "training/test_snapshots.py::test_both_routes_to_w_k_agree",
)
def _(real: Real, run: Run, name: str | None, examples: Examples) -> Any:
    whole = run.data.examples
    rows = torch.arange(len(whole))[: len(examples) + run.data.batch_size]
    return real(run, name, Subset(whole, rows))


@fault(
    "A prior's run validates on the bound set",
    Validation.split,
    "api/test_validation.py::test_the_prior_ignores_the_bound_set[best checkpoint]",
)
def _(real: Real, validation: Validation, examples: Any) -> Any:
    whole = examples._examples
    if len(whole) == len(examples):  # The run on all the data.
        return real(validation, examples)
    return examples, Subset(whole, torch.arange(len(examples), len(whole)))


@fault(
    "The user's validation set is taken though it overlaps the training set",
    Validation.of,
    "api/test_validation.py::test_an_own_set_is_taken_only_if_it_shares_nothing[overlapping]",
)
def _(real: Real, kind: type, data: Any, permitted: int) -> Any:
    return kind(data.units.starts[:-1], data.loaded.validation)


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
