-- Neither an extension in C nor Python can add a table function that takes its arguments from columns. So the macro is
-- stored here, and each of the two supplies the scalar functions that it calls.
--
-- The first is called while a statement is planned. It gives a query for one row, whose hashdb_state names the state of
-- the store that the statement sees. Its name is the advice in DuckDB's error when it is missing. Its last
-- argument is the store's format, so that the extension can refuse one that it does not read.
-- The arguments are bound first, and without casts. DuckDB then puts off looking for the functions until the macro is
-- used, so that it can be created without them.
-- list() of no rows is a NULL list, which must allow no item. Only a NULL of no type stands for no filter.
-- For an exact search the functions give every item that may be a hit, with only its penalty. Its own distance is
-- taken here, as in rankings.py, since only the statement can read the kept vectors. A penalty of -1 stands for l2, and
-- one of -2 for dot.
CREATE OR REPLACE MACRO ${db}.hashdb_nearest(
    modality, vector, k := 10, rank := NULL, among := NULL, radius := NULL, exact := false, keywords := NULL
) AS TABLE
WITH hashdb_hits AS (
    SELECT g.hashdb_modality, g.hashdb_vector, g.hashdb_k, g.hashdb_radius, unnest(hashdb_internal_hits_${id_type}(
        CASE WHEN o.is_own THEN s.hashdb_state END, g.hashdb_modality::VARCHAR,
        CASE WHEN g.hashdb_is_text THEN TRY_CAST(g.hashdb_vector AS DOUBLE[]) ELSE g.hashdb_vector::DOUBLE[] END,
        g.hashdb_k::DOUBLE, g.hashdb_rank::VARCHAR, g.hashdb_filtered, g.hashdb_among::${id_type}[],
        g.hashdb_radius::DOUBLE, g.hashdb_exact::BOOLEAN,
        CASE WHEN g.hashdb_is_text THEN g.hashdb_vector::VARCHAR END, g.hashdb_keywords::VARCHAR
    )) AS hit
    FROM (
        SELECT modality AS hashdb_modality, vector AS hashdb_vector, k AS hashdb_k, rank AS hashdb_rank,
               among AS hashdb_among, typeof(among) <> typeof(NULL) AS hashdb_filtered, radius AS hashdb_radius,
               exact AS hashdb_exact, keywords AS hashdb_keywords, typeof(vector) = 'VARCHAR' AS hashdb_is_text
    ) g, query("hashdb_nearest (LOAD the hashdb extension, or call hashdb.register)"(
        current_database(), ${schema}, current_setting('enable_external_access'), 3
    )) s, (SELECT ${own} AS is_own) o
)
FROM query(CASE WHEN exact THEN $$$$
    SELECT d.id, d.distance FROM (
        SELECT p.hit.id AS id, p.hit.arrival AS arrival, p.hashdb_k, p.hashdb_radius,
               CASE p.hit.distance WHEN -1 THEN list_distance(p.query, p.stored) WHEN -2 THEN 0 - list_dot_product(p.query, p.stored)
               ELSE p.hit.distance + CASE WHEN p.lengths = 0 THEN 1 WHEN p.apart > 1e-14 THEN least(p.apart, 2) ELSE 0 END END AS distance
        FROM (
            SELECT u.*, u.query_length * u.length AS lengths, pow(list_distance(
                list_transform(u.query, lambda x: x / greatest(u.query_length, 1e-300)),
                list_transform(u.stored, lambda x: x / greatest(u.length, 1e-300))
            ), 2) / 2 AS apart
            FROM (
                SELECT t.*, sqrt(list_dot_product(t.query, t.query)) AS query_length, sqrt(list_dot_product(t.stored, t.stored)) AS length
                FROM (
                    SELECT h.hit, h.hashdb_k, h.hashdb_radius, h.hashdb_vector::FLOAT[]::DOUBLE[] AS query, v.vector::DOUBLE[] AS stored
                    FROM hashdb_hits h JOIN ${in}hashdb_vectors v
                        ON v.arrival = h.hit.arrival AND v.modality = h.hashdb_modality COLLATE C
                ) t
            ) u
        ) p
    ) d WHERE d.distance <= coalesce(d.hashdb_radius::DOUBLE, 'infinity')
    QUALIFY row_number() OVER (ORDER BY d.distance ASC, d.arrival ASC) <= d.hashdb_k
    ORDER BY d.distance ASC, d.arrival ASC
$$$$ ELSE 'SELECT h.hit.id AS id, h.hit.distance AS distance FROM hashdb_hits h' END);
