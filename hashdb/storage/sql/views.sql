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
SELECT v.round, v.modality, p.weights, p.bias, l.center, l.root, l.unit,
       h.weights AS hidden_weights, h.bias AS hidden_bias, v.last_k, l.normalize
FROM hashdb_versions v
JOIN hashdb_lifts l ON l.round = v.lift_round AND l.modality = v.modality COLLATE C
JOIN (
    SELECT round, modality COLLATE C AS modality,
           list(weights ORDER BY output ASC) AS weights, list(bias ORDER BY output ASC) AS bias
    FROM hashdb_weights WHERE layer = 'projection' GROUP BY 1, 2
) p ON p.round = v.round AND p.modality = v.modality COLLATE C
LEFT JOIN (
    SELECT round, modality COLLATE C AS modality,
           list(weights ORDER BY output ASC) AS weights, list(bias ORDER BY output ASC) AS bias
    FROM hashdb_weights WHERE layer = 'hidden' GROUP BY 1, 2
) h ON h.round = v.lift_round AND h.modality = v.modality COLLATE C;

CREATE OR REPLACE VIEW ${db}.hashdb_rounds AS
SELECT round, ingested_at, source, rows, new_classes, trained, train_seconds, score FROM hashdb_round_log;
