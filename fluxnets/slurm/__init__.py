"""A task list submitted as chained job arrays, and how it is getting on."""
