"""Faults in which a check lets an unsound network or record pass, or a warning is lost."""

from dataclasses import replace
from typing import Any

from benchmarks.planted_faults.planting import Real, fault, skipped
from pbprior.certificate.migrate import parse
from pbprior.data.module import SplitDataModule
from pbprior.networks.checks import behaviour, copies
from pbprior.posterior.monte_carlo import require_as_loaded
from pbprior.run_folder import CERTIFICATE, RunFolder
from pbprior.training.preparation import _drawn_weights

_SHARING = "api/test_sharing.py::"
_NAMED = f"{_SHARING}test_the_attribute_is_named_before_any_training"

skipped(
    "A copy of the network may reach the original", copies.faults, f"{_NAMED}[ClosureOverANumber]"
)
skipped("functional_call may miss a weight", copies._loading_faults, f"{_NAMED}[PartialOfAWeight]")
skipped(
    "A new instance may differ from the certified one",
    copies.differing_instances,
    f"{_NAMED}[RandomTensor]",
)
skipped(
    "An own loop's snapshots may follow its later training",
    copies.Witness.require_unchanged,
    f"{_SHARING}test_snapshots_that_follow_the_state_of_an_own_loop_are_refused",
)
skipped(
    "A rare branch may use weights that are not stored",
    require_as_loaded,
    f"{_SHARING}test_a_branch_that_only_the_last_example_takes_is_found",
)
skipped(
    "The user's class may give other outputs under fused attention",
    copies.plain_call_faults,
    f"{_SHARING}test_a_class_that_gives_other_outputs_in_a_plain_call_is_refused",
)
skipped(
    "A prediction depends on its batch's padding",
    behaviour._padding_matters,
    "api/test_ordinary.py::test_what_a_loader_cannot_do_is_named",
)


@fault(
    "Initial weights that were trained on S are kept",
    _drawn_weights,
    "api/test_weights.py::test_a_trained_trunk_under_a_new_head_gets_a_true_bound",
)
def _(real: Real, *_: Any) -> Any:
    return {}


@fault(
    "A prediction may depend on the rest of its batch",
    behaviour.faults,
    "api/test_checks.py::test_a_fault_is_named_by_submodule_with_a_remedy",
)
def _(real: Real, *given: Any, **named: Any) -> Any:
    return [found for found in real(*given, **named) if found[1] != behaviour._MIXES]


@fault(
    "A stored number is repeated without being verified",
    RunFolder.record,
    "verification/test_formats.py::test_no_command_repeats_an_edited_number",
)
def _(real: Real, folder: RunFolder) -> Any:
    return parse(folder.read(CERTIFICATE), CERTIFICATE)


@fault(
    "A warning is left out of the certificate",
    SplitDataModule.load,
    "cli/test_own_data.py::test_warnings_stay_with_the_certificate_wherever_it_is_shown",
)
def _(real: Real, *given: Any) -> Any:
    return replace(real(*given), warnings=())
