-- Format 2: a store and each of its states can be told from every other, and what a commit changed can be found.

-- A small write only appends here, and so has no row of hashdb_store to update.
CREATE TABLE ${db}.hashdb_commits (
    change BIGINT NOT NULL,   -- counts them
    token UUID NOT NULL,      -- random
    next_id HUGEINT NOT NULL  -- given to the next row that comes without an id
);
-- The first token follows from the store, so that it is the same in a reader's copy and in the upgraded file.
INSERT INTO ${db}.hashdb_commits (change, token, next_id)
SELECT change, coalesce(md5(change || ' ' || (SELECT max(ingested_at) FROM ${db}.hashdb_round_log))::UUID, uuid()), next_id
FROM ${db}.hashdb_store;

CREATE OR REPLACE TABLE ${db}.hashdb_store AS SELECT settings, layout, uuid() AS uuid FROM ${db}.hashdb_store;

-- The change that last wrote the row, or 0 if that was in format 1.
ALTER TABLE ${db}.hashdb_entries ADD COLUMN hashdb_change BIGINT DEFAULT 0;

-- Whether its rows were added, and are yet to be trained on.
ALTER TABLE ${db}.hashdb_round_log ADD COLUMN waiting BOOLEAN DEFAULT false;
-- How many of its deleted items compact has left no trace of.
ALTER TABLE ${db}.hashdb_round_log ADD COLUMN erased BIGINT DEFAULT 0;

-- Whether a vector is scaled to length one before anything else.
ALTER TABLE ${db}.hashdb_lifts ADD COLUMN normalize BOOLEAN DEFAULT false;

-- The usual lengths of its vectors, by which to warn of another scale. The next format's Python step fills them in.
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN shortest DOUBLE;
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN longest DOUBLE;

-- How the encoder is run. Recipe 1 is hashdb 0.1's, which its modalities keep so that their vectors stay comparable.
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN recipe INTEGER DEFAULT 1;
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN takes_words BOOLEAN DEFAULT false;
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN query_prefix VARCHAR;
ALTER TABLE ${db}.hashdb_modalities ADD COLUMN document_prefix VARCHAR;

-- An item as it was before its labels changed, for searches as of that time. Its code is in hashdb_deleted.
CREATE TABLE ${db}.hashdb_relabelled (
    arrival BIGINT NOT NULL,
    labels VARCHAR[],
    until INTEGER NOT NULL,  -- the round that changed them
    latest BIGINT NOT NULL   -- the item's arrival now
);
