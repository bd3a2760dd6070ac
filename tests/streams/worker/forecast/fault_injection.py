"""The `lowtide` command, with a model that raises or blocks while a file `throw` or `hang` exists."""

import time
from pathlib import Path

from forecasting.load.model import Model
from streams.cli.main import main

original_predict = Model.predict


def predict_with_faults(model, windows):
    while Path("hang").exists():
        time.sleep(0.05)
    if Path("throw").exists():
        raise RuntimeError("injected fault")
    return original_predict(model, windows)


Model.predict = predict_with_faults  # the model's process imports this module too

if __name__ == "__main__":
    main()
