"""Where keys and values are kept: rings for layers with a window, pages for the rest."""
