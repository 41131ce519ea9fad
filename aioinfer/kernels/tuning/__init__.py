"""`aioinfer tune`: the search for each shape's fastest settings, and the files that keep them."""
