"""Training a table's linear members, on the splits that its networks use."""

from collections.abc import Sequence

from scipy import sparse

from corral.data.features import Features
from corral.ensembles.linear import LinearCandidate
from corral.ensembles.tables import candidates_of
from corral.estimators.linear_inputs import linear_inputs
from corral.estimators.ngrams import Vocabulary, fit_ngrams
from corral.families.linear import LinearFamily
from corral.families.table import TableFamily
from corral.models.heads import head_sizes
from corral.trials.runner import TrialRunner
from corral.trials.types import Trial, TrialConfig
from corral.validation.splits import Split

_MOST_NGRAMS = 200_000
_MOST_NGRAM_WEIGHTS = 1_500_000  # over all outputs


def linear_family(
    networks: TableFamily, features: Features, training_rows: int
) -> tuple[LinearFamily, list[Vocabulary]]:
    """For the networks' rows, of which only the first ``training_rows`` decide which n-grams are read."""
    vocabularies: list[Vocabulary] = []
    blocks: list[sparse.csr_array] = []
    if features.texts is not None and networks.heads:
        most = min(_MOST_NGRAMS, _MOST_NGRAM_WEIGHTS // sum(head_sizes(networks.tasks)))
        vocabularies, blocks = fit_ngrams(features.texts, training_rows, most)
    flags, codes = networks.inputs.flags.cpu().numpy(), networks.inputs.codes.cpu().numpy()
    inputs = linear_inputs(features, flags, codes, networks.layout, blocks)
    targets = {head: networks.targets[int(head)] for head in networks.heads}
    ngrams = sum(block.shape[1] for block in blocks)
    return LinearFamily(inputs, ngrams, networks.heads, targets, networks.weights), vocabularies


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
