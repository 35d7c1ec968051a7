"""Renders a report as HTML, text, CSV, LaTeX and figures."""
