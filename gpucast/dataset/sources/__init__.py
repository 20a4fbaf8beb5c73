"""One importer per public source. Every module here that defines `SOURCE` is found by itself."""
