"""Generated programs: `language` says what one is, `generator` draws it, `player` runs it, and `books` judge it."""
