"""Builds `squeue --json` output in the shapes of Slurm's published OpenAPI schemas."""

import json
from typing import Any

# 38 is Slurm 22.05, 40 is 23.11 and 44 is 25.11. For 39, the sample only mixes plain and flagged numbers.
SCHEMA_VERSIONS = (38, 39, 40, 44)
COUNT_FIELDS = (
    *("array_job_id", "array_task_id", "array_max_tasks", "het_job_id", "het_job_offset"),
    *("cpus", "node_count", "tasks", "priority", "time_limit"),
)
TIME_FIELDS = ("submit_time", "eligible_time", "start_time", "end_time", "deadline")
UNLIMITED = "unlimited"


def build_record(job_id: int, **fields: Any) -> dict[str, Any]:
    """Return a pending job's record in the shape of version 38."""
    record: dict[str, Any] = dict.fromkeys((*COUNT_FIELDS, *TIME_FIELDS, "restart_cnt", "exit_code"), 0)
    record |= {"job_id": job_id, "job_state": "PENDING", "array_task_id": None, "priority": 100, "time_limit": 30}
    record |= {"cpus": 2, "node_count": 1, "tres_req_str": "cpu=2,mem=4G,node=1,billing=2", "tres_alloc_str": ""}
    record |= {"user_name": "ada", "account": "physics", "name": "train", "partition": "batch", "qos": "normal"}
    return record | {"comment": "", "nodes": "", "batch_flag": True, "flags": [], "job_resources": {}} | fields


def format_queue(*records: dict[str, Any], version: int = 38) -> str:
    jobs = [_convert_record(record, version) for record in records]
    return json.dumps({"meta": {"plugin": {}}, "jobs": jobs, "errors": [], "warnings": []})


def _wrap_number(value: Any) -> dict[str, Any]:
    return {"set": isinstance(value, int), "infinite": value == UNLIMITED, "number": value if type(value) is int else 0}


def _convert_record(record: dict[str, Any], version: int) -> dict[str, Any]:
    if version == 38:
        return record | ({"time_limit": 2**32 - 1} if record["time_limit"] == UNLIMITED else {})
    record = record | {name: _wrap_number(record[name]) for name in COUNT_FIELDS}
    status = record["exit_code"]
    if version == 39:
        return record | {"exit_code": _wrap_number(status)}
    signal = {"id": _wrap_number(status & 0x7F or None), "name": ""}
    record |= {name: _wrap_number(record[name]) for name in TIME_FIELDS}
    record["exit_code"] = {"status": ["SUCCESS"], "return_code": _wrap_number(status >> 8), "signal": signal}
    record["tres_per_node"] = record.get("tres_per_node", "").replace("gres:", "gres/")
    record["job_state"] = ["CANCELLED", "COMPLETING"] if record["job_state"] == "COMPLETING" else [record["job_state"]]
    return record | ({"step_id": {"job_id": _wrap_number(record["job_id"])}} if version >= 44 else {})
