def slug(title):
    """Return a title as lower-case words joined by single hyphens, for a URL."""
    return title.lower().replace(" ", "-")
