"""One module for each file format. Formats are recognised by content."""
