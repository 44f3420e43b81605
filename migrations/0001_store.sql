-- Format 1. docs/format.md describes these tables; the public views and macros are built over them.

CREATE TABLE ${db}.hashdb_store (
    settings VARCHAR NOT NULL,  -- JSON
    layout VARCHAR NOT NULL,    -- JSON: the column choices that later chunks inherit
    next_id HUGEINT NOT NULL,   -- given to the next row that comes without an id
    change BIGINT NOT NULL      -- counts every round, delete and update
);

CREATE TABLE ${db}.hashdb_round_log (
    round INTEGER NOT NULL,
    ingested_at TIMESTAMP NOT NULL,  -- UTC
    source VARCHAR NOT NULL,
    first_arrival BIGINT NOT NULL,
    rows BIGINT NOT NULL,
    new_classes INTEGER NOT NULL,
    trained BOOLEAN NOT NULL,
    train_seconds DOUBLE NOT NULL,
    score DOUBLE,
    codes_checksum VARCHAR NOT NULL,
    version_checksum VARCHAR NOT NULL
);

CREATE TABLE ${db}.hashdb_classes (
    class INTEGER NOT NULL,
    label VARCHAR NOT NULL,
    round INTEGER NOT NULL
);

CREATE TABLE ${db}.hashdb_modalities (
    modality VARCHAR NOT NULL,
    round INTEGER NOT NULL,
    width INTEGER NOT NULL,
    mean DOUBLE[] NOT NULL,  -- of its first round; re-ranking centres on it
    content VARCHAR,         -- 'pictures' or 'text' where an encoder makes the vectors
    encoder VARCHAR,
    revision VARCHAR
);

-- The Python step fixes the type of id, and adds a BIGINT column hashdb_word0, hashdb_word1... for each 64 bits.
-- Any round may add metadata columns. There is no key on id: its index would treble the size of the file.
CREATE TABLE ${db}.hashdb_entries (
    arrival BIGINT,
    round INTEGER,
    id BIGINT,
    labels VARCHAR[]
);

-- A deleted item's code is kept here, so that its round's checksum can still be verified.
CREATE TABLE ${db}.hashdb_deleted (
    arrival BIGINT NOT NULL,
    round INTEGER NOT NULL,
    code BIGINT[] NOT NULL,
    change BIGINT NOT NULL
);

-- Dense floats hardly compress, and trying makes a commit several times slower. There is no index on arrival:
-- with one, DuckDB rewrites up to 122,880 earlier vectors at every commit.
CREATE TABLE ${db}.hashdb_vectors (
    arrival BIGINT NOT NULL,
    modality VARCHAR NOT NULL,
    fingerprint UINTEGER NOT NULL,
    vector FLOAT[] USING COMPRESSION uncompressed
);

CREATE TABLE ${db}.hashdb_thumbnails (
    arrival BIGINT NOT NULL,
    modality VARCHAR NOT NULL,
    jpeg BLOB NOT NULL
);

CREATE TABLE ${db}.hashdb_versions (
    round INTEGER NOT NULL,
    modality VARCHAR NOT NULL,
    lift_round INTEGER NOT NULL,  -- versions share a lift
    last_k INTEGER NOT NULL
);

CREATE TABLE ${db}.hashdb_lifts (
    round INTEGER NOT NULL,
    modality VARCHAR NOT NULL,
    center FLOAT[] NOT NULL,
    root BOOLEAN NOT NULL,
    unit BOOLEAN NOT NULL
);

-- One row for each output of each layer, so that reading one version does not decode all the others.
CREATE TABLE ${db}.hashdb_weights (
    round INTEGER NOT NULL,
    modality VARCHAR NOT NULL,
    layer VARCHAR NOT NULL,  -- 'hidden', 'projection', 'scores' or 'decoder'
    output INTEGER NOT NULL,
    bias FLOAT NOT NULL,
    weights FLOAT[] USING COMPRESSION uncompressed
);

CREATE TABLE ${db}.hashdb_state (
    name VARCHAR NOT NULL,
    npy BLOB USING COMPRESSION uncompressed  -- NumPy's .npy format, never pickled
);
