"""`pbprior audit` and `pbprior.audit`."""

from pbprior.checks.architecture import require_certifiable
from pbprior.commands.job import Job, load
from pbprior.method.leaks import Loop, loop_priors, own_priors, require_no_leak


def audit(job: Job, train: Loop | None = None) -> str:
    """`train` is the user's own loop, whose snapshots are then compared."""
    load(job.data, job.trainers)
    if train is None:
        require_certifiable(job.untrained, job.data, job.build)
        build = own_priors(job.network(), job.settings, job.trainers)
    else:
        build = loop_priors(job.network(), job.settings, train)
    return require_no_leak(build, job.data, job.settings.ks)
