"""Our policies beside their sources, and the places where they could run."""
