-- Macros are not hygienic: a caller's column would be captured by one of the same name in here. So each binds its
-- arguments first, in a materialised CTE that has no FROM, and every column after that is qualified.
-- They run under the caller's settings, so each order is stated, and COLLATE C compares text byte for byte.
-- bit_count gives a TINYINT, so each count is cast before it is summed.

-- It fails by a cast, since with error() in it a caller could not use its alias in WHERE.
CREATE OR REPLACE MACRO ${db}.hashdb_hamming(a, b) AS
CASE WHEN len(a) <> len(b) THEN ('hashdb_hamming: the codes differ in length, ' || len(a) || ' and ' || len(b))::INTEGER
ELSE list_sum(list_transform(
    list_zip(a::BIGINT[], b::BIGINT[]),
    lambda hashdb_pair: bit_count(xor(hashdb_pair[1], hashdb_pair[2]))::INTEGER
))::INTEGER END;

-- Each bit of a query under each of the last versions. `mask` is the bit's place in its word.
CREATE OR REPLACE MACRO ${db}.hashdb_internal_bits(modality, vector, last_k, every) AS TABLE
WITH hashdb_given AS MATERIALIZED (
    SELECT modality::VARCHAR AS name, vector::DOUBLE[] AS x, last_k::BIGINT AS versions
), hashdb_checked AS MATERIALIZED (
    SELECT g.versions, g.x, m.model_round, m.shortest, m.longest, ${slack} AS slack, CASE
        WHEN NOT (${own}) THEN NULL
        WHEN m.width IS NULL
            THEN error('hashdb: this store has no modality ' || coalesce(g.name, 'NULL'))
        WHEN len(g.x) IS DISTINCT FROM m.width
            THEN error('hashdb: the query must have ' || m.width || ' values, not ' || coalesce(len(g.x)::VARCHAR, 'NULL'))
        WHEN list_count(list_filter(g.x, lambda value: abs(value) <= 3.4028234663852886e38)) < m.width
            THEN error('hashdb: the query holds a NULL, a NaN, or a value past float32')
        WHEN g.versions NOT BETWEEN 1 AND ${max_last_k}
            THEN error('hashdb: last_k must be from 1 to ${max_last_k}')
        ELSE g.name END AS name
    FROM hashdb_given g LEFT JOIN ${in}hashdb_modalities m ON m.modality = g.name COLLATE C
), hashdb_chosen AS MATERIALIZED (
    SELECT c.name, v.round, v.map_round
    FROM hashdb_checked c JOIN ${in}hashdb_versions v ON v.modality = c.name COLLATE C AND v.round >= c.model_round
    QUALIFY every OR row_number() OVER (ORDER BY v.round DESC)
        <= coalesce(c.versions, first_value(v.last_k) OVER (ORDER BY v.round DESC))
), hashdb_measured AS MATERIALIZED (
    SELECT c.*, sqrt(list_dot_product(c.x, c.x)) AS length
    FROM (SELECT c.* REPLACE (c.x::FLOAT[]::DOUBLE[] AS x) FROM hashdb_checked c) c
), hashdb_centred AS MATERIALIZED (
    SELECT c.name, l.round, CASE
        WHEN NOT l.normalize AND len(c.x) >= ${narrowest} AND c.length > 0
            AND c.length NOT BETWEEN c.shortest / c.slack AND c.longest * c.slack
        THEN error('hashdb: the query is on another scale than the stored vectors. Scale it as they were')
        ELSE l.unit END AS unit, list_transform(
        list_zip(
            list_transform(c.x, lambda value: CASE WHEN l.normalize AND c.length > 0 THEN value / c.length ELSE value END),
            l.center::DOUBLE[]
        ),
        lambda pair: CASE WHEN l.root THEN sign(pair[1]) * sqrt(abs(pair[1])) ELSE pair[1] END - pair[2]
    ) AS x
    FROM hashdb_measured c JOIN ${in}hashdb_feature_maps l ON l.modality = c.name COLLATE C
    WHERE l.round IN (SELECT s.map_round FROM hashdb_chosen s)
), hashdb_scaled AS MATERIALIZED (
    SELECT c.name, c.round,
           list_transform(c.x, lambda value: CASE WHEN c.unit AND c.length > 0 THEN value / c.length ELSE value END) AS x
    FROM (SELECT c.*, sqrt(list_dot_product(c.x, c.x)) AS length FROM hashdb_centred c) c
), hashdb_hidden AS (
    SELECT u.round, list(greatest(u.total, 0) ORDER BY u.output ASC) AS x
    FROM (
        SELECT w.round, w.output, sum(list_dot_product(w.weights::DOUBLE[], s.x) + w.bias::DOUBLE) AS total
        FROM ${in}hashdb_weights w JOIN (SELECT s.name, s.round, ${pieces} FROM hashdb_scaled s) s
            ON w.round = s.round AND w.piece = s.piece AND w.modality = s.name COLLATE C
        WHERE w.layer = 'hidden' GROUP BY w.round, w.output
    ) u GROUP BY u.round
), hashdb_mapped AS MATERIALIZED (
    SELECT s.name, s.round, ${pieces}
    FROM (
        SELECT c.name, c.round, list_concat(s.x, h.x) AS x
        FROM hashdb_chosen c JOIN hashdb_scaled s ON s.round = c.map_round LEFT JOIN hashdb_hidden h ON h.round = s.round
    ) s
)
SELECT w.round, w.output // 64 AS word,
       CASE WHEN w.output % 64 = 63 THEN -9223372036854775807 - 1 ELSE 1::BIGINT << (w.output % 64) END AS mask,
       sum(list_dot_product(w.weights::DOUBLE[], f.x) + w.bias::DOUBLE) > 0 AS is_set
