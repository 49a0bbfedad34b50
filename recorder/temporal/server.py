"""The requests that flowtape makes of a Temporal server, with bytes for payloads.

The SDK's own worker is not used. It cannot say whether a heartbeat arrived, and it drops a result
when the server is away for a while. Either would let a try be paid for twice.
"""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

from msgspec import Struct
from temporalio.api.common.v1 import ActivityType, Payload, Payloads, RetryPolicy
from temporalio.api.enums.v1 import (
    ActivityExecutionStatus,
    ActivityIdConflictPolicy,
    ActivityIdReusePolicy,
    PendingActivityState,
    TaskQueueType,
)
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import ConnectConfig, RPCError, RPCStatusCode, ServiceClient

from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.redaction import redactor_for

T = TypeVar("T")
State = Literal["queued", "running", "cancelling", "completed", "cancelled", "ended"]

_REQUEST = timedelta(seconds=10)
# The server answers a poll within a minute, also when it has nothing.
_POLL = timedelta(seconds=70)
# The coordinator decides that a worker is lost, since only it can leave out the time for which
# the server was away. The server's own limit only clears up after a coordinator that never returns.
ABANDONED = timedelta(hours=24)
_TRANSIENT = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.ABORTED,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.UNKNOWN,
)
_ADVICE = {
    RPCStatusCode.UNAUTHENTICATED: "Check TEMPORAL_API_KEY.",
    RPCStatusCode.PERMISSION_DENIED: "Check TEMPORAL_API_KEY and TEMPORAL_NAMESPACE.",
    RPCStatusCode.UNIMPLEMENTED: "It needs standalone activities, which came with 1.31.",
}
_STATES: dict[int, State] = {
    ActivityExecutionStatus.ACTIVITY_EXECUTION_STATUS_COMPLETED: "completed",
    ActivityExecutionStatus.ACTIVITY_EXECUTION_STATUS_CANCELED: "cancelled",
}
_OPEN_STATES: dict[int, State] = {
    PendingActivityState.PENDING_ACTIVITY_STATE_STARTED: "running",
    PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED: "cancelling",
}


class ServerError(FlowtapeError):
    """The server refuses a request, or has been away for too long."""


class Missing(ServerError):
    """The server has no such activity, or no open one."""


class ActivityState(Struct, frozen=True):
    """An activity as the server has it. `payload` is its result, or else its latest heartbeat."""

    state: State
    payload: bytes = b""


class Dispatch(Struct, frozen=True):
    """An activity that a worker was handed."""

    id: str
    token: bytes
    input: bytes


