"""The graded homework. Lecturers' copies of it and of nbgrader_config.py name these modules, so they must not move."""
