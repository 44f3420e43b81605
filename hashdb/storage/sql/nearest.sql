-- Neither an extension in C nor Python can add a table function that takes its arguments from columns. So the macro is
-- stored here, and each of the two supplies the scalar functions that it calls.
--
-- The first is called while a statement is planned. It gives a query for one row, whose hashdb_state names the state of
-- the store that the statement sees. Its name is the advice in DuckDB's error when it is missing. Its last
-- argument is the store's format, so that the extension can refuse one that it does not read.
-- The arguments are bound first, and without casts. DuckDB then puts off looking for the functions until the macro is
-- used, so that it can be created without them.
-- list() of no rows is a NULL list, which must allow no item. Only a NULL of no type stands for no filter.
CREATE OR REPLACE MACRO ${db}.hashdb_nearest(modality, vector, k := 10, rank := 'hamming', among := NULL) AS TABLE
SELECT h.hit.id AS id, h.hit.distance AS distance
FROM (
    SELECT unnest(hashdb_internal_hits_${id_type}(
        s.hashdb_state, g.hashdb_modality::VARCHAR, g.hashdb_vector::DOUBLE[], g.hashdb_k::DOUBLE,
        g.hashdb_rank::VARCHAR, g.hashdb_filtered, g.hashdb_among::${id_type}[]
    )) AS hit
    FROM (
        SELECT modality AS hashdb_modality, vector AS hashdb_vector, k AS hashdb_k, rank AS hashdb_rank,
               among AS hashdb_among, typeof(among) <> typeof(NULL) AS hashdb_filtered
    ) g, query("hashdb_nearest (LOAD the hashdb extension, or call hashdb.register)"(
        current_database(), ${schema}, current_setting('enable_external_access'), 3
    )) s
) h;
