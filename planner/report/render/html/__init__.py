"""One page that works offline. `page.py` fills the template, and the scripts draw."""
