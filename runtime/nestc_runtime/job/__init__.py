"""The processes of `nestc train`. Only `folder` may be imported without loading torch."""
