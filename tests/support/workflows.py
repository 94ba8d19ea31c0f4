"""Running a test's own function as a workflow."""

import uuid
from contextlib import asynccontextmanager

from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.converter import DataConverter
from temporalio.worker import Replayer, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from agency.temporal import AgencyPlugin

FUNCTIONS = {}
RUNNER = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules(__name__, "support"))


@workflow.defn
class CallFunction:
    @workflow.run
    async def run(self, name: str):
        return await FUNCTIONS[name]()


class Workflows:
    """Runs each function on a worker of its own, and then replays its history."""

    def __init__(self, address):
        self.address = address

    @asynccontextmanager
    async def started(self, function, *, plugin=None, client_options=None, worker_options=None, **arguments):
        name = uuid.uuid4().hex
        FUNCTIONS[name] = function
        client = await Client.connect(self.address, **client_options or {})
        self.plugin = plugin or AgencyPlugin(**arguments)
        options = {"workflows": [CallFunction], "workflow_runner": RUNNER, "plugins": [self.plugin]}
        async with Worker(client, task_queue=name, **options | (worker_options or {})):
            self.handle = await client.start_workflow(CallFunction.run, name, id=name, task_queue=name)
            yield self.handle
        self.history = await self.handle.fetch_history()
        converter = (client_options or {}).get("data_converter", DataConverter.default)
        await Replayer(**options, data_converter=converter).replay_workflow(self.history)

    async def run(self, function, **arguments):
        async with self.started(function, **arguments) as handle:
            return await handle.result()

    async def failure(self, function, **arguments):
        """Return the type and the message of the error that ends the workflow."""
        async with self.started(function, **arguments) as handle:
            try:
                result = await handle.result()
            except WorkflowFailureError as error:
                return f"{error.cause.type}: {error.cause.message}"
        raise AssertionError(f"The workflow returned {result!r}")

    @property
    def activities(self):
        scheduled = (event.activity_task_scheduled_event_attributes for event in self.history.events)
        return [each.activity_type.name for each in scheduled if each.activity_id]

    @property
    def history_bytes(self):
        return b"".join(event.SerializeToString() for event in self.history.events)
