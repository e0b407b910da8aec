"""Host-side validation of tables and labels, and their conversion to arrays."""
