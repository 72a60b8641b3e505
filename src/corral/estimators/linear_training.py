"""Training a table's linear members, on the splits that its networks use."""

from collections.abc import Sequence

from corral.ensembles.linear import LinearCandidate
from corral.ensembles.tables import candidates_of
from corral.families.linear import LinearFamily
from corral.families.table import TableFamily
from corral.models.linear import LinearInputs
from corral.trials.runner import TrialRunner
from corral.trials.types import Trial, TrialConfig
from corral.validation.splits import Split


def linear_family(networks: TableFamily, inputs: LinearInputs, ngrams: int = 0) -> LinearFamily:
    targets = {head: networks.targets[int(head)] for head in networks.heads}
    return LinearFamily(inputs, ngrams, networks.heads, targets, networks.weights)


def train_linear(
    runner: TrialRunner, configs: Sequence[TrialConfig], splits: Sequence[Split], seconds: float | None
) -> list[LinearCandidate]:
    """The points of each path. A linear model needs no seed, so a split that recurs is fitted once."""
    distinct = {id(split.train): split for split in splits}
    trials = [Trial(config, split, 0, keep_states="all") for config in configs for split in distinct.values()]
    results, candidates = iter(runner.run(trials, seconds=seconds, resume=True)), []
    for config in configs:
        by_split = {key: next(results) for key in distinct}
        points = candidates_of([by_split[id(split.train)] for split in splits])
        candidates += [LinearCandidate(each, config.settings.reads_text) for each in points]
    return candidates
