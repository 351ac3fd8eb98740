-- Shows a reader format 1 as the current format. A temporary view hides the table of its name.

CREATE TEMP VIEW tasks AS SELECT id AS digest, CAST(task_json AS BLOB) AS json FROM main.groups;
CREATE TEMP VIEW groups AS
    SELECT *, id AS task, NULL AS repeats, NULL AS file, NULL AS row_group, 1 AS on_disk,
           0 AS is_scored, NULL AS place
    FROM main.groups;
CREATE TEMP VIEW archive_files AS SELECT NULL AS id, NULL AS folder, NULL AS name WHERE 0;
CREATE TEMP VIEW trainers AS SELECT *, NULL AS folder_id FROM main.trainers;
CREATE TEMP VIEW episodes AS
    SELECT *, NULL AS segments, NULL AS replies, NULL AS cut_off, NULL AS troubles,
           NULL AS reply_advantages, 0 AS left_out
    FROM main.episodes;
CREATE TEMP TABLE owed_tasks (environment TEXT, place INTEGER);
