-- Format 3: every write brings the index folder up to date, which a reader relies on. An earlier hashdb would not.
SELECT 3;
