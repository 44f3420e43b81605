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

-- Whether an unpinned store ranks by its codes (the Python step decides); the last commit that changed columns or
-- renamed a label without writing the rows again; and as JSON, what sync last read, and the metadata that the views show.
ALTER TABLE ${db}.hashdb_store ADD COLUMN ranks_by_codes BOOLEAN DEFAULT true;
ALTER TABLE ${db}.hashdb_store ADD COLUMN altered_at BIGINT DEFAULT 0;
ALTER TABLE ${db}.hashdb_store ADD COLUMN source VARCHAR;
ALTER TABLE ${db}.hashdb_store ADD COLUMN view_columns VARCHAR;

-- The live items that have a label; those that have ever left; and how many had, when the learner last forgot them.
ALTER TABLE ${db}.hashdb_commits ADD COLUMN labelled BIGINT DEFAULT 0;
ALTER TABLE ${db}.hashdb_commits ADD COLUMN departed BIGINT DEFAULT 0;
ALTER TABLE ${db}.hashdb_commits ADD COLUMN forgotten BIGINT DEFAULT 0;

-- The metadata column of its words or paths; whether its encoder is only the user's word; and the round of its model.
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN source_column VARCHAR;
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN unchecked BOOLEAN DEFAULT false;
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN model_round INTEGER DEFAULT 0;

-- The picture's file, if it came from one, and the CRC-32 of its bytes.
ALTER TABLE ${db}.hashdb_thumbnails ADD COLUMN path VARCHAR;
ALTER TABLE ${db}.hashdb_thumbnails ADD COLUMN fingerprint UINTEGER;

-- The class model's, from that round on. schema.py describes the fields.
CREATE TABLE ${db}.hashdb_calibrations (
    round INTEGER NOT NULL,
    modality VARCHAR NOT NULL,
    label_weight DOUBLE NOT NULL,
    on_score DOUBLE NOT NULL,
    on_root DOUBLE NOT NULL,
    "offset" DOUBLE NOT NULL,
    several_labels BOOLEAN NOT NULL,
    classes INTEGER NOT NULL
);
