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