FROM ${in}hashdb_weights w JOIN hashdb_mapped f ON w.round = f.round AND w.piece = f.piece AND w.modality = f.name COLLATE C
WHERE w.layer = 'projection' GROUP BY w.round, w.output;

CREATE OR REPLACE MACRO ${db}.hashdb_encode(modality, vector) AS TABLE
SELECT w.round, list(w.bits ORDER BY w.word ASC) AS code
FROM (
    SELECT b.round, b.word, bit_or(CASE WHEN b.is_set THEN b.mask ELSE 0 END) AS bits
    FROM ${in}hashdb_internal_bits(modality, vector, NULL, true) b GROUP BY b.round, b.word
) w
GROUP BY w.round ORDER BY w.round ASC;

-- The sum of K distances as one weighted distance: one row, with the weights split into bit planes. When K is even so is
-- every weight, and halving them saves a plane.
CREATE OR REPLACE MACRO ${db}.hashdb_internal_weights(modality, vector, last_k) AS TABLE
SELECT sum(least(v.ones, v.zeros))::INTEGER AS base, max(v.step)::INTEGER AS step, max(v.weight) AS heaviest, ${planes}
FROM (
    SELECT c.*, c.weight = max(c.weight) OVER () AS is_heaviest
    FROM (
        SELECT b.word, b.mask, count(*) FILTER (b.is_set) AS ones, count(*) FILTER (NOT b.is_set) AS zeros,
               2 - count(*) % 2 AS step,
               abs(sum(CASE WHEN b.is_set THEN 1 ELSE -1 END))::BIGINT // (2 - count(*) % 2) AS weight
        FROM ${in}hashdb_internal_bits(modality, vector, last_k, false) b GROUP BY b.word, b.mask
    ) c
) v;

CREATE OR REPLACE MACRO ${db}.hashdb_distances(modality, vector, last_k := NULL) AS TABLE
WITH hashdb_query AS MATERIALIZED (FROM ${in}hashdb_internal_weights(modality, vector, last_k))
SELECT e.id, q.base + q.step * (${weighted_distance}) AS distance, e.arrival
FROM ${in}hashdb_entries e, hashdb_query q;

-- The k-th distance among the first items bounds the answer. That limits how many of the heaviest bits a hit can get
-- wrong, which takes one popcount a word to test, and few items pass on to the whole sum.
CREATE OR REPLACE MACRO ${db}.hashdb_search(modality, vector, k := 10, last_k := NULL) AS TABLE
WITH hashdb_query AS MATERIALIZED (
    FROM ${in}hashdb_internal_weights(modality, vector, last_k)
), hashdb_sample AS (
    SELECT (${weighted_distance}) // nullif(q.heaviest, 0) AS wrong
    FROM ${in}hashdb_entries e, hashdb_query q WHERE e.arrival < 100000 ORDER BY 1 ASC NULLS LAST LIMIT k
), hashdb_bounded AS MATERIALIZED (
    SELECT q.*, coalesce((SELECT max(s.wrong) FROM hashdb_sample s HAVING count(*) = k), 512)::INTEGER AS most_wrong
    FROM hashdb_query q
)
SELECT e.id, q.base + q.step * (${weighted_distance}) AS distance
FROM ${in}hashdb_entries e JOIN hashdb_bounded q ON ${heaviest_wrong} <= q.most_wrong
ORDER BY 2 ASC, e.arrival ASC LIMIT k;

CREATE OR REPLACE MACRO ${db}.hashdb_similar(id, k := 10) AS TABLE
WITH hashdb_given AS MATERIALIZED (
    SELECT id::VARCHAR AS wanted
), hashdb_query AS MATERIALIZED (
    SELECT CASE WHEN NOT (${own}) THEN NULL WHEN e.arrival IS NULL
           THEN error('hashdb: no item has the id ' || coalesce(g.wanted, 'NULL'))
           ELSE e.arrival END AS arrival, ${words}
    FROM hashdb_given g LEFT JOIN ${in}hashdb_entries e
        ON e.id = TRY_CAST(g.wanted AS ${id_type}) AND e.id::VARCHAR = g.wanted COLLATE C
)
SELECT d.id, d.distance
FROM (
    SELECT e.id, ${plain_distance} AS distance, e.arrival
    FROM ${in}hashdb_entries e, hashdb_query q WHERE e.arrival <> q.arrival
) d
ORDER BY d.distance ASC, d.arrival ASC LIMIT k;
