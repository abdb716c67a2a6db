import collections
import contextlib

from gaudi_standin import execution, stats


class MetricNotFound(Exception):
    pass


def _compilations(counts, fallback_ops):
    return [("TotalNumber", counts["compilations"]), ("TotalTime", 0), ("AvgTime", 0.0)]


def _cpu_fallbacks(counts, fallback_ops):
    return [("TotalNumber", counts["cpu_fallbacks"]), ("FallbackOps", dict(fallback_ops))]


def _defragmentations(counts, fallback_ops):
    return [("TotalNumber", 0)]


def _totals():
    return collections.Counter(stats.counts), execution.fallback_ops.copy()


class Metric:
    def __init__(self, report):
        self._report, self._end = report, None
        self.reset()

    def reset(self):
        self._start = self._end or _totals()

    def stop(self):
        self._end = _totals()

    def stats(self):
        return self._report(*(end - start for end, start in zip(self._end or _totals(), self._start, strict=True)))


_REPORTS = {
    "graph_compilation": _compilations,
    "cpu_fallback": _cpu_fallbacks,
    "memory_defragmentation": _defragmentations,
}
_since_start = {name: Metric(report) for name, report in _REPORTS.items()}


def metric_global(name):
    return _since_start.get(name)


@contextlib.contextmanager
def metric_localcontext(name):
    if name not in _REPORTS:
        raise MetricNotFound(name)
    metric = Metric(_REPORTS[name])
    try:
        yield metric
    finally:
        metric.stop()
