"""The one module that lecturers' copies of nbgrader_config.py import by its path."""
