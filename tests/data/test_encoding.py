import numpy as np
import pytest

from corral.data.encoding import Encoder
from corral.data.features import Features


@pytest.mark.parametrize("distinct", [3, 4, 5, 64, 65, 128, 129, 2000])
def test_bins_and_flags_agree_with_a_search_and_a_comparison(distinct):
    rng = np.random.default_rng(distinct)

    def draw(reach):
        numbers = np.column_stack([rng.integers(-reach, distinct + reach, 3000), rng.integers(7, size=3000)])
        return Features(numbers.astype(np.float32), rng.integers([distinct + reach, 3], size=(3000, 2)))

    encoder, new = Encoder.fit(draw(0), [distinct + 2, 3]), draw(2)
    on_edges = encoder.edges[0, np.isfinite(encoder.edges[0])]
    new.numbers[: len(on_edges), 0] = on_edges
    encoded = encoder.apply(new)
    for column, (edges, count) in enumerate(zip(encoder.edges, encoder.layout.bin_counts, strict=True)):
        bins = np.floor((encoded.positions[:, column] + 1) / 2 * count)
        np.testing.assert_array_equal(bins, edges.searchsorted(new.numbers[:, column]))
    np.testing.assert_array_equal(encoded.flags, new.codes[:, encoder.flagged[0]] == encoder.flagged[1])