class Server:
    """One connection. A request is repeated while the server is away, for `retry_seconds`."""

    def __init__(
        self, client: ServiceClient, namespace: str, address: str, redact: Callable[[str], str]
    ) -> None:
        self._service, self._redact = client.workflow_service, redact
        self._namespace, self.address = namespace, address
        self._who: dict[str, Any] = {"namespace": namespace, "identity": client.config.identity}
        self.retry_seconds = 0.0
        # When a request last had to be repeated, by the monotonic clock.
        self.last_retry_at = 0.0

    @classmethod
    async def connect(
        cls, address: str, environment: Mapping[str, str], identity: str, retry_seconds: float
    ) -> Self:
        """TLS, the API key and the namespace come from Temporal's own variables."""
        redact = redactor_for(environment)
        try:
            given = ClientConfig.load_client_connect_config(
                disable_file=True, override_env_vars=environment
            )
            config = ConnectConfig(
                target_host=address,
                tls=given.get("tls"),
                api_key=given.get("api_key"),
                rpc_metadata=given.get("rpc_metadata", {}),
                identity=identity,
                # The shared runtime would log to the terminal, and does not outlive a fork.
                runtime=Runtime(telemetry=TelemetryConfig(logging=None)),
            )
            client = await asyncio.wait_for(ServiceClient.connect(config), _REQUEST.seconds)
        except (RuntimeError, OSError, ValueError) as error:
            # The cause is the innermost of several errors, as Rust prints them.
            inner = re.findall(r'(?:message|error): "?([^"}]+)', said := redact(str(error)))
            cause = inner[-1].strip() if inner else said or "no answer"
            raise InputError(
                f"Cannot connect to Temporal at {address}: {cause}."
                " Check that it runs there, and TEMPORAL_TLS, TEMPORAL_TLS_SERVER_CA_CERT_PATH and"
                " TEMPORAL_API_KEY."
            ) from None
        server = cls(client, given.get("namespace") or "default", address, redact)
        server.retry_seconds = retry_seconds
        return server

    # For whoever wants work done

    async def start(
        self, id: str, kind: str, queue: str, input: bytes, *, within: float | None = None
    ) -> None:
        """Start an activity unless its id is taken. It ends if no worker takes it `within`."""
        request = api.StartActivityExecutionRequest(
            **self._who,
            request_id=os.urandom(16).hex(),
            activity_id=id,
            activity_type=ActivityType(name=kind),
            task_queue=TaskQueue(name=queue),
            input=_payloads(input),
            # A retry costs money, so only the engine makes one, and journals it.
            retry_policy=RetryPolicy(maximum_attempts=1),
            id_reuse_policy=ActivityIdReusePolicy.ACTIVITY_ID_REUSE_POLICY_REJECT_DUPLICATE,
            id_conflict_policy=ActivityIdConflictPolicy.ACTIVITY_ID_CONFLICT_POLICY_USE_EXISTING,
        )
        limit = ABANDONED if within is None else timedelta(seconds=within)
        request.schedule_to_start_timeout.FromTimedelta(limit)
        request.heartbeat_timeout.FromTimedelta(limit)
        request.start_to_close_timeout.FromTimedelta(limit * (365 if within is None else 1))
        await self._ask(self._service.start_activity_execution, request)

    async def wait_for_end(self, id: str) -> ActivityState:
        """Wait for an activity to end."""
        request = api.PollActivityExecutionRequest(namespace=self._namespace, activity_id=id)
        while True:
            reply = await self._ask(self._service.poll_activity_execution, request, _POLL)
            if reply.HasField("outcome"):
                if reply.outcome.HasField("result"):
                    return ActivityState("completed", _bytes(reply.outcome.result))
                return await self.describe(id)

    async def describe(self, id: str) -> ActivityState:
        reply = await self._describe(id, include_outcome=True, include_heartbeat_details=True)
        info, outcome = reply.info, reply.outcome
        if info.status == ActivityExecutionStatus.ACTIVITY_EXECUTION_STATUS_RUNNING:
            return ActivityState(
                _OPEN_STATES.get(info.run_state, "queued"), _bytes(info.heartbeat_details)
            )
        payload = _bytes(outcome.result) or _bytes(outcome.failure.canceled_failure_info.details)
        return ActivityState(
            _STATES.get(info.status, "ended"), payload or _bytes(info.heartbeat_details)
        )

    async def cancel(self, id: str) -> None:
        """Ask the worker to stop. It hears of that with its next heartbeat."""
        request = api.RequestCancelActivityExecutionRequest(
            **self._who, activity_id=id, request_id=id[-64:]
        )
        await self._ask(self._service.request_cancel_activity_execution, request)

    async def terminate(self, id: str) -> None:
        """End an activity now. The server takes nothing more from its worker."""
        request = api.TerminateActivityExecutionRequest(
            **self._who, activity_id=id, request_id=id[-64:]
        )
        await self._ask(self._service.terminate_activity_execution, request)

    async def pollers(self, queue: str) -> list[str]:
        """Return the identities of those who have polled a queue in the last few minutes."""
        request = api.DescribeTaskQueueRequest(
            namespace=self._namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
        reply = await self._ask(self._service.describe_task_queue, request)
        return [each.identity for each in reply.pollers]

    # The server as a store: the input of an activity that nobody runs is kept like any other.

    async def put(self, id: str, data: bytes) -> None:
        await self.start(id, "flowtape.data", "flowtape.data", data, within=1)

    async def get(self, id: str) -> bytes:
        return _bytes((await self._describe(id, include_input=True)).input)

    # For workers

    async def poll(self, queue: str) -> Dispatch:
        """Wait for an activity."""
        request = api.PollActivityTaskQueueRequest(**self._who, task_queue=TaskQueue(name=queue))
        while True:
            reply = await self._ask(self._service.poll_activity_task_queue, request, _POLL)
            if reply.task_token:
                return Dispatch(reply.activity_id, reply.task_token, _bytes(reply.input))

    async def heartbeat(self, token: bytes, payload: bytes) -> bool:
        """Return whether the activity is to be cancelled."""
        request = api.RecordActivityTaskHeartbeatRequest(
            **self._who, task_token=token, details=_payloads(payload)
        )
        reply = await self._ask(self._service.record_activity_task_heartbeat, request)
        return reply.cancel_requested

    async def complete(self, token: bytes, payload: bytes) -> None:
        request = api.RespondActivityTaskCompletedRequest(
            **self._who, task_token=token, result=_payloads(payload)
        )
        await self._ask(self._service.respond_activity_task_completed, request)

    async def confirm_cancel(self, token: bytes, payload: bytes) -> None:
        request = api.RespondActivityTaskCanceledRequest(
            **self._who, task_token=token, details=_payloads(payload)
        )
        await self._ask(self._service.respond_activity_task_canceled, request)

    async def _describe(self, id: str, **wanted: Any) -> api.DescribeActivityExecutionResponse:
        request = api.DescribeActivityExecutionRequest(
            namespace=self._namespace, activity_id=id, **wanted
        )
        return await self._ask(self._service.describe_activity_execution, request)

    async def _ask(
        self, method: Callable[..., Awaitable[T]], request: Any, timeout: timedelta = _REQUEST
    ) -> T:
        first_failure, pause = None, 0.1
        while True:
            try:
                return await method(request, retry=False, timeout=timeout)
            except RPCError as error:
                status, said = error.status, self._redact(error.message)[:500].rstrip(".")
            if status == RPCStatusCode.ALREADY_EXISTS:
                return None  # type: ignore[return-value]
            problem = f"Temporal at {self.address} says: {said}."
            if status == RPCStatusCode.NOT_FOUND and "namespace" in said.lower():
                raise ServerError(f"{problem} Check TEMPORAL_NAMESPACE.")
            if status in (RPCStatusCode.NOT_FOUND, RPCStatusCode.FAILED_PRECONDITION):
                raise Missing(problem)
            if status not in _TRANSIENT:
                raise ServerError(f"{problem} {_ADVICE.get(status, '')}".strip())
            self.last_retry_at = time.monotonic()
            first_failure = first_failure or self.last_retry_at
            if self.last_retry_at - first_failure >= self.retry_seconds:
                raise ServerError(
                    f"Temporal at {self.address} has not answered for {self.retry_seconds:g} s"
                    f" ({said})."
                )
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)


def _payloads(data: bytes) -> Payloads:
    return Payloads(payloads=[Payload(metadata={"encoding": b"binary/plain"}, data=data)])


def _bytes(payloads: Payloads) -> bytes:
    return payloads.payloads[0].data if payloads.payloads else b""
