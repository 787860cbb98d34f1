"""What users write to ask for a job or a sandbox, and the field types that other requests share."""
