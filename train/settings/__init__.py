"""Which values a config may hold, which of them have an effect, and which may change when a run resumes."""
