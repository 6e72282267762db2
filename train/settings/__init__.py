"""The declaration of every config field, and the checks and descriptions that come from it."""
