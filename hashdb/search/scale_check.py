"""The warning for a query whose scale matters, and is not the store's."""

import numpy as np
from numpy.typing import NDArray

from hashdb.report import log_notes
from hashdb.scale import Lengths, query_warning
from hashdb.storage.catalog import Catalog


def warn_of_scale(stored: Catalog, modality: str, queries: NDArray[np.float32]) -> None:
    if (usual := stored.lengths.get(modality)) and (warning := query_warning(modality, queries, Lengths(*usual))):
        log_notes([warning])
