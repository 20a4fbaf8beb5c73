"""The measurement record, its importers and the splits."""
