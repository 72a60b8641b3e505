from tests.regularizers.conftest import seeded_in_float64

__all__ = ["seeded_in_float64"]
