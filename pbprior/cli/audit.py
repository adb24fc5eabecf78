"""pbprior audit"""

from jsonargparse import ArgumentParser, Namespace

from pbprior.checks.architecture import require_certifiable
from pbprior.checks.leaks import own_priors, require_no_leak
from pbprior.cli.fit import network_and_data, settings_and_stages


def run(config: Namespace, parser: ArgumentParser) -> None:
    settings, stages = settings_and_stages(config, parser)
    network, build, data = network_and_data(config, settings, stages)
    require_certifiable(network, data, build)
    found = require_no_leak(own_priors(network, settings, stages), data, settings.ks)
    if stages.ranks.is_first:
        print(found)
