"""Sites drawn in two dimensions."""
