"""Model files, pickling, migrations and export."""
