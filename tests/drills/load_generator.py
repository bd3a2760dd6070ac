"""Generates steady load through the public contract: submits jobs, and simulates the nodes that run them."""

import math
import random
import threading
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

import orjson
from confluent_kafka import Producer

from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.drills.auditor import audit_decisions
from tests.live import TIMEOUT_SECONDS, TopicReader, wait_until

JOBS_PER_SECOND = 25
MAX_ACTIVE_JOBS = 200  # so that the backlog of an outage clears quickly
NODES_PER_POOL = 3
HEARTBEAT_SECONDS = 2.0


class DrillLoadGenerator:
    def __init__(self, kafka: KafkaSettings, pools: Sequence[str], seed: int) -> None:
        self.topics, self.pools, self.random = Topics(kafka), pools, random.Random(seed)
        self.nodes = {
            f"{pool}-n{index}": {"type": "node.up", "pool": pool, "cpu": 16, "memory": "64Gi", "gpu": 4}
            for pool in pools
            for index in range(NODES_PER_POOL)
        }
        self.jobs: dict[str, dict[str, Any]] = {}
        self.ended: set[str] = set()
        self.services = {f"{pool}-service" for pool in pools}  # these jobs run during every fault
        self.silent_nodes: set[str] = set()
        self.is_submitting = self.is_sending_malformed = False
        self.malformed_count = 0
        self._running: dict[str, tuple[float, dict[str, Any]]] = {}
        self._placed: set[str] = set()
        self._job_numbers = count(1)
        self._delayed: list[dict[str, Any]] = []
        self._producer = Producer({"bootstrap.servers": kafka.broker, "log_level": 0})
        self.decisions = TopicReader(kafka.broker, self.topics.decisions)
        self._committed = TopicReader(kafka.broker, self.topics.decisions, "read_committed")
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        self.decisions.close()
        self._committed.close()

    def build_job(self, name: str, pool: str, **fields: Any) -> dict[str, Any]:
        """Return a `job.submitted` event for job `name` in `pool` with `fields`, and register the job for the audit."""
        self.jobs[name] = {"type": "job.submitted", "pool": pool, "job": name, "cpu": 1} | fields
        return self.jobs[name]

    def send_event(self, event: dict[str, Any]) -> None:
        self._producer.produce(self.topics.get_input_topic(event["type"]), orjson.dumps(event))

    def wait_for_progress(self, job_count: int = 5) -> None:
        """Wait until `job_count` jobs submitted after this call have ended in every pool."""
        earlier_jobs = set(self.jobs)

        def count_ended_jobs(pool: str) -> int:
            return sum(self.jobs[job]["pool"] == pool for job in self.ended.copy() - earlier_jobs if job in self.jobs)

        wait_until(lambda: min(map(count_ended_jobs, self.pools)) >= job_count)

    def drain_and_audit(self) -> list[str]:
        self.is_submitting = self.is_sending_malformed = False
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self._committed.poll(0.1)
            # Copied, since the generator thread is still running. Jobs are copied last, so they include each decision's
            # job.
            decisions, jobs = list(self.decisions.values), dict(self.jobs)
            ids = {decision["id"] for decision in decisions}
            committed = [decision for decision in self._committed.values if decision["id"] in ids]
            placed, ended = (
                {decision["job"] for decision in decisions if decision["type"] == decision_type}
                for decision_type in ("place", "end")
            )
            if jobs.keys() - self.services <= ended and self.services <= placed and len(committed) >= len(ids):
                break
        return audit_decisions(self.nodes, jobs, self.services, decisions, committed)

    def _run(self) -> None:
        for pool in self.pools:
            self.send_event(self.build_job(f"{pool}-service", pool, runtime="forever", tier="gold"))
        heartbeat_time = submit_time = 0.0
        while not self._stop.is_set():
            now = time.monotonic()
            if now >= heartbeat_time:
                heartbeat_time = now + HEARTBEAT_SECONDS
                self._send_heartbeats()
            if self.is_submitting and now >= submit_time and len(self.jobs) - len(self.ended) < MAX_ACTIVE_JOBS:
                submit_time = now + 3 / JOBS_PER_SECOND
                self._submit_jobs()
            for decision in self.decisions.poll():
                self._handle_decision(decision, now)
            for job, (end_time, placement) in list(self._running.items()):
                if end_time <= now:
                    del self._running[job]
                    self._report_event({"type": "job.started", "pool": placement["pool"], "job": job})
                    self._report_event({"type": "job.finished", "pool": placement["pool"], "job": job})
            while self._delayed and (not self.is_sending_malformed or len(self._delayed) > 10):
                self.send_event(self._delayed.pop(self.random.randrange(len(self._delayed))))
            self._producer.poll(0)

    def _submit_jobs(self) -> None:
        pool = self.random.choice(self.pools)
        for _ in range(3):
            resources = self.random.choice(({"cpu": 4}, {"gpu": 1}, {"gpu": 0.5}, {"cpu": 2, "replicas": 3}, {}))
            self._report_event(self.build_job(f"job-{next(self._job_numbers)}", pool, runtime=2, **resources))

    def _report_event(self, event: dict[str, Any]) -> None:
        if not self.is_sending_malformed:
            self.send_event(event)
            return
        self._delayed += [event] * self.random.randint(1, 3)
        if self.random.random() < 0.2:
            self.malformed_count += 1
            encoded = orjson.dumps(event)
            self._producer.produce(
                self.topics.jobs, self.random.choice((encoded[:-3], b"\xff\x00", b"17", b"{}", None))
            )

    def _handle_decision(self, decision: dict[str, Any], now: float) -> None:
        job = decision.get("job", "")
        if decision["type"] == "place" and job not in self._placed:
            self._placed.add(job)
            self._running[job] = (math.inf if job in self.services else now + self.random.uniform(0.1, 0.8), decision)
        elif decision["type"] in ("end", "reject"):
            self.ended.add(job)

    def _send_heartbeats(self) -> None:
        for node in self.nodes.keys() - self.silent_nodes:
            running_replicas = [
                {"job": job, "replica": replica}
                for job, (_, placement) in self._running.items()
                for replica, slot in enumerate(placement["slots"])
                if slot["node"] == node
            ]
            self.send_event(self.nodes[node] | {"node": node, "running": running_replicas})
            self.send_event({"type": "metric", "node": node, "cpu": min(1, len(running_replicas) / 16)})
