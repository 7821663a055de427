"""Making goldens: from a model, or from another golden."""
