-- Shows a reader format 1 as the current format. A temporary view hides the table of its name.

CREATE TEMP VIEW tasks AS SELECT id AS digest, CAST(task_json AS BLOB) AS json FROM main.groups;
CREATE TEMP VIEW groups AS SELECT *, id AS task, NULL AS repeats FROM main.groups;
CREATE TEMP VIEW episodes AS
    SELECT *, NULL AS segments, NULL AS replies, NULL AS cut_off, NULL AS troubles
    FROM main.episodes;
CREATE TEMP TABLE owed_tasks (environment TEXT, place INTEGER);
