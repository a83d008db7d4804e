"""Table parsing, dialect detection and feature encoding."""
