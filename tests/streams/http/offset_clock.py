"""`lowtide`, with a clock that is shifted by the seconds in the file `clock-offset` of the working directory."""

import time
from pathlib import Path

from streams.cli.main import main
from streams.runtime.clock import Clock

if __name__ == "__main__":
    Clock.now = lambda _: time.time() + float(Path("clock-offset").read_text())
    main()
