"""The methods that turn labelled vectors into codes. No database and no files here."""
