"""What a sender says, and on whose behalf, as the service takes it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from steerq._attachments import Attachable, Progress
from steerq._errors import invalid, too_large
from steerq._values import Names, build, fill_struct, listed
from steerq._views.message import KINDS, Agent, ContextFile, EntityReference, MessageKind
from steerq.v1 import message_pb2

System = Literal["workflow", "server"]

MAX_PAYLOAD_BYTES = 1024 * 1024
_SYSTEMS: Names[System] = Names(message_pb2.System)


class EditableFields(TypedDict, total=False):
    """What a message may carry beside its text."""

    attachments: Iterable[Attachable] | None
    """Each a path, bytes, a URI, a File or an Attachment. The SDK uploads what needs it."""
    progress: Progress | None
    """Told how each upload is going."""
    entity_references: Iterable[EntityReference] | None
    context_files: Iterable[ContextFile | str | os.PathLike[str]] | None
    metadata: Mapping[str, Any] | None
    """The app's own JSON data: at most 64 KiB and 16 levels."""
    task_id: str | None
    model: str | None
    plan_mode: bool | None


class MessageFields(EditableFields, total=False):
    """The keyword arguments that every way of sending takes."""

    kind: MessageKind | None
    """Only service and admin tokens may set one other than "prompt"."""


class Draft(MessageFields, total=False):
    """One message for `enqueue_many`: a dict of the arguments of `enqueue`."""

    content: str
    coalesce_key: str | None
    request_id: str | None


def make_payload(
    content: str | None,
    *,
    attachments: object = None,
    progress: object = None,
    entity_references: Iterable[EntityReference] | None = None,
    context_files: Iterable[ContextFile | str | os.PathLike[str]] | None = None,
    metadata: Mapping[str, Any] | None = None,
    task_id: str | None = None,
    model: str | None = None,
    plan_mode: bool | None = None,
    kind: MessageKind | None = None,
) -> message_pb2.Payload:
    """All but the attachments, which are added once they are uploaded."""
    payload = build(
        message_pb2.Payload,
        content=content,
        task_id=task_id,
        model=model,
        plan_mode=plan_mode,
        kind=None if kind is None else KINDS.number("kind", kind),
    )
    if metadata is not None:
        fill_struct(payload.metadata, "metadata", metadata)
    if entity_references is not None:
        payload.entity_references.extend(
            build(
                message_pb2.EntityReference, **_fields("entity_references", each, EntityReference)
            )
            for each in listed("entity_references", entity_references)
        )
    if context_files is not None:
        payload.context_files.extend(
            build(message_pb2.ContextFile, path=os.fspath(each))
            if isinstance(each, str | os.PathLike)
            else build(message_pb2.ContextFile, **_fields("context_files", each, ContextFile))
            for each in listed("context_files", context_files)
        )
    check_size(payload)
    return payload


def _fields(
    field: str, item: object, kind: type[Agent | ContextFile | EntityReference]
) -> dict[str, Any]:
    if not isinstance(item, kind):
        raise invalid(
            field, f"{field} takes a steerq.{kind.__name__}, not a {type(item).__name__}."
        )
    return vars(item)


def check_size(payload: message_pb2.Payload) -> None:
    if payload.ByteSize() > MAX_PAYLOAD_BYTES:
        # The service measures a message after it has removed these.
        payload.content = payload.content.replace("\0", "")
        if (size := payload.ByteSize()) > MAX_PAYLOAD_BYTES:
            raise too_large("payload", MAX_PAYLOAD_BYTES, size, "bytes")


def make_actor(
    user: str | None, agent: Agent | None = None, system: System | None = None
) -> message_pb2.Actor | None:
    if (user is not None) + (agent is not None) + (system is not None) > 1:
        raise invalid("actor", "Name only one of user, agent and system.")
    if user is not None:
        return build(message_pb2.Actor, user=user)
    if agent is not None:
        return message_pb2.Actor(agent=build(message_pb2.Agent, **_fields("agent", agent, Agent)))
    if system is not None:
        return message_pb2.Actor(system=_SYSTEMS.number("system", system))
    return None
