-- Format 2: a store and each of its states can be told from every other, and what a commit changed can be found.

ALTER TABLE ${db}.hashdb_store ADD COLUMN uuid UUID;
UPDATE ${db}.hashdb_store SET uuid = uuid();

CREATE TABLE ${db}.hashdb_commits (
    change BIGINT NOT NULL,  -- the count in hashdb_store after it
    token UUID NOT NULL      -- random
);
INSERT INTO ${db}.hashdb_commits (change, token) SELECT change, uuid() FROM ${db}.hashdb_store;

-- The change that last wrote the row, or 0 if that was in format 1.
ALTER TABLE ${db}.hashdb_entries ADD COLUMN hashdb_change BIGINT DEFAULT 0;
