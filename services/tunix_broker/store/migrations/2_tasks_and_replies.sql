-- Format 2: a task is stored once, however many groups play it; episodes count their replies; and old
-- groups can leave for an archive.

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

-- JSON, if each reply has an advantage of its own. `advantage` is then their mean.
ALTER TABLE episodes ADD COLUMN reply_advantages TEXT;
-- It counts in its step's figures, but neither in the loss nor in the denominator.
ALTER TABLE episodes ADD COLUMN left_out INTEGER NOT NULL DEFAULT 0;

-- An environment's tasks come in a fixed order, of which `draw: by_success` skips some places.
-- This is NULL in evaluations, and in format 1, where the nth training group had place n.
ALTER TABLE groups ADD COLUMN place INTEGER;
-- These are the places whose groups failed in what stopped the run, and are still to be played again.
CREATE TABLE owed_tasks (
    environment TEXT NOT NULL,
    place INTEGER NOT NULL,
    PRIMARY KEY (environment, place)
);
ALTER TABLE groups ADD COLUMN repeats INTEGER;  -- its place, if an earlier group had that too

-- A group that a judge or a teacher scores has the state `scoring` once its episodes are stored. They may
-- yet gain a reward or become errors, so the metrics count them when the group ends.
ALTER TABLE groups ADD COLUMN is_scored INTEGER NOT NULL DEFAULT 0;
CREATE INDEX scored_groups_by_end ON groups (ended) WHERE is_scored;

-- Under episodes.keep_steps, a group's bodies and its task leave in two stages. First it is given a
-- file, with all the other groups of that file. Then they are deleted, a few groups at a time.
CREATE TABLE archive_files (
    id INTEGER PRIMARY KEY,
    folder TEXT NOT NULL,  -- relative to the run folder if inside it
    name TEXT NOT NULL
);
ALTER TABLE groups ADD COLUMN file INTEGER;       -- in `archive_files`, or 0 if it was dropped
ALTER TABLE groups ADD COLUMN row_group INTEGER;  -- its part of that file
ALTER TABLE groups ADD COLUMN on_disk INTEGER NOT NULL DEFAULT 1;
CREATE INDEX groups_on_disk_by_file ON groups (file) WHERE on_disk;
CREATE INDEX groups_on_disk_by_task ON groups (task) WHERE on_disk;

-- Which copy of the run folder the trainer worked for. NULL for those of format 1.
ALTER TABLE trainers ADD COLUMN folder_id TEXT;
