"""The Python SDK for steerq: an ordered, durable queue for each agent session, with steering.

    with steerq.Client() as sq:
        sq.session("chat-42", user="alice").steer("Use TypeScript")

Client and AsyncClient have the same methods.
"""

from steerq._attachments import Attachable, File, Progress
from steerq._client import AsyncClient
from steerq._errors import (
    Conflict,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    QueueFull,
    RunFailed,
    RunStopped,
    SteerqError,
    Unauthenticated,
    Unavailable,
)
from steerq._payloads import Draft, MessageFields
from steerq._runtime.run import AsyncRun
from steerq._runtime.scope import AsyncHandler, RunOptions
from steerq._session import AsyncSession
from steerq._settings import (
    AsyncPreferencesClient,
    AsyncSettingsClient,
    EffectiveSettings,
    Identity,
    Preferences,
    Settings,
    StoredSettings,
)
from steerq._sync import Client, Handler, PreferencesClient, Run, Session, SettingsClient, Watch
from steerq._views.event import Event
from steerq._views.message import (
    Agent,
    Attachment,
    ContextFile,
    EntityReference,
    Message,
    MessageKind,
    MessageState,
    Sent,
)
from steerq._views.session import (
    Capabilities,
    Change,
    RunEnding,
    RunInfo,
    RunOutcome,
    RunState,
    SessionConfig,
    SessionSummary,
    Status,
)
from steerq._watch import AsyncWatch

__all__ = [
    "Agent",
    "AsyncClient",
    "AsyncHandler",
    "AsyncPreferencesClient",
    "AsyncRun",
    "AsyncSession",
    "AsyncSettingsClient",
    "AsyncWatch",
    "Attachable",
    "Attachment",
    "Capabilities",
    "Change",
    "Client",
    "Conflict",
    "ContextFile",
    "Draft",
    "EffectiveSettings",
    "EntityReference",
    "Event",
    "File",
    "Handler",
    "Identity",
    "InvalidArgument",
    "Message",
    "MessageFields",
    "MessageKind",
    "MessageState",
    "NotFound",
    "PermissionDenied",
    "Preferences",
    "PreferencesClient",
    "Progress",
    "QueueFull",
    "Run",
    "RunEnding",
    "RunFailed",
    "RunInfo",
    "RunOptions",
    "RunOutcome",
    "RunState",
    "RunStopped",
    "Sent",
    "Session",
    "SessionConfig",
    "SessionSummary",
    "Settings",
    "SettingsClient",
    "Status",
    "SteerqError",
    "StoredSettings",
    "Unauthenticated",
    "Unavailable",
    "Watch",
]
