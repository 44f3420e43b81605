"""Files and frames in, validated batches out. No store and no learning here."""
