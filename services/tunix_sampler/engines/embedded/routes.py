"""Remembers which experts each cached token passed through, for router replay.

A token in the cache is not computed again, so its route is kept beside it, on the host, by slot.
"""

import numpy as np

from tunix_common.models.routes import RouteFormat
from tunix_sampler.engines.embedded.cache_shape import CacheSize
from tunix_sampler.engines.embedded.scheduler import StepPlan


class RouteRecorder:
    """Collects the routes for each sequence whose request asks for them."""

    def __init__(self, size: CacheSize, routes: RouteFormat) -> None:
        self._page_size = size.page_size
        shape = (size.pages, size.page_size, routes.layers, routes.per_token)
        self._by_page = np.zeros(shape, routes.dtype)
        self._by_slot = self._by_page.reshape(-1, *shape[2:])

    def record(self, plan: StepPlan, routes: np.ndarray) -> None:
        """Takes the routes of a step's tokens, before its sampled ones are added to their sequences."""
        rows = plan.rows
        if plan.copies:
            sources, targets = np.transpose(plan.copies)
            self._by_page[targets] = self._by_page[sources]
        self._by_slot[rows.slots(self._page_size)] = routes[: len(rows.tokens)]
        ends = rows.offsets[1:].tolist()
        for sequence, row in zip(plan.sampling, plan.sampled_rows, strict=True):
            start, end = sequence.routed, len(sequence.path.tokens)
            if start is None or start == end:
                continue
            if start < end - 1:
                depths, places = np.divmod(np.arange(start, end - 1), self._page_size)
                sequence.routes.append(self._by_page[sequence.path.table[depths], places])
            sequence.routes.append(routes[ends[row] - 1 : ends[row]])
            sequence.routed = end
