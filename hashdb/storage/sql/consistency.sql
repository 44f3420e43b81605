-- One row for each way in which the tables disagree: the round, where it can be told, and what is wrong.
WITH every_item AS (
    SELECT arrival, round FROM ${db}.hashdb_entries UNION ALL SELECT arrival, round FROM ${db}.hashdb_deleted
), counted AS (
    SELECT round, count(*) AS items, min(arrival) AS first, max(arrival) AS last FROM every_item GROUP BY round
)
SELECT DISTINCT * FROM (
    SELECT round, 'its items are not the ones it recorded' AS problem
    FROM ${db}.hashdb_round_log r FULL JOIN counted c USING (round)
    WHERE coalesce(c.items, 0) IS DISTINCT FROM r.rows - r.erased
        OR c.first < r.first_arrival OR c.last >= r.first_arrival + r.rows
    UNION ALL
    SELECT round, 'it does not follow on from the round before' FROM ${db}.hashdb_round_log
    QUALIFY round <> row_number() OVER (ORDER BY round)
        OR first_arrival <> coalesce(lag(first_arrival + rows) OVER (ORDER BY round), 0)
    UNION ALL
    SELECT max(round), 'an id is null or is used twice' FROM ${db}.hashdb_entries GROUP BY id HAVING count(*) > 1 OR id IS NULL
    UNION ALL
    SELECT round, 'an item has a label that is not a known class'
    FROM (SELECT round, unnest(labels) AS label FROM ${db}.hashdb_entries) ANTI JOIN ${db}.hashdb_classes USING (label)
    UNION ALL
    SELECT round, 'it has a version but is not in the log' FROM ${db}.hashdb_versions ANTI JOIN ${db}.hashdb_round_log USING (round)
    UNION ALL
    SELECT round, 'an item has lost its features'
    FROM ${db}.hashdb_entries ANTI JOIN ${db}.hashdb_vectors USING (arrival) JOIN ${db}.hashdb_round_log r USING (round)
    WHERE ${kept} OR r.waiting
    UNION ALL
    SELECT e.round, CASE WHEN e.arrival IS NULL THEN 'features are kept for an item that does not exist'
                    ELSE 'a kept vector has the wrong modality or width' END
    FROM ${db}.hashdb_vectors v LEFT JOIN ${db}.hashdb_entries e USING (arrival) LEFT JOIN ${db}.hashdb_modalities m USING (modality)
    WHERE e.arrival IS NULL OR len(v.vector) IS DISTINCT FROM m.width
)
ORDER BY round, problem
