"""Logs a route that keeps failing. An agent shows its user no result's warnings."""

import logging
from collections import Counter

from kenroute.cascades.walk import Walk
from kenroute.errors import NotCarried, Unsupported

_TOLD_AT = (3, 30, 300, 3000)  # failures in a row, and then at each multiple of the last
_log = logging.getLogger(__name__)


class Failing:
    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()

    def see(self, walk: Walk) -> None:
        for route, draft in walk.drafts.items():
            if not (draft.error or draft.fault):
                self._streaks.pop(route, None)
        troubles = {route: str(draft.error or draft.fault) for route, draft in walk.drafts.items() if draft.fault}
        for route, error in walk.errors.items():
            if isinstance(error, NotCarried) or not isinstance(error, Unsupported):
                troubles[route] = str(error)
        for route, trouble in troubles.items():
            count = self._streaks[route] = self._streaks[route] + 1
            if count in _TOLD_AT or count % _TOLD_AT[-1] == 0:
                _log.warning("route %s has failed %d times in a row: %r", route, count, trouble)
