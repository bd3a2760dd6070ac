"""Secure aggregation with Flower's SecAgg+, for the coordinator and sites. No other module imports Flower."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.compat.common import recorddict_compat as compat
from flwr.proto.recorddict_pb2 import RecordDict as RecordsProto
from flwr.server import LegacyContext, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.supercore.task_identity import TaskIdentity

from forecasting.load.dimensions import Floats, Ints
from policies.errors import LowtideError
from streams.offline.federation.protocol import MIN_SITES

RUN_ID = 1
MODULUS = 2**32
Exchange = Callable[[Mapping[int, bytes]], Mapping[int, bytes]]
"""Sends each site its request, and returns the responses of the sites that replied."""


def generate_secure_masks(seed: bytes, modulus: int, shapes: Sequence[tuple[int, ...]]) -> list[Ints]:
    """Return masks of `shapes`, derived from all of `seed` with SHAKE-256.

    Flower reduces the seed to 32 bits for a Mersenne Twister, which a coordinator could brute-force.
    """
    sizes = [math.prod(shape) for shape in shapes]
    stream = np.frombuffer(hashlib.shake_256(seed).digest(4 * sum(sizes)), "<u4").astype(np.int64) % modulus
    return [part.reshape(shape) for part, shape in zip(np.split(stream, np.cumsum(sizes)[:-1]), shapes, strict=True)]


_site_side: Any = import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
_coordinator_side: Any = import_module("flwr.server.workflow.secure_aggregation.secaggplus_workflow")
for _side in (_site_side, _coordinator_side):
    assert hasattr(_side, "pseudo_rand_gen"), "Flower no longer defines pseudo_rand_gen"
    _side.pseudo_rand_gen = generate_secure_masks
logging.getLogger("flwr").setLevel(logging.ERROR)
TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = RUN_ID  # required by Flower's messages


def compute_quorum(site_count: int) -> int:
    """Return how many of `site_count` sites must complete a round for its sum to be unmasked."""
    return max(MIN_SITES, site_count // 2 + 1)


def aggregate_updates(sites: Sequence[int], exchange: Exchange) -> Floats | None:
    """Run one round, and return the unweighted mean update of `sites`.

    Returns None if a site drops out before sharing its keys, or if fewer than the quorum remain.
    """
    grid, strategy, manager = _FlowerGridAdapter(exchange), _MeanRecordingStrategy(), SimpleClientManager()
    for site in sites:
        manager.register(GridClientProxy(site, cast(Any, grid), RUN_ID))
    context = LegacyContext(_build_context(RUN_ID), strategy=strategy, client_manager=manager)
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: 1})
    context.state[MAIN_PARAMS_RECORD] = ArrayRecord()  # sites already hold the weights
    shares, threshold = 1.0, compute_quorum(len(sites)) / len(sites)  # as fractions of the site count
    _coordinator_side.SecAggPlusWorkflow(shares, threshold, max_weight=1.0, modulus_range=MODULUS)(grid, context)
    return strategy.mean


class _MeanRecordingStrategy(FedAvg):
    mean: Floats | None = None

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> tuple[None, dict[str, Any]]:
        """Store the mean update, which SecAgg+ writes to every element of `results`."""
        self.mean = parameters_to_ndarrays(results[0][1].parameters)[0].astype(np.float32)
        return None, {}


class _FlowerGridAdapter:
    """Implements `send_and_receive`, the only method of Flower's `Grid` that the workflow calls."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None) -> list[Message]:
        requests = {message.metadata.dst_node_id: message for message in messages}
        responses = self._exchange({site: serialize_records(message.content) for site, message in requests.items()})
        stage = next(iter(requests.values())).content.config_records[RECORD_KEY_CONFIGS][Key.STAGE]
        if stage in (Stage.SETUP, Stage.SHARE_KEYS) and len(responses) < len(requests):
            return []  # abort, or Flower would later request shares of a key that was never shared
        return [Message(deserialize_records(response), reply_to=requests[site]) for site, response in responses.items()]


class SecAggClient:
    """The site side of one round. `update` is sent only in masked form, by `handle_request`."""

    def __init__(self, site: int, update: Floats) -> None:
        self._site, self._update, self._context = site, update, _build_context(site)

    def handle_request(self, request: bytes) -> bytes:
        records = deserialize_records(request)
        _validate_request(records.config_records[RECORD_KEY_CONFIGS])
        message = Message(records, self._site, MessageType.TRAIN)
        return serialize_records(_site_side.secaggplus_mod(message, self._context, self._build_fit_reply).content)

    def _build_fit_reply(self, message: Message, context: Context) -> Message:
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([self._update]), 1, {})
        return Message(compat.fitres_to_recorddict(result, False), reply_to=message)


def _validate_request(request: Mapping[str, Any]) -> None:
    """Raise LowtideError if the parameters in `request` could unmask a single update. Flower does not check them."""
    if request[Key.STAGE] == Stage.SETUP:
        is_safe = (
            request[Key.THRESHOLD] >= compute_quorum(request[Key.SHARE_NUMBER]) and request[Key.MOD_RANGE] == MODULUS
        )
    elif request[Key.STAGE] == Stage.UNMASK:
        site_ids = [*request[Key.ACTIVE_NODE_ID_LIST], *request[Key.DEAD_NODE_ID_LIST]]
        is_safe = len(set(site_ids)) == len(site_ids)
    else:
        return
    if not is_safe:
        raise LowtideError("The coordinator asked for a round that could reveal a site's update, so this site left.")


def _build_context(node: int) -> Context:
    return Context(RUN_ID, node, {}, RecordDict(), {})


def serialize_records(records: RecordDict) -> bytes:
    return bytes(recorddict_to_proto(records).SerializeToString())


def deserialize_records(data: bytes) -> RecordDict:
    return recorddict_from_proto(RecordsProto.FromString(data))
