"""Reading files, archives and URLs as documents."""
