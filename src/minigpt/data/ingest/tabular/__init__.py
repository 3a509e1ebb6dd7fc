"""Reading files of rows, and turning rows into documents."""
