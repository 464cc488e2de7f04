"""What the lessons show and ask: figures, widgets and the checks of their exercises."""
