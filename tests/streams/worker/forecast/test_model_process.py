import multiprocessing

import numpy as np
import pytest

from forecasting.load.dimensions import ContextWindows
from forecasting.load.model import Model
from streams.worker.forecast.models.model_process import ModelProcess
from tests.live import wait_until


@pytest.mark.slow
def test_the_process_predicts_like_the_model_restarts_after_a_crash_and_ends_with_its_owner() -> None:
    values = np.linspace(0, 1, 200, dtype=np.float32)
    windows = ContextWindows(values, np.array([0]), np.array([100]), np.array([60.0]), np.array([True]))
    existing_children = set(multiprocessing.active_children())
    model = ModelProcess(None)
    [child] = set(multiprocessing.active_children()) - existing_children
    child.kill()
    child.join()
    np.testing.assert_allclose(model.predict(windows).quantiles, Model.load().predict(windows).quantiles, atol=1e-5)
    assert model.version == Model.load().version
    del model
    wait_until(lambda: set(multiprocessing.active_children()) <= existing_children)
