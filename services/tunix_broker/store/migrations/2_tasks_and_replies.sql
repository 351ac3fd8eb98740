-- Format 2: a task is stored once, however many groups play it, and episodes count their replies.

CREATE TABLE tasks (
    digest TEXT PRIMARY KEY,
    json BLOB NOT NULL
);
ALTER TABLE groups RENAME COLUMN task_json TO task;  -- from here on, a digest in `tasks`
INSERT OR IGNORE INTO tasks SELECT digest(CAST(task AS BLOB)), CAST(task AS BLOB) FROM groups;
UPDATE groups SET task = digest(CAST(task AS BLOB));

-- These are NULL for earlier episodes: filling them in would mean reading every body.
ALTER TABLE episodes ADD COLUMN segments INTEGER;
ALTER TABLE episodes ADD COLUMN replies INTEGER;
ALTER TABLE episodes ADD COLUMN cut_off INTEGER;  -- how many of the replies reached a token limit
ALTER TABLE episodes ADD COLUMN troubles TEXT;    -- JSON: failed tool calls and cut-off replies, by cause

-- An environment's tasks are played in a fixed order, and its nth training group has place n in it.
-- These are the places whose groups failed in what stopped the run, and are still to be played again.
CREATE TABLE owed_tasks (
    environment TEXT NOT NULL,
    place INTEGER NOT NULL,
    PRIMARY KEY (environment, place)
);
ALTER TABLE groups ADD COLUMN repeats INTEGER;  -- the place that it plays again; it has none of its own
