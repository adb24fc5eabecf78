"""The known ways to print a false bound, each as an edit to the code."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Fault:
    """`tests` says where under tests/ to look first, which saves running them all."""

    name: str
    file: str
    right: str
    wrong: str
    tests: str

    def planted_in(self, root: Path) -> str:
        source = (root / self.file).read_text(encoding="utf-8")
        if source.count(self.right) != 1:
            raise LookupError(f"The code has changed. Write the fault '{self.name}' anew.")
        return source.replace(self.right, self.wrong)


_LEAK = "training/test_priors.py::test_the_prior_ignores_the_bound_set"
_EVIDENCE = "training/test_evidence.py"
_SHARING = "api/test_sharing.py"
_LARGE_KL = "training/test_large_kl.py"
_BUILD = "prior = stages.build_prior(k, sgd.snapshots[k], data.prior_set(k))"
_NEXT = "\n        "

FAULTS = (
    Fault(
        "n counts the prior's examples",
        "pbprior/data/module.py",
        "self.units.starts[self._prior_units(k) : -1]",
        "self.units.starts[:-1]",
        "data/test_split.py",
    ),
    Fault(
        "The ranks' shares are padded with repeats",
        "pbprior/compute/ranks.py",
        "return slice(start, min(stop, count))",
        "return slice(max(0, stop - -(-units // self.size) * unit), min(stop, count))",
        "distributed/test_ranks.py::test_the_shares_hold_each_item_once_in_whole_units",
    ),
    Fault(
        "The first epoch is shuffled again",
        "pbprior/data/orders.py",
        "torch.arange(m) if epoch == 0 else later(epoch)",
        "later(epoch)",
        "training/test_snapshots.py",
    ),
    Fault(
        "The split is stratified by label",
        "pbprior/data/module.py",
        "return Subset(train, self.reading.shuffle.order(len(train)))",
        f"order = self.reading.shuffle.order(len(self.loaded.train)){_NEXT}"
        f"hot = torch.nn.functional.one_hot(self.loaded.train.labels[order]){_NEXT}"
        f"place = (hot.cumsum(0) * hot / hot.sum(0).clamp(min=1)).sum(1){_NEXT}"
        "return Subset(self.loaded.train, order[place.argsort(stable=True)])",
        "data/test_split.py",
    ),
    Fault(
        "The continued run is as long as the full run was",
        "pbprior/method/procedure.py",
        _BUILD,
        f"settings.prior.epochs = sgd.epochs{_NEXT}{_BUILD}",
        _LEAK,
    ),
    Fault(
        "A table's scales and categories come from all of S",
        "pbprior/data/readers/tables/source.py",
        "columns.fit(features, leading,",
        "columns.fit(features, reading.shuffle.order(len(features)),",
        "data/test_tables.py::test_preprocessing_sees_only_the_rows_set_aside",
    ),
    Fault(
        "Batch-norm statistics are those of w_T",
        "pbprior/method/procedure.py",
        _BUILD,
        f"{_BUILD}{_NEXT}prior.network.load_state_dict(dict(sgd.trained.named_buffers()), False)",
        _LEAK,
    ),
    Fault(
        "Dropout and batch norm stay in training mode",
        "pbprior/gaussian/gibbs.py",
        ".to(device).eval()",
        ".to(device).train()",
        _EVIDENCE,
    ),
    Fault(
        "A parameter trains outside the KL",
        "pbprior/gaussian/distributions.py",
        "kl = WhitenedKL(self)(shift, log_ratio).item()",
        f"shift[-10:] = 0{_NEXT}kl = WhitenedKL(self)(shift, log_ratio).item()",
        _EVIDENCE,
    ),
    Fault(
        "A prediction may depend on the rest of its batch",
        "pbprior/checks/behaviour.py",
        "if unsteady or not close(together, alone, 1e-3):",
        "if unsteady:",
        "api/test_checks.py",
    ),
    Fault(
        "The prior stops early by its error on all of S",
        "pbprior/training/sgd_run.py",
        "self.module, self.network = self._module(network)",
        f"self.examples = examples._examples if resume else examples{_NEXT}"
        "self.module, self.network = self._module(network)",
        _LEAK,
    ),
    Fault(
        "Validation may steer the first epoch",
        "callbacks/snapshot.py",
        "trainer.sanity_checking or not self._waiting",
        "True",
        "api/test_own_loop.py::test_validation_inside_the_first_epoch_is_refused",
    ),
    Fault(
        "Initial weights that were trained on S are accepted",
        "pbprior/commands/job.py",
        "require_untrained(network, self.data.examples)",
        "pass",
        "api/test_checks.py::test_a_trained_network_is_refused_unless_it_is_declared",
    ),
    Fault(
        "The Monte Carlo error is ignored",
        "pbprior/certificates/records.py",
        "bounder.bound(risk_upper, evidence.kl, prior_variance)",
        "bounder.bound(counts.risk, evidence.kl, prior_variance)",
        f"{_EVIDENCE}::test_the_bound_pays_for_the_monte_carlo_error",
    ),
    Fault(
        "Draws repeat across passes",
        "pbprior/gaussian/counting.py",
        "                wrong = ERROR",
        "                generator.manual_seed(seed + int(seen))\n                wrong = ERROR",
        _EVIDENCE,
    ),
    Fault(
        "Draws repeat across ranks",
        "pbprior/gaussian/counting.py",
        "seed + ranks.rank",
        "seed",
        _EVIDENCE,
    ),
    Fault(
        "The draws that chose Q also certify it",
        "pbprior/gaussian/estimation.py",
        "derive(self.seed, purpose)",
        "self.seed",
        "training/test_posterior.py::test_no_draws_are_used_twice",
    ),
    Fault(
        "Augmented inputs are certified",
        "pbprior/method/procedure.py",
        "bound_set = data.bound_set(k)",
        f"from pbprior.data import augment, examples{_NEXT}"
        f"x, y = next(data.bound_set(k).in_order(data.m)){_NEXT}"
        "bound_set = examples.Tensors(augment.augment(x, settings.sgd.augment), y)",
        _EVIDENCE,
    ),
    Fault(
        "A surrogate loss is reported as the error",
        "pbprior/gaussian/counting.py",
        "wrong = ERROR.event(predictions(next(logits)), labels)\n                turned",
        "wrong = next(logits).softmax(1).multinomial(1)[:, 0] != labels\n                turned",
        f"{_EVIDENCE}::test_a_narrow_margin_is_no_part_of_an_error",
    ),
    Fault(
        "The KL is averaged over the weights",
        "pbprior/gaussian/distributions.py",
        "kl = WhitenedKL(self)(shift, log_ratio).item()",
        "kl = WhitenedKL(self)(shift, log_ratio).item() / len(shift)",
        "gaussian/test_distributions.py",
    ),
    Fault(
        "The KL is kept in float32",
        "pbprior/gaussian/distributions.py",
        "WhitenedKL(self)(shift, log_ratio)",
        "WhitenedKL(self).float()(shift.float(), log_ratio.float())",
        "gaussian/test_distributions.py",
    ),
    Fault(
        "The KL is read before the last step",
        "pbprior/method/certifier.py",
        "        return self.ranks.first(module.candidates())",
        f"        self._kl = lambda _: float(module.status.rpartition(' ')[2]){_NEXT}"
        "return self.ranks.first(module.candidates())",
        _EVIDENCE,
    ),
    Fault(
        "Batch means are averaged",
        "pbprior/gaussian/counting.py",
        "errors += ERROR.count(predictions(gibbs.logits_at(weights, inputs)), labels)",
        "rate = (predictions(gibbs.logits_at(weights, inputs)) != labels).double().mean()\n"
        "            batches = -(-len(examples) // gibbs.batch_size)\n"
        "            errors += round(rate.item() * len(examples) / batches)",
        _EVIDENCE,
    ),
    Fault(
        "τ or β is optimised and not paid for",
        "pbprior/bounds/ledger.py",
        "(trade_off.weight if trade_off else 1.0)",
        "1.0",
        "bounds/test_ledger.py",
    ),
    Fault(
        "λ is optimised and not paid for",
        "pbprior/bounds/ledger.py",
        "weight = variance.weight * ",
        "weight = ",
        "bounds/test_ledger.py",
    ),
    Fault(
        "λ stays between the points of its grid",
        "pbprior/bounds/grids.py",
        "max(1, round(self.b * (math.log(self.c) - math.log(value))))",
        "max(1, self.b * (math.log(self.c) - math.log(value)))",
        "bounds/test_ledger.py",
    ),
    Fault(
        "k is optimised and not paid for",
        "pbprior/bounds/ledger.py",
        "round_down(1 / len(self.ks))",
        "1.0",
        "bounds/test_ledger.py",
    ),
    Fault(
        "Tuning with data.limit sees the bound set",
        "pbprior/data/reading.py",
        "hashed_order(self.seed, count)[: self.limit]",
        "hashed_order(self.seed, count)[-(self.limit or 0) :]",
        "data/test_split.py",
    ),
    Fault(
        "A copy of the network may reach the original",
        "pbprior/checks/architecture.py",
        "            require_no_faults(network, find(network, inputs))\n",
        "",
        f"{_SHARING}::test_the_attribute_is_named_before_any_training",
    ),
    Fault(
        "An own loop's snapshots may follow its later training",
        "pbprior/commands/job.py",
        "if callback.witness:",
        "if False:",
        f"{_SHARING}::test_snapshots_that_follow_the_state_of_an_own_loop_are_refused",
    ),
    Fault(
        "functional_call may miss a weight",
        "pbprior/checks/copies.py",
        "if missed.found or not close(outputs(loaded, inputs), swapped):",
        "if False:",
        f"{_SHARING}::test_the_attribute_is_named_before_any_training",
    ),
    Fault(
        "A new instance may differ from the certified one",
        "pbprior/checks/instances.py",
        "if not agree:",
        "if False:",
        f"{_SHARING}::test_the_attribute_is_named_before_any_training",
    ),
    Fault(
        "A rare branch may use weights that are not stored",
        "pbprior/gaussian/counting.py",
        "int(foreign) == 0 and int(differing) <= near_ties(len(examples)),",
        "True,",
        f"{_SHARING}::test_a_branch_that_only_the_last_example_takes_is_found",
    ),
    Fault(
        "The export is silent about the attention fast path",
        "pbprior/checks/instances.py",
        "if not same(fused=True, gradients=False):",
        "if False:",
        f"{_SHARING}::test_the_export_says_which_switch_its_class_needs",
    ),
    Fault(
        "The dense path is trusted without real weights",
        "pbprior/gaussian/gibbs.py",
        "return bool((torch.cat(real) - sampled).abs().max() <= 1e-3 * sampled.abs().max())",
        "return True",
        "gaussian/test_gibbs.py::test_the_dense_path_is_not_trusted_until_real_weights_agree",
    ),
    Fault(
        "The split shares NumPy's stream",
        "pbprior/data/reading.py",
        'if self.kind == "legacy":',
        "if True:",
        "data/test_split.py::test_rows_that_other_code_picks_with_the_same_seed_fall_on_both_sides",
    ),
    Fault(
        "A Trainer loads a stray checkpoint under SLURM",
        "pbprior/training/trainers.py",
        'overrides["default_root_dir"] = root',
        "pass",
        "cli/test_resume.py::test_under_slurm_no_trainer_loads_a_stray_checkpoint",
    ),
    Fault(
        "A stored number is repeated without being verified",
        "pbprior/storage/run_folder.py",
        "record = verify(self.path, missing_ok=True).certificate",
        f"from pbprior.certificates.reading import parse{_NEXT}"
        "record = parse(self.read(CERTIFICATE), CERTIFICATE)",
        "verification/test_formats.py::test_no_command_repeats_an_edited_number",
    ),
    Fault(
        "A warning is left out of the certificate",
        "pbprior/data/module.py",
        "warnings=tuple(warnings)",
        "warnings=()",
        "cli/test_own_data.py::test_warnings_stay_with_the_certificate_wherever_it_is_shown",
    ),
    Fault(
        "Tuning is declared and not paid for",
        "pbprior/bounds/ledger.py",
        "weight / self.family_size",
        "weight",
        _LARGE_KL,
    ),
    Fault(
        "Only one of the tensors' λs is paid for",
        "pbprior/bounds/grids.py",
        "math.prod(option.weight for option in options)",
        "options[0].weight",
        _LARGE_KL,
    ),
    Fault(
        "The drawn network's β is not paid for",
        "pbprior/bounds/deployable.py",
        "round_down(delta * beta.weight)",
        "delta",
        _LARGE_KL,
    ),
    Fault(
        "Rows of one group fall on both sides of the split",
        "pbprior/data/module.py",
        "replace(self.reading.shuffle, groups=source.groups)",
        "self.reading.shuffle",
        "cli/test_claims.py::test_no_group_falls_on_both_sides_or_counts_twice",
    ),
    Fault(
        "A threshold from a grid is not paid for",
        "pbprior/bounds/claims.py",
        "share / grid_size",
        "share",
        "bounds/test_claims.py::test_a_threshold_from_a_grid_pays_for_the_grid",
    ),
    Fault(
        "Class weights come from all the labels",
        "pbprior/method/stages.py",
        "data.prior_set(min(settings.ks)).labels",
        "data.examples.labels",
        "cli/test_claims.py::test_balanced_weights_come_from_s_k_and_raise_the_recall",
    ),
    Fault(
        "A user's recipe may read later examples",
        "pbprior/method/leaks.py",
        "if not stages.recipe.is_own:",
        "if True:",
        "api/test_recipes.py::test_an_unsound_recipe_is_refused_before_training",
    ),
    Fault(
        "A recipe may carry state from the full run to a prior",
        "pbprior/method/stages.py",
        "require_repeated(before, self.trial(), self.trainers.device)",
        "pass",
        "api/test_recipes.py::test_state_that_shows_only_after_the_full_run_is_refused_then",
    ),
    Fault(
        "A prediction depends on its batch's padding",
        "pbprior/checks/padding.py",
        "if examples.lengths is None:\n        return False",
        "if True:\n        return False",
        "api/test_ordinary.py::test_what_a_loader_cannot_do_is_named",
    ),
)
