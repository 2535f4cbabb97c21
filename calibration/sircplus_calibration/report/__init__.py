"""Each job's report. Its template is the one source of both the HTML page and the summary."""
