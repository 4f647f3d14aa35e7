"""The first schema."""

from alembic import op

revision = "0001"
down_revision = None

_CLOCK = """
CREATE FUNCTION steerq.now() RETURNS bigint LANGUAGE sql STABLE PARALLEL SAFE
RETURN (extract(epoch FROM statement_timestamp()) * 1000000)::bigint
"""

_TABLES = """
CREATE TABLE steerq.events (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    revision BIGINT NOT NULL,
    commit_id BIGINT NOT NULL,
    size INTEGER NOT NULL,
    at BIGINT NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (tenant, session_id, revision)
);
CREATE INDEX events_at ON steerq.events (at);

CREATE TABLE steerq.leases (
    prefix TEXT COLLATE "C" NOT NULL,
    alive_until BIGINT NOT NULL,
    lapses_at BIGINT NOT NULL,
    PRIMARY KEY (prefix)
);

CREATE TABLE steerq.messages (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    message_id TEXT COLLATE "C" NOT NULL,
    revision BIGINT NOT NULL,
    state SMALLINT NOT NULL,
    held BOOLEAN NOT NULL,
    size INTEGER NOT NULL,
    queued_at BIGINT NOT NULL,
    run_id TEXT COLLATE "C" NOT NULL,
    folded_into TEXT COLLATE "C" NOT NULL,
    head BYTEA NOT NULL,
    closed_at BIGINT,
    PRIMARY KEY (tenant, session_id, message_id)
);
CREATE INDEX messages_closed ON steerq.messages (closed_at) WHERE closed_at IS NOT NULL;
CREATE INDEX messages_open ON steerq.messages (tenant, session_id) WHERE closed_at IS NULL;

CREATE TABLE steerq.pieces (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    message_id TEXT COLLATE "C" NOT NULL,
    version INTEGER NOT NULL,
    revision BIGINT NOT NULL,
    whole BOOLEAN NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (tenant, session_id, message_id, version)
);

CREATE TABLE steerq.preferences (
    tenant TEXT COLLATE "C" NOT NULL,
    user_id TEXT COLLATE "C" NOT NULL,
    during_run SMALLINT NOT NULL,
    PRIMARY KEY (tenant, user_id)
);

CREATE TABLE steerq.receipts (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    request_id TEXT COLLATE "C" NOT NULL,
    actor TEXT COLLATE "C" NOT NULL,
    message_id TEXT COLLATE "C" NOT NULL,
    at BIGINT NOT NULL,
    fingerprint BYTEA NOT NULL,
    outcome BYTEA NOT NULL,
    PRIMARY KEY (tenant, session_id, request_id, actor)
);
CREATE INDEX receipts_at ON steerq.receipts (at);

CREATE TABLE steerq.sessions (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    revision BIGINT NOT NULL,
    previous_revision BIGINT NOT NULL,
    record BYTEA NOT NULL,
    active BOOLEAN NOT NULL,
    deleted BOOLEAN NOT NULL,
    users JSONB,
    ready_pool TEXT COLLATE "C",
    ready_since BIGINT,
    due_at BIGINT,
    stream TEXT COLLATE "C",
    PRIMARY KEY (tenant, session_id)
);
CREATE INDEX sessions_active ON steerq.sessions (tenant, session_id) WHERE active;
CREATE INDEX sessions_due ON steerq.sessions (deleted, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX sessions_ready ON steerq.sessions (tenant, ready_pool, ready_since)
    WHERE ready_pool IS NOT NULL;
CREATE INDEX sessions_shared ON steerq.sessions (tenant, session_id) WHERE users ? '*';
CREATE INDEX sessions_stream ON steerq.sessions (stream) WHERE stream IS NOT NULL;
CREATE INDEX sessions_users ON steerq.sessions USING gin (users) WHERE users IS NOT NULL;

CREATE TABLE steerq.settings (
    key TEXT COLLATE "C" NOT NULL,
    value JSONB NOT NULL,
    PRIMARY KEY (key)
);

CREATE TABLE steerq.tokens (
    token_id TEXT COLLATE "C" NOT NULL,
    digest BYTEA NOT NULL,
    tenant TEXT COLLATE "C" NOT NULL,
    subject TEXT COLLATE "C" NOT NULL,
    role TEXT NOT NULL,
    for_profile BOOLEAN NOT NULL,
    created_at BIGINT NOT NULL,
    revoked_at BIGINT,
    PRIMARY KEY (token_id)
);
CREATE UNIQUE INDEX tokens_digest ON steerq.tokens (digest);

CREATE TABLE steerq.uploads (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    upload_id TEXT COLLATE "C" NOT NULL,
    uploader TEXT COLLATE "C" NOT NULL,
    name TEXT NOT NULL,
    mime_type TEXT NOT NULL,
    size BIGINT NOT NULL,
    lapses_at BIGINT NOT NULL,
    review_at BIGINT NOT NULL,
    sha256 TEXT,
    PRIMARY KEY (tenant, session_id, upload_id)
);
CREATE INDEX uploads_review ON steerq.uploads (review_at);
CREATE INDEX uploads_staged ON steerq.uploads (tenant, uploader, lapses_at);

CREATE TABLE steerq.chunks (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    upload_id TEXT COLLATE "C" NOT NULL,
    number INTEGER NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (tenant, session_id, upload_id, number),
    CONSTRAINT chunks_upload FOREIGN KEY(tenant, session_id, upload_id)
        REFERENCES steerq.uploads (tenant, session_id, upload_id) ON DELETE CASCADE
);

CREATE TABLE steerq.claims (
    tenant TEXT COLLATE "C" NOT NULL,
    session_id TEXT COLLATE "C" NOT NULL,
    message_id TEXT COLLATE "C" NOT NULL,
    upload_id TEXT COLLATE "C" NOT NULL,
    version INTEGER NOT NULL,
    PRIMARY KEY (tenant, session_id, message_id, upload_id, version),
    CONSTRAINT claims_upload FOREIGN KEY(tenant, session_id, upload_id)
        REFERENCES steerq.uploads (tenant, session_id, upload_id)
);
CREATE INDEX claims_by_upload ON steerq.claims (tenant, session_id, upload_id);

-- Room on each page, so that most updates touch no index.
ALTER TABLE steerq.sessions SET (fillfactor = 50);
ALTER TABLE steerq.messages SET (fillfactor = 80);
-- Compression would cost more time than it saves space.
ALTER TABLE steerq.chunks ALTER data SET STORAGE EXTERNAL;
ALTER TABLE steerq.pieces ALTER body SET STORAGE EXTERNAL
"""


def upgrade() -> None:
    op.execute(_CLOCK)
    for statement in _TABLES.split(";"):
        op.execute(statement)
