"""Building the extension, at install time or again for another torch."""
