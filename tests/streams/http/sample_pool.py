"""A small pool with a job in every state, and names that contain HTML and terminal escape sequences."""

import time
from urllib.parse import quote

import orjson

from tests.live import ContractClient, wait_until

HTML_INJECTION = '<img src=x onerror="window.hacked=1">{a}/b?c#d%'
TERMINAL_ESCAPES = "\x9b2J[bold]x[/bold]\u202e"


def populate_pool(client: ContractClient, wait_for_response) -> None:
    """Send the sample events through `client`, and wait for their decisions and the node's forecast.

    The region and node names start with `client.pool`.
    """
    pool, now = client.pool, time.time()
    region, hour = f"{pool}-region", now // 3600 * 3600
    hourly_carbon = [(hour_offset, 500 if hour_offset < 6 else 100) for hour_offset in range(-24, 60)]
    client.send_events(
        *(
            {
                "type": "grid",
                "region": region,
                "start": hour + 3600 * hour_offset,
                "carbon": carbon,
                "price": carbon / 5,
            }
            for hour_offset, carbon in hourly_carbon
        ),
        *(
            {
                "type": "metric",
                "node": f"{pool}-node",
                "time": now - 60 * age_minutes,
                "cpu": 0.3 + age_minutes % 5 / 50,
            }
            for age_minutes in range(60, -1, -1)
        ),
        {"type": "node.up", "node": f"{pool}-node", "region": region, "cpu": 16, "memory": "64Gi", "gpu": 2},
        {
            "type": "node.up",
            "node": HTML_INJECTION,
            "region": TERMINAL_ESCAPES,
            "cpu": 1,
            "memory": "1Gi",
            "labels": {HTML_INJECTION: HTML_INJECTION},
        },
        {"type": "node.drain", "node": "never-up"},
    )
    wait_until(lambda: len(wait_for_response(f"/nodes?pool={pool}")["nodes"]) == 2)
    wait_until(
        lambda: min((wait_for_response(f"/grid/{quote(region)}?pool={pool}")["carbon"] or {"p50": [0]})["p50"]) == 100
    )
    job = {
        "type": "job.submitted",
        "cpu": 2,
        "home": region,
        "runtime": "1h",
        "watts": 500,
        "payload": "secret-payload",
    }
    jobs = (
        job | {"job": "done"},
        job | {"job": "runs", "gpu": 1, "queue": "ml/vision", "user": "ada"},
        job | {"job": "held", "max_delay": "12h"},
        job
        | {
            "job": HTML_INJECTION,
            "cpu": 64,
            "name": HTML_INJECTION,
            "user": TERMINAL_ESCAPES,
            "queue": TERMINAL_ESCAPES.replace("/", ""),
        },
        job | {"job": "misspelt", "gpus": 1},
    )
    # One record, so that they arrive in this order.
    client.send_raw_records(client.topics.jobs, orjson.dumps([submit | {"pool": pool} for submit in jobs]))
    client.wait_for_decision("place", "done")
    client.send_events({"type": "job.finished", "job": "done"})
    for decision_type, name in (
        ("end", "done"),
        ("place", "runs"),
        ("defer", "held"),
        ("defer", HTML_INJECTION),
        ("reject", "misspelt"),
    ):
        client.wait_for_decision(decision_type, name)
    wait_for_response(f"/forecasts/{pool}-node")
