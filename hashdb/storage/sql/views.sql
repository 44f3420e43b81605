-- A view finds bare names in its own schema, whatever the file is called or attached as.
-- It runs under the caller's settings, so each order is stated, and COLLATE C compares text byte for byte.

CREATE OR REPLACE VIEW ${db}.hashdb_items AS
SELECT id, round${metadata} FROM hashdb_entries;

CREATE OR REPLACE VIEW ${db}.hashdb_labels AS
SELECT id, unnest(labels) AS label FROM hashdb_entries;

CREATE OR REPLACE VIEW ${db}.hashdb_codes AS
SELECT e.id, e.round, ${code} AS code FROM hashdb_entries e;

CREATE OR REPLACE VIEW ${db}.hashdb_features AS
SELECT e.id, v.modality, v.vector FROM hashdb_vectors v JOIN hashdb_entries e ON e.arrival = v.arrival;

CREATE OR REPLACE VIEW ${db}.hashdb_functions AS
WITH hashdb_layers AS NOT MATERIALIZED (
    SELECT round, modality, layer, list(weights ORDER BY output ASC) AS weights, list(bias ORDER BY output ASC) AS bias
    FROM (
        SELECT round, modality COLLATE C AS modality, layer, output,
               flatten(list(weights ORDER BY piece ASC)) AS weights, sum(bias)::FLOAT AS bias
        FROM hashdb_weights GROUP BY 1, 2, 3, 4
    ) GROUP BY 1, 2, 3
)
SELECT v.round, v.modality,
       list_transform(p.weights, lambda w: list_resize(w, len(m.center) + coalesce(len(h.bias), 0), 0::FLOAT)) AS weights,
       p.bias, m.center, m.root, m.unit,
       list_transform(h.weights, lambda w: list_resize(w, len(m.center), 0::FLOAT)) AS hidden_weights,
       h.bias AS hidden_bias, v.last_k, m.normalize
FROM hashdb_versions v
JOIN hashdb_feature_maps m ON m.round = v.map_round AND m.modality = v.modality COLLATE C
JOIN hashdb_layers p ON p.layer = 'projection' AND p.round = v.round AND p.modality = v.modality COLLATE C
LEFT JOIN hashdb_layers h ON h.layer = 'hidden' AND h.round = v.map_round AND h.modality = v.modality COLLATE C;

CREATE OR REPLACE VIEW ${db}.hashdb_rounds AS
SELECT round, ingested_at, source, rows, new_classes, trained, train_seconds, score FROM hashdb_round_log;
