"""Database connections, tables and migrations, and the file store that the rows reference."""
