"""The app's own history. steerq keeps no transcript."""

import json
import sqlite3
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from steerq.transcript import Part


@dataclass
class Exchange:
    """One run: the messages of its turn by id, and its response."""

    run_id: str
    turn: dict[str, str]
    parts: list[Part] = field(default_factory=list)


class Store:
    def __init__(self, path: str) -> None:
        self.listeners: dict[Callable[[], None], str] = {}
        """What to call when a chat is saved, with that chat's id."""
        self._db = sqlite3.connect(path)
        self._db.execute(
            "CREATE TABLE IF NOT EXISTS exchanges (chat, run, body, PRIMARY KEY (chat, run))"
        )

    def load(self, chat_id: str) -> list[Exchange]:
        query = "SELECT body FROM exchanges WHERE chat = ? ORDER BY rowid"
        return [Exchange(**json.loads(body)) for (body,) in self._db.execute(query, [chat_id])]

    def save(self, chat_id: str, exchange: Exchange) -> None:
        with self._db:
            self._db.execute(
                "INSERT INTO exchanges VALUES (?, ?, ?) "
                "ON CONFLICT (chat, run) DO UPDATE SET body = excluded.body",
                [chat_id, exchange.run_id, json.dumps(asdict(exchange))],
            )
        for listener, followed in self.listeners.items():
            if followed == chat_id:
                listener()

    def close(self) -> None:
        self._db.close()
