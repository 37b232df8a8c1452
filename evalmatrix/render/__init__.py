"""Results for people and CI systems to read.

A new figure is counted in `store/counts.py` and named in `results/summary.py`. It is then shown by `terminal.py`,
`markdown_report.py`, `json_report.py`, `junit_report.py`, or `html_report.py` with its templates in `page/`.
"""
