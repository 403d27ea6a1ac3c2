"""The command of a folder that `modelport package` wrote, where this file is `modelport/__main__.py`."""

from modelport.runtime.cli.app import new_app, run_app
from modelport.runtime.cli.serve import serve

app = new_app("Serve a bundle. This is the run-time half of modelport, which builds nothing.")
app.command()(serve)
app.callback()(lambda: None)  # Or typer would take its only command for the whole program.
run_app(app)
