"""The mathematics of the certificate. Nothing here imports torch.

`ledger` divides δ. Every bound below is computed at the part that the ledger gives it.

The Gibbs classifier's bound:
    `monte_carlo` bounds its empirical risk from the counts of errors under random weights, and
    `ledger.Bounder` applies one of the `inequalities`, with a λ from one of the `grids`.

One classifier's claims:
    1. `sample.Sample` holds its answers on the held-out rows, and their losses under one of
       the `risks`. For a target, `thresholds` chooses one of the `rules`.
    2. `Sample.assess` counts each of the `rates` as a `tally.Tally`, which bounds its own mean
       by the `exact` bound. A drawn network has `betting` instead.
    3. `claimer` says which rates are claimed, and turns their bounds into `claims`.
    `verify` repeats the third step on the stored tallies.
"""
