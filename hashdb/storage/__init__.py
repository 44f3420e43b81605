"""The DuckDB file: connections, locks, migrations, tables and the stored SQL."""
