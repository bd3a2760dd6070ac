import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, signal, sys
from streams.runtime.signals import run_until_signal

async def main(stop_event):
    signal.raise_signal(signal.SIGTERM)
    await stop_event.wait()
    for _ in range(2):
        try:
            await asyncio.sleep(1)
            print("completed")
        except asyncio.CancelledError:
            print("cancelled")

asyncio.run(run_until_signal(main, {arguments}))
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("0", "cancelled completed"), ("0, 0.01", "cancelled cancelled"), ("60", "completed completed")],
)
def test_sigterm_cancels_after_the_grace_period_and_repeats_only_with_an_interval(arguments, expected):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM.format(arguments=arguments)], text=True)
    assert output.split() == expected.split()


SWALLOWING_PROGRAM = """
import asyncio, contextlib, signal
from streams.runtime.signals import run_interruptible

async def swallow_first_cancellation():
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await asyncio.Event().wait()

async def main():
    background_task = asyncio.create_task(swallow_first_cancellation())
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
    await swallow_first_cancellation()

try:
    run_interruptible(main())
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_ends_tasks_that_swallow_a_cancellation():
    assert subprocess.check_output([sys.executable, "-c", SWALLOWING_PROGRAM], text=True) == "interrupted\n"
