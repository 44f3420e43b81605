-- Format 3: every write brings the index folder up to date, which a reader relies on. An earlier hashdb would not.

CREATE TABLE ${db}.hashdb_feature_maps (
    round INTEGER NOT NULL,
    modality VARCHAR NOT NULL,
    center FLOAT[] NOT NULL,
    root BOOLEAN NOT NULL,
    unit BOOLEAN NOT NULL,
    normalize BOOLEAN NOT NULL
);
INSERT INTO ${db}.hashdb_feature_maps BY NAME FROM ${db}.hashdb_lifts;
DROP TABLE ${db}.hashdb_lifts;
ALTER TABLE ${db}.hashdb_versions RENAME lift_round TO map_round;

-- An output is the sum of its pieces, each of which reads the next 16 inputs. DuckDB sizes what a checkpoint merges by
-- rows alone, so with a row for each whole output, a round would now and then write hundreds of versions again.
ALTER TABLE ${db}.hashdb_weights RENAME TO hashdb_whole_weights;
CREATE TABLE ${db}.hashdb_weights (
    round INTEGER NOT NULL,
    modality VARCHAR NOT NULL,
    layer VARCHAR NOT NULL,  -- 'hidden', 'projection', 'scores', 'decoder', 'prototypes' or 'codewords'
    output INTEGER NOT NULL,
    piece INTEGER NOT NULL,  -- from 0. An output's last pieces may be left out if they are zeros
    bias FLOAT NOT NULL,     -- 0 after the first piece
    weights FLOAT[] USING COMPRESSION uncompressed
);
INSERT INTO ${db}.hashdb_weights
SELECT round, modality, layer, output, piece, CASE WHEN piece = 0 THEN bias ELSE 0 END, part
FROM (
    SELECT round, modality, layer, output, bias, unnest(range((len(weights) + 15) // 16)) AS piece, unnest(list_transform(
        range(1, len(weights) + 1, 16), lambda p: list_transform(range(p, p + 16), lambda i: coalesce(weights[i], 0))
    )) AS part
    FROM ${db}.hashdb_whole_weights
);
DROP TABLE ${db}.hashdb_whole_weights;

-- Each array of a learner's state is named after the field that holds it.
UPDATE ${db}.hashdb_state SET name = renamed.now || name[len(renamed.was) + 1:]
FROM (VALUES
    ('drift.keys', 'drift.references.keys'), ('drift.codes', 'drift.references.codes'),
    ('drift.indices', 'drift.references.indices'), ('drift.indptr', 'drift.references.indptr'),
    ('drift.watch', 'drift.detector'), ('landmark_', 'landmarks.'), ('rows.anchor.', 'rows.primary.'),
    ('looks.directions.', 'detail_projection.'), ('pool.classes', 'pool.indices'), ('pool.starts', 'pool.indptr')
) renamed(was, now)
WHERE starts_with(name, renamed.was);
