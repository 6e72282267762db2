"""Every format of a user's own files gives Arrow tables, from which this package makes a store."""
