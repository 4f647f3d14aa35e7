"""Reads of messages and sessions that need no command."""

from collections.abc import Sequence

from steerq.v1 import queue_pb2
from steerq.v1.message_pb2 import MessageState
from steerq_server.engine.settings import SettingsKeeper
from steerq_server.rules.access import Action, authorize_outside_sessions, rights, visible
from steerq_server.rules.callers import Caller, Kind
from steerq_server.rules.command import message_not_found
from steerq_server.rules.context import Key
from steerq_server.rules.entry import Entry
from steerq_server.rules.session import Session
from steerq_server.rules.validation import check_enum, check_id, check_optional_id
from steerq_server.store import history, listing
from steerq_server.store.database import Database

_DEFAULT_PAGE = 100
_LARGEST_PAGE = 1000


class Queries:
    def __init__(self, database: Database, settings: SettingsKeeper) -> None:
        self._database = database
        self._settings = settings

    async def message(
        self, key: Key, caller: Caller, request: queue_pb2.GetMessageRequest
    ) -> Entry:
        if request.HasField("request_id"):
            request_id = check_id("request_id", request.request_id)
            message_id = await history.message_id_of_request(
                self._database, key, request_id, caller.identity
            )
        else:
            message_id = check_id("message_id", request.message_id)
        found = await history.read_messages(self._database, [(key, message_id)])
        for entry in _readable([entry for _, _, entry in found], caller, await self._header(key)):
            return entry
        raise message_not_found()

    async def messages(
        self, key: Key, caller: Caller, request: queue_pb2.ListMessagesRequest, max_bytes: int
    ) -> tuple[list[Entry], str]:
        for state in request.states:
            check_enum("states", state, MessageState.DESCRIPTOR)
        after = check_optional_id("page_token", request.page_token)
        run_id = check_optional_id("run_id", request.run_id)
        session = await self._header(key)
        if not visible(caller, Action.READ_OWN, session):
            return [], ""
        page, next_token = await history.list_messages(
            self._database,
            key,
            after=after,
            count=_page_size(request.page_size),
            max_bytes=max_bytes,
            run_id=run_id,
            states=list(set(request.states)),
            newest_first=request.newest_first,
        )
        return _readable(page, caller, session), next_token

    async def sessions(
        self, caller: Caller, request: queue_pb2.ListSessionsRequest
    ) -> tuple[list[queue_pb2.SessionSummary], bool]:
        """A page, and whether there are more."""
        authorize_outside_sessions(caller, Action.LIST_SESSIONS)
        count = _page_size(request.page_size)
        summaries = await listing.list_sessions(
            self._database,
            caller.principal.tenant,
            user=caller.name if caller.kind is Kind.USER else None,
            active_only=request.active_only,
            prefix=check_optional_id("id_prefix", request.id_prefix),
            after=check_optional_id("page_token", request.page_token),
            count=count + 1,
            capacity=(await self._settings.get()).effective.max_per_session,
        )
        return summaries[:count], len(summaries) > count

    async def _header(self, key: Key) -> Session:
        return (await history.read_headers(self._database, [key]))[0]


def _readable(entries: Sequence[Entry], caller: Caller, session: Session) -> list[Entry]:
    if not visible(caller, Action.READ_OWN, session):
        return []
    reads_all = Action.READ in rights(caller, session)
    return [entry for entry in entries if reads_all or caller.sent(entry.head)]


def _page_size(asked: int) -> int:
    return min(asked or _DEFAULT_PAGE, _LARGEST_PAGE)
