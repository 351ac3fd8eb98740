-- Format 1. Times are Unix seconds.

-- One row for each start of the broker with a changed run file.
CREATE TABLE configs (
    time REAL NOT NULL,
    first_step INTEGER NOT NULL,  -- it governs this step and the later ones, until a later row does
    model TEXT NOT NULL,          -- a hub name, or a hash of the model's folder
    json TEXT NOT NULL
);

CREATE TABLE groups (
    id INTEGER PRIMARY KEY,
    environment TEXT NOT NULL,
    task_json TEXT NOT NULL,
    seed INTEGER NOT NULL,
    size INTEGER NOT NULL,
    version INTEGER NOT NULL,
    due INTEGER,         -- set for training groups
    evaluation INTEGER,  -- set for evaluation groups
    lease INTEGER NOT NULL DEFAULT 0,
    worker TEXT,
    -- running, then finished and later joined; or failed or filtered; or evaluated
    state TEXT NOT NULL DEFAULT 'running',
    step INTEGER,        -- set once joined
    started REAL NOT NULL,
    ended REAL
);
CREATE INDEX groups_by_step ON groups (step) WHERE step IS NOT NULL;
CREATE INDEX groups_by_evaluation ON groups (evaluation) WHERE evaluation IS NOT NULL;

CREATE TABLE episodes (
    id INTEGER PRIMARY KEY,
    group_id INTEGER NOT NULL REFERENCES groups,
    idx INTEGER NOT NULL,
    status TEXT NOT NULL,
    reward REAL,
    reward_parts TEXT NOT NULL,  -- JSON
    counts TEXT NOT NULL,        -- JSON
    error TEXT NOT NULL,
    advantage REAL,              -- set for graded episodes once their group has finished
    turns INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    sampled INTEGER NOT NULL,
    oldest_version INTEGER,      -- these three are over the sampled tokens
    newest_version INTEGER,
    mean_version REAL,
    seconds REAL NOT NULL,
    ended REAL NOT NULL,
    UNIQUE (group_id, idx)
);

-- Apart from `episodes`, so that scanning the figures does not read the tokens.
CREATE TABLE bodies (
    id INTEGER PRIMARY KEY REFERENCES episodes,
    episode BLOB NOT NULL  -- a tunix.platform.v1.Episode
);

CREATE TABLE micro_batches (
    id INTEGER PRIMARY KEY,
    step INTEGER NOT NULL,
    rows INTEGER NOT NULL,
    length INTEGER NOT NULL,
    targets INTEGER NOT NULL,
    layout TEXT NOT NULL,      -- JSON: for each row, its [group, episode index, segment] triples
    tokens INTEGER NOT NULL,   -- without padding
    unshared INTEGER NOT NULL  -- what that would be if no prefix were shared
);
CREATE INDEX micro_batches_by_step ON micro_batches (step);

-- A step has a row once it is closed, and metrics once it is published.
CREATE TABLE steps (
    step INTEGER PRIMARY KEY,
    denominator REAL NOT NULL,
    closed REAL NOT NULL,
    metrics TEXT
);

-- An evaluation has a row once it is due, and metrics once it has ended.
CREATE TABLE evaluations (
    step INTEGER PRIMARY KEY,
    metrics TEXT
);

-- The checkpoints that count. Any others on disk are unfinished or surplus.
CREATE TABLE checkpoints (
    step INTEGER PRIMARY KEY,
    folder TEXT NOT NULL  -- holds the step's own folder; relative to the run folder if inside it
);

-- Every trainer process that has connected. Only the last may connect again.
CREATE TABLE trainers (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
);
