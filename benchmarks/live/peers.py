"""Latest-sample aggregation in other stream engines: `peers.py ENGINE BROKER TOPIC RECORD_COUNT DIRECTORY`.

Prints the wall and CPU seconds from the first record to the last. It needs only the engine and orjson, so it can
run in another environment. Neither engine validates a sample or keeps its history, as Lowtide does.
"""

import asyncio
import os
import sys
import time
from typing import Any

import orjson

ENGINE, BROKER, TOPIC, RECORD_COUNT, DIRECTORY = sys.argv[1:]
processed_count, start_times = 0, (0.0, 0.0)


def count_record(_: Any = None) -> None:
    global processed_count, start_times
    processed_count += 1
    if processed_count == 1:
        start_times = time.perf_counter(), time.process_time()
    elif processed_count == int(RECORD_COUNT):
        print(time.perf_counter() - start_times[0], time.process_time() - start_times[1], flush=True)
        os._exit(0)


def run_quix() -> None:
    from quixstreams import Application

    app = Application(
        BROKER, consumer_group="quix", auto_offset_reset="earliest", state_dir=DIRECTORY, loglevel="ERROR"
    )
    samples = app.dataframe(app.topic(TOPIC))
    samples.update(lambda sample, state: state.set("newest", sample), stateful=True).update(count_record)
    app.run()


async def run_faust() -> None:
    import faust

    app = faust.App("faust", broker=f"kafka://{BROKER}", web_enabled=False, datadir=DIRECTORY, topic_partitions=8)
    newest = app.Table("newest")

    @app.agent(app.topic(TOPIC, value_serializer="raw", key_serializer="raw"))
    async def store_samples(stream: Any) -> None:
        async for value in stream:
            sample = orjson.loads(value)
            newest[sample["node"]] = sample
            count_record()

    await app.start()
    await asyncio.Event().wait()


run_quix() if ENGINE == "quix" else asyncio.run(run_faust())
