"""What Prometheus reads. With several workers, its client adds up their counts through a folder."""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Metrics:
    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        self.seconds = Histogram(
            "banditlib_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=own
        )
        self.errors = Counter("banditlib_errors", "Requests that were refused", ["route", "status"], registry=own)
        self.unseen_users = Counter("banditlib_unseen_users", "Decisions for a user that the model lacks", registry=own)
        self.unseen_items = Counter("banditlib_unseen_items", "Candidates that the model lacks", registry=own)
        self.failed_refreshes = Counter("banditlib_failed_refreshes", "Failures to read the run", registry=own)
        self.lost_records = Counter(
            "banditlib_lost_records", "Records of answered requests that were lost", registry=own
        )
        self.model_age = Gauge(
            "banditlib_model_age_seconds", "Since the model was committed", multiprocess_mode="mostrecent", registry=own
        )

    def page(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        of_all_workers = CollectorRegistry()
        multiprocess.MultiProcessCollector(of_all_workers)  # type: ignore[no-untyped-call]
        return generate_latest(of_all_workers)
