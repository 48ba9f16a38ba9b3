-- Writes small made-up files for the guides, with some of the columns of KuaiRand-Pure.
CREATE OR REPLACE TEMP TABLE events AS
SELECT hash(i, 'user') % 200 AS user_id,
       hash(i, 'video') % 500 AS video_id,
       1650000000000 + 1000 * i AS time_ms,
       hash(i, 'tab') % 3 AS tab,
       (hash(i, 'click') % 10 < IF(video_id % 3 = tab, 8, 1))::INT AS is_click
FROM range(6000) AS numbers(i);

COPY (FROM events ORDER BY time_ms LIMIT 5000) TO 'clicks-train.csv';
COPY (FROM events ORDER BY time_ms OFFSET 5000) TO 'clicks-test.parquet';
COPY (SELECT i AS video_id,
             7000000 + i // 4 AS author_id,
             IF(i % 50 = 0, NULL, 5000.0 + 300 * i) AS video_duration,
             concat_ws(',', i % 3, 10 + i % 7) AS tag
      FROM range(500) AS numbers(i)) TO 'videos.csv';
