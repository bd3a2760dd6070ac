import numpy as np
import pytest

import streams.offline.federation  # noqa: F401 - disables telemetry before flwr is imported
from policies.errors import LowtideError

pytest.importorskip("flwr", reason="needs the federate extra")

from streams.offline.federation import secagg

ZEROS = np.zeros(2000, np.float32)


class FakeSites:
    """Site N's update is N / 100. `dropout_stages` maps a site to the first stage, of four, with no response."""

    def __init__(self, count: int, dropout_stages: dict[int, int] | None = None) -> None:
        self.clients = {site_id: secagg.SecAggClient(site_id, ZEROS + site_id / 100) for site_id in range(1, count + 1)}
        self.dropout_stages, self.responses = dropout_stages or {}, []

    def exchange_records(self, requests):
        connected = [site for site in requests if len(self.responses) < self.dropout_stages.get(site, 4)]
        self.responses.append({site: self.clients[site].handle_request(requests[site]) for site in connected})
        return self.responses[-1]

    def aggregate_updates(self):
        return secagg.aggregate_updates(list(self.clients), self.exchange_records)


def test_aggregation_returns_the_mean_and_each_response_is_uniformly_masked():
    from flwr.common import bytes_to_ndarray

    sites = FakeSites(3)
    assert sites.aggregate_updates() == pytest.approx(ZEROS + 0.02, abs=1e-5)
    for response in sites.responses[2].values():
        records = secagg.deserialize_records(response)
        masked = bytes_to_ndarray(records["secaggplus_configs"]["masked_params"][1])
        assert np.histogram(masked, 4, (0, 2**32))[0].min() > 350  # of 500 expected, which is 7 deviations
        assert not any(len(arrays) for arrays in records.array_records.values())
        assert [dict(numbers) for numbers in records.metric_records.values()] == [{"num_examples": 1}]
        assert not records["fitres.metrics"]


def test_round_tolerates_a_dropout_if_three_sites_remain():
    assert FakeSites(4, dropout_stages={4: 2}).aggregate_updates() == pytest.approx(ZEROS + 0.02, abs=1e-5)


@pytest.mark.parametrize("stage", [0, 1])
def test_round_fails_if_a_site_drops_out_before_sharing_its_keys(stage):
    assert FakeSites(4, dropout_stages={4: stage}).aggregate_updates() is None


def test_the_sum_of_two_sites_is_never_unmasked():
    sites = FakeSites(3, dropout_stages={3: 2})
    assert sites.aggregate_updates() is None
    assert len(sites.responses) == 3


def test_site_rejects_a_threshold_of_two():
    sites = FakeSites(3)
    setups = []
    secagg.aggregate_updates([1, 2, 3], lambda requests: setups.append(requests[1]) or {})
    records = secagg.deserialize_records(setups[0])
    records["secaggplus_configs"]["threshold"] = 2
    with pytest.raises(LowtideError, match="could reveal"):
        sites.clients[1].handle_request(secagg.serialize_records(records))


def test_masks_depend_on_the_whole_key():
    key = bytes(range(32))
    swapped = key[4:8] + key[:4] + key[8:]  # the same, once folded into 32 bits
    for side in (secagg._site_side, secagg._coordinator_side):
        assert (side.pseudo_rand_gen(key, 2**32, [(8,)])[0] != side.pseudo_rand_gen(swapped, 2**32, [(8,)])[0]).all()


def test_flower_telemetry_is_disabled():
    import os

    from flwr.supercore import telemetry

    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
    assert os.environ["FLWR_DISABLE_UPDATE_CHECK"] == "1"
