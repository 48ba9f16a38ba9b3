"""All work on ids: from a batch's lookups to the rows that each rank sends and updates."""
